//! The hosts file.

mod watch;

use std::collections::HashMap;
use std::fmt;
use std::io::Read;
use std::net::Ipv6Addr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_folder::Address;
use coord_job::DEFAULT_PORT;

pub use watch::HostsFile;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_HOSTS: usize = 65_536;
const MAX_SLOTS: u32 = 1024;
const MAX_NAME_BYTES: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// In lower case; an IPv6 address has no brackets.
    pub name: String,
    pub port: u16,
    pub devices: Devices,
    /// What the user calls a host that no hosts file names: this machine, or a node of Slurm's.
    pub label: Option<String>,
}

/// Which of a worker's devices to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Devices {
    All,
    First(u32),
    Listed(Vec<u32>),
}

impl Host {
    /// A host that is known only from a job's records.
    pub fn recorded((name, port): &Address) -> Self {
        Self { name: name.clone(), port: *port, devices: Devices::All, label: None }
    }

    pub fn to_record(&self) -> Address {
        (self.name.clone(), self.port)
    }

    /// `name:port`, for dialling.
    pub fn address(&self) -> String {
        let Self { name, port, .. } = self;
        if name.contains(':') { format!("[{name}]:{port}") } else { format!("{name}:{port}") }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => formatter.pad(label),
            None if self.port == DEFAULT_PORT => formatter.pad(&self.name),
            None => formatter.pad(&self.address()),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<Host>> {
    let name = path.display();
    let mut bytes = Vec::new();
    std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)).map_err(|error| {
        anyhow!(
            "cannot read the hosts file {name}: {error}. Give --nodes a file with one host a line, \
             or leave --nodes out to train on this machine"
        )
    })?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{name} is over 4 MiB, too large for a hosts file"
    );
    // Bytes that are not UTF-8 do no harm in a comment, and are refused in a name.
    let text = coord_os::text::decode_lossy(&bytes);
    ensure!(!text.contains('\0'), "{name} is not UTF-8 text; it may be UTF-16. Save it as UTF-8");
    parse(&text, &name.to_string())
}

fn parse(text: &str, file: &str) -> Result<Vec<Host>> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut places = HashMap::new();
    let text = text.replace("\r\n", "\n");
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let mut add_line = || {
            for host in parse_line(line.split('#').next().unwrap_or_default())? {
                match *places.entry(host.address()).or_insert(hosts.len()) {
                    place if place == hosts.len() => hosts.push(host),
                    place => hosts[place].devices = merge(&hosts[place].devices, host.devices)?,
                }
            }
            ensure!(hosts.len() <= MAX_HOSTS, "there are more than {MAX_HOSTS} hosts");
            Ok(())
        };
        add_line().with_context(|| format!("{file}:{}", index + 1))?;
    }
    ensure!(
        !hosts.is_empty(),
        "{file} names no host. Write one host a line, such as `gpu1 slots=4`"
    );
    Ok(hosts)
}

/// A host that is named again adds a slot, as in PBS's node files.
fn merge(earlier: &Devices, later: Devices) -> Result<Devices> {
    let slots = |devices: &Devices| match devices {
        Devices::All => Ok(1),
        Devices::First(slots) => Ok(*slots),
        Devices::Listed(_) => {
            bail!("this host was named before. With gpus=, name a host on one line only")
        }
    };
    Ok(Devices::First(slots(earlier)?.saturating_add(slots(&later)?)))
}

fn parse_line(line: &str) -> Result<Vec<Host>> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = line.split_whitespace();
    let Some(first) = words.next() else { return Ok(vec![]) };
    let (names, mut slots) = parse_names(first)?;
    let mut port = None;
    let mut gpus = None;
    for word in words {
        let repeated = match word.split_once('=') {
            Some(("slots", value)) => slots.replace(parse_slots(value)?).is_some(),
            Some(("gpus", value)) => gpus.replace(parse_gpus(value)?).is_some(),
            Some(("port", value)) => {
                let number = value.parse().ok().filter(|&port| port > 0);
                port.replace(
                    number.with_context(|| format!("{word:?} needs a port from 1 to 65535"))?,
                )
                .is_some()
            }
            _ => bail!(
                "cannot read {word:?}. Write one host a line, then any of slots=4, gpus=0,2 and port=7071"
            ),
        };
        ensure!(!repeated, "{word:?} repeats a setting of this line. Keep one");
    }
    let devices = match (slots, gpus) {
        (None, None) => Devices::All,
        (Some(slots), None) => Devices::First(slots),
        (Some(slots), Some(gpus)) if slots as usize != gpus.len() => {
            bail!(
                "{slots} slots disagree with the {} GPUs in gpus=. Keep one of the two",
                gpus.len()
            )
        }
        (_, Some(gpus)) => Devices::Listed(gpus),
    };
    let host = |name| Host {
        name,
        port: port.unwrap_or(DEFAULT_PORT),
        devices: devices.clone(),
        label: None,
    };
    Ok(names.into_iter().map(host).collect())
}

fn parse_slots(text: &str) -> Result<u32> {
    let slots = text.parse().ok().filter(|&slots| slots > 0);
    ensure!(
        slots <= Some(MAX_SLOTS),
        "a host has at most {MAX_SLOTS} slots. If {text} is a port, write `HOST port={text}`"
    );
    slots.with_context(|| {
        format!("{text:?} is not a number of slots. Write a whole number from 1, as in slots=4")
    })
}

