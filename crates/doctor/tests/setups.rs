//! The doctor on the set-ups in `setups/`, from their files and programs' output to its report.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use coord_doctor::facts::Failure;
use coord_doctor::gather::{self, Prober, Question};
use coord_doctor::{HostReport, Report, Version};
use coord_nvidia::survey::Surroundings;
use serde_json::{Value, json};

type Sections = Vec<(String, String)>;

fn sections(text: &str) -> Sections {
    let section = |text: &str| {
        let (head, body) = text.split_once('\n').unwrap_or((text, ""));
        (head.into(), body.trim_end().into())
    };
    text.split("\n--- ").skip(1).map(section).collect()
}

fn body<'a>(sections: &'a [(String, String)], head: &str) -> Option<&'a str> {
    sections.iter().find(|section| section.0 == head).map(|section| &*section.1)
}

fn answer(text: &str) -> Result<&str, Failure> {
    match text {
        "..." => Err(Failure { message: "no answer within 1.5s".into(), timed_out: true }),
        _ => text.strip_prefix('!').map_or(Ok(text), |message| Err(Failure::new(message))),
    }
}

struct Host<'a> {
    sections: &'a [(String, String)],
    surroundings: Surroundings,
}

impl<'a> Host<'a> {
    fn build(root: &Path, sections: &'a [(String, String)]) -> Self {
        let lines =
            ["PATH=/usr/bin"].into_iter().chain(body(sections, "env").unwrap_or_default().lines());
        let variables = lines.map(|line| line.split_once('=').unwrap());
        let variables: HashMap<_, _> =
            variables.map(|(name, value)| (name.into(), value.into())).collect();
        let surroundings = Surroundings::under(root.into(), variables);
        let place = |path: &str| {
            let path = surroundings.path(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        for (head, text) in sections {
            if let Some((link, target)) = head.split_once(" -> ") {
                symlink(surroundings.path(target), place(link)).unwrap();
            } else if let Some(call) = head.strip_prefix("$ ") {
                let program = place(call.split(' ').next().unwrap());
                fs::write(&program, "").unwrap();
                fs::set_permissions(program, Permissions::from_mode(0o755)).unwrap();
            } else if head.starts_with('/') {
                let (folder, names) = head.split_once('{').unwrap_or(("", head));
                for name in names.trim_end_matches('}').split(',') {
                    fs::write(place(&format!("{folder}{name}")), text).unwrap();
                }
            }
        }
        Self { sections, surroundings }
    }

    fn gpus(&self) -> Result<Vec<Value>, Failure> {
        let gpu = |line: &str| {
            let [uuid, name, memory, sm] = line.split(", ").collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            let [memory, sm] = [memory, sm].map(|number| number.parse::<u64>().unwrap());
            json!({"uuid": uuid, "name": name, "memory_bytes": memory << 20, "architecture": sm})
        };
        Ok(answer(body(self.sections, "nvml").unwrap_or_default())?.lines().map(gpu).collect())
    }

    /// Only what needs NVIDIA's code or a disk of some size is made up.
    fn value(&self, question: &Question) -> Result<Value, Failure> {
        Ok(match question {
            Question::Driver => {
                let text = body(self.sections, "libcuda").unwrap_or("!cannot load libcuda.so.1");
                let (cuda, file) = answer(text)?.split_once(' ').unwrap();
                json!({"cuda": cuda, "file": file})
            }
            Question::Adapters => {
                serde_json::from_str(body(self.sections, "wgpu").unwrap_or("[]")).unwrap()
            }
            Question::Cards | Question::VisibleGpus => self.gpus()?.into(),
            Question::Libraries(cuda) => {
                let is_old = |gpu: &Value| gpu["architecture"].as_u64() < Some(75);
                let needs_12 = || self.gpus().unwrap().iter().any(is_old);
                json!(gather::libraries(&self.surroundings, *cuda, needs_12))
            }
            Question::Load(path) => {
                let text = fs::read_to_string(path).unwrap();
                let architectures =
                    answer(&text)?.split(' ').skip(1).map(|it| it.parse::<u32>().unwrap());
                let cuda =
                    text.split_once("+cuda").map(|(_, cuda)| Version::parse(cuda).unwrap().major());
                json!({"path": path, "version": Version::parse(&text), "cuda": cuda, "architectures": Vec::from_iter(architectures)})
            }
            Question::Space(path) => {
                let text = body(self.sections, &format!("space {}", path.display()))
                    .unwrap_or("500000 900000");
                let sizes: Vec<_> =
                    answer(text)?.split(' ').map(|it| it.parse::<u64>().unwrap() << 20).collect();
                json!({"path": path, "free_bytes": sizes[0], "total_bytes": sizes[1]})
            }
            _ => question.answer(&self.surroundings, || None).unwrap(),
        })
    }
}

impl Prober for Host<'_> {
    async fn run(&self, program: &Path, arguments: &[&str]) -> Result<String, Failure> {
        let first = arguments.first().copied().unwrap_or_default();
        let is_call = |head: &str| {
            let Some(call) = head.strip_prefix("$ ") else { return false };
            let (path, words) = call.split_once(' ').unwrap_or((call, ""));
            self.surroundings.path(path).canonicalize().ok() == program.canonicalize().ok()
                && first.starts_with(words)
        };
        let calls = self.sections.iter().filter(|section| is_call(&section.0));
        let (_, output) =
            calls.max_by_key(|section| section.0.len()).ok_or(Failure::new("no such call"))?;
        answer(output).map(String::from)
    }

    async fn ask(&self, question: &Question) -> Result<String, Failure> {
        Ok(json!({"Ok": self.value(question)?}).to_string())
    }
}

async fn examine(root: &Path, sections: &Sections) -> Report {
    let mut hosts = vec![];
    for part in sections.chunk_by(|_, next| !next.0.starts_with("host ")) {
        let name = part[0].0.strip_prefix("host ");
        let mut host = HostReport::new(name.unwrap_or("here").into());
        let facts =
            gather::facts(&Host::build(&root.join(&host.host), part), Path::new("/data")).await;
        // As they come from a worker.
        host.facts = serde_json::from_str(&serde_json::to_string(&facts).unwrap()).unwrap();
        name.into_iter().for_each(|_| host.offer("0.1.0".into(), 0, None));
        hosts.push(host);
    }
    Report::new(hosts, None, vec![])
}

#[tokio::test]
async fn each_setup_gets_its_verdicts_and_no_others() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/setups");
    let files = coord_nvidia::survey::matching(&folder, "*.txt");
    assert!(files.len() >= 12);
    let mut mistakes = vec![];
    for file in files {
        let root = tempfile::tempdir().unwrap();
        let sections = sections(&fs::read_to_string(&file).unwrap());
        let root = root.path().canonicalize().unwrap();
        let report = examine(&root, &sections).await;
        let unrooted = |text: String, host: &HostReport| {
            text.replace(root.join(&host.host).to_str().unwrap(), "")
        };
        let text = report.hosts.iter().fold(report.to_string(), unrooted);
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let verdicts =
            report.verdicts.iter().map(|it| format!("{:?} {}", it.level, it.check).to_lowercase());
        let (mut verdicts, mut expected) = (
            Vec::from_iter(verdicts),
            Vec::from_iter(body(&sections, "verdicts").unwrap().lines()),
        );
        verdicts.sort();
        expected.sort();
        let missing: Vec<_> = body(&sections, "shows")
            .unwrap()
            .lines()
            .filter(|line| !words.contains(line))
            .collect();
        if verdicts != expected || !missing.is_empty() {
            mistakes
                .push(format!("{}: {verdicts:?}, and lacks {missing:?}\n{text}", file.display()));
        }
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n"));
}

#[tokio::test]
async fn a_launch_names_a_hanging_nccl_and_a_missing_libibverbs_without_loading_anything() {
    let root = tempfile::tempdir().unwrap();
    let sections = sections(include_str!("setups/infiniband-without-libibverbs.txt"));
    let mut hosts = vec![];
    for part in sections.chunk_by(|_, next| !next.0.starts_with("host ")) {
        let mut report = HostReport::new(part[0].0.replace("host ", ""));
        let host = Host::build(&root.path().join(&report.host), part);
        let mut facts = gather::quick_facts(&host, Path::new("/data")).await;
        facts.set_visible_gpus(serde_json::from_value(host.gpus().unwrap().into()).unwrap());
        report.facts = Some(facts);
        hosts.push(report);
    }
    let verdicts = coord_doctor::judge::quick(&hosts);
    let hosts_with = |check| -> Vec<_> {
        verdicts.iter().filter(|it| it.check == check).flat_map(|it| it.hosts.clone()).collect()
    };
    assert_eq!(hosts_with("nccl_hangs"), ["bare", "whole", "unplugged"]);
    assert_eq!(hosts_with("libibverbs_missing"), ["bare"]);
}