fn parse_gpus(text: &str) -> Result<Vec<u32>> {
    let gpus: Vec<u32> =
        text.split(',').map(str::parse).collect::<Result<_, _>>().map_err(|_| {
            anyhow!(
                "cannot read gpus={text}. Write numbers with commas and no spaces, as in gpus=0,2"
            )
        })?;
    let mut seen = std::collections::HashSet::new();
    ensure!(
        gpus.iter().all(|gpu| seen.insert(gpu)),
        "gpus={text} names a GPU twice. Name each once"
    );
    Ok(gpus)
}

/// The hosts in a line's first word, and the slots after its colon.
fn parse_names(word: &str) -> Result<(Vec<String>, Option<u32>)> {
    let ipv6 = |text: &str| {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        bare.parse::<Ipv6Addr>().ok().map(|address| vec![address.to_string()])
    };
    if let Some(names) = ipv6(word) {
        return Ok((names, None));
    }
    ensure!(!word.starts_with('-'), "{word:?} is not a host. A name cannot begin with a dash");
    let (pattern, slots) =
        word.rsplit_once(':').map_or((word, None), |(name, slots)| (name, Some(slots)));
    let names = match ipv6(pattern) {
        Some(names) => names,
        None => expand(&pattern.to_ascii_lowercase()).with_context(|| {
            format!(
                "{word:?} is not a host. Write a name such as gpu1, an address such as 10.0.0.5 or \
                 [::1], or a range such as gpu[05-08,11] of at most {MAX_HOSTS} hosts"
            )
        })?,
    };
    Ok((names, slots.map(parse_slots).transpose()?))
}

/// Spells out ranges such as `rack[1-2]-gpu[05-08,11]`.
fn expand(mut pattern: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((literal, rest)) = pattern.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let from = first.parse::<u32>().ok()?;
            let to = last.parse::<u32>().ok()?;
            let width = first.len();
            let count = numbers.len() + to.checked_sub(from)? as usize + 1;
            if count * names.len() > MAX_HOSTS
                || names[0].len() + literal.len() + width > MAX_NAME_BYTES
            {
                return None;
            }
            numbers.extend((from..=to).map(|number| format!("{literal}{number:0width$}")));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")))
            .collect();
        pattern = rest;
    }
    let whole = |name: String| {
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let fits = (1..=MAX_NAME_BYTES).contains(&(name.len() + pattern.len()));
        (fits && name.bytes().chain(pattern.bytes()).all(allowed)).then(|| name + pattern)
    };
    names.into_iter().map(whole).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn described(text: &str) -> Vec<String> {
        parse(text, "hosts.txt")
            .unwrap()
            .iter()
            .map(|host| format!("{} {:?}", host.address(), host.devices))
            .collect()
    }

    #[test]
    fn reads_every_form() {
        let text = "# cluster\r\nGPU1\r\n\tgpu2 slots = 4 # fast\ngpu3:4\rgpu4 gpus=2,0\n\n\
                    127.0.0.1 port=7071\n[::1] port=7071\n[fe80::2]:2\n::3\nr[1-2]n[09-10,7] port=9";
        let expected = [
            "gpu1:7070 All",
            "gpu2:7070 First(4)",
            "gpu3:7070 First(4)",
            "gpu4:7070 Listed([2, 0])",
            "127.0.0.1:7071 All",
            "[::1]:7071 All",
            "[fe80::2]:7070 First(2)",
            "[::3]:7070 All",
            "r1n09:9 All",
            "r1n10:9 All",
            "r1n7:9 All",
            "r2n09:9 All",
            "r2n10:9 All",
            "r2n7:9 All",
        ];
        assert_eq!(described(text), expected);
    }

    #[test]
    fn a_host_named_again_adds_slots() {
        assert_eq!(
            described("a\nb:2\na\nA\nb slots=3\na port=1"),
            ["a:7070 First(3)", "b:7070 First(5)", "a:1 All"]
        );
    }

    #[test]
    fn a_bad_line_is_named() {
        let lines = [
            "gpu1 gpu2",
            "gpu1 slots=four",
            "gpu1 slots=0",
            "gpu1:",
            "gpu1:7071",
            "gpu1:2 slots=2",
            "gpu1 gpus=0,0",
            "gpu1 gpus=0, 1",
            "gpu1 slots=1 gpus=0,1",
            "gpu1 port=70000",
            "gpu[8-5]",
            "gpu[1-",
            "slots=4",
            "gpu[0-4000000000]",
            "user@gpu1",
            "-v",
            "https://gpu1",
            "gpu1,gpu2",
            "fine gpus=1",
            "服务器",
        ];
        for line in lines {
            let error = parse(&format!("fine\r\n\r\n{line}\n"), "hosts.txt").unwrap_err();
            assert!(format!("{error:#}").starts_with("hosts.txt:3: "), "{line}: {error:#}");
        }
        assert!(
            parse("# nobody\n", "hosts.txt").unwrap_err().to_string().contains("names no host")
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn whatever_parses_reads_the_same_when_written_out(text in r"([a1\[\]:,=# é\n-]|slots=|gpus=|port=|\[1-3\]){0,12}") {
            for host in parse(&text, "hosts.txt").unwrap_or_default() {
                let again = parse(&format!("{} port={}", host.name, host.port), "again").unwrap();
                prop_assert_eq!(again, [Host { devices: Devices::All, ..host }]);
            }
        }
    }
}
