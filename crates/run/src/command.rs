//! From the user's words to the program that each host runs, and the variables that it gets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_cluster::pool::is_shared_nccl_variable;

/// Passed on unasked, with NCCL's, since they decide what Python runs and how PyTorch connects.
const USUAL_VARIABLES: [&str; 5] = ["PATH", "PYTHONPATH", "OMP_NUM_THREADS", "TORCH_*", "GLOO_*"];

pub struct CommandLine {
    /// The program and its arguments.
    pub words: Vec<OsString>,
    /// Whether Python is to run it. `None` goes by its name.
    pub is_python: Option<bool>,
    /// As for `python -m`.
    pub is_module: bool,
    /// The name of a flag by which it is also given its local rank.
    pub local_rank_flag: Option<&'static str>,
}

pub struct Program {
    /// The first of these that a host has is run.
    pub names: Vec<OsString>,
    pub arguments: Vec<OsString>,
    /// The script among the arguments, which must be on every host.
    pub script: Option<PathBuf>,
    /// Other paths among them.
    pub mentioned: Vec<PathBuf>,
}

/// It has no `Debug`, since the values may be secrets.
#[derive(Default)]
pub struct Variables {
    pub fixed: BTreeMap<String, OsString>,
    /// A worker's own values win over these.
    pub defaults: BTreeMap<String, OsString>,
}

impl CommandLine {
    fn is_run_by_python(&self) -> bool {
        self.is_python.unwrap_or_else(|| self.words[0].as_encoded_bytes().ends_with(b".py"))
    }

    pub fn program(&self) -> Program {
        let (names, mut arguments): (_, Vec<_>) = if self.is_run_by_python() {
            let chosen = std::env::var_os("PYTHON_EXEC").map(|python| vec![python]);
            let options =
                ["-u"].into_iter().chain(self.is_module.then_some("-m")).map(OsString::from);
            let names = chosen.unwrap_or_else(|| vec!["python3".into(), "python".into()]);
            (names, options.chain(self.words.clone()).collect())
        } else {
            (vec![self.words[0].clone()], self.words[1..].to_vec())
        };
        let (script, own_from) = find_script(&names[0], self.is_run_by_python(), &arguments);
        if let Some(name) = self.local_rank_flag {
            arguments.insert(own_from, format!("--{name}=${{local_rank}}").into());
        }
        let paths = arguments[own_from..].iter().map(|argument| {
            let value = argument.to_str().and_then(|it| it.strip_prefix("--")?.split_once('='));
            value.map_or_else(|| PathBuf::from(argument), |(_, value)| value.into())
        });
        let mentioned = paths.filter(|path| path.exists()).collect();
        Program { names, arguments, script, mentioned }
    }

    /// `chosen` are the values of `--env`.
    pub fn variables(&self, chosen: &[OsString]) -> Result<Variables> {
        let own =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let own: Vec<_> = own.filter(|(name, _)| !is_reserved(name)).collect();
        let mut variables = Variables::default();
        let is_usual = |name: &str| {
            is_shared_nccl_variable(name) || USUAL_VARIABLES.iter().any(|it| matches(it, name))
        };
        variables.defaults.extend(own.iter().filter(|(name, _)| is_usual(name)).cloned());
        if !self.is_run_by_python() {
            // What `python -u` does, for a Python that the command starts itself.
            variables.defaults.insert("PYTHONUNBUFFERED".into(), "1".into());
        }
        for word in chosen {
            let mut parts = word.as_encoded_bytes().splitn(2, |&byte| byte == b'=');
            let name = parts.next().and_then(|name| str::from_utf8(name).ok());
            let name = name.filter(|name| !name.is_empty());
            let name = name.context("--env needs NAME, NAME=VALUE or 'PREFIX*'")?;
            ensure!(
                !is_reserved(name),
                "--env {name}: coord sets this for each rank. Choose GPUs in the hosts file, and the meeting place with --master_addr and --master_port"
            );
            let found: Vec<_> = match parts.next() {
                Some(value) => vec![(name.into(), coord_os::files::name_from(value))],
                None => own.iter().filter(|(own, _)| matches(name, own)).cloned().collect(),
            };
            ensure!(
                !found.is_empty() || name.ends_with('*'),
                "--env {name}: there is no such variable here. Export it, or write --env {name}=VALUE"
            );
            variables.fixed.extend(found);
        }
        Ok(variables)
    }
}

/// The script of an interpreter, and where the script's own arguments begin.
fn find_script(program: &OsStr, is_python: bool, words: &[OsString]) -> (Option<PathBuf>, usize) {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let version = name.strip_prefix("python");
    let is_python = is_python || version.is_some_and(|it| !it.contains(char::is_alphabetic));
    if !is_python && name != "sh" && name != "bash" {
        return (None, 0);
    }
    let mut at = 0;
    while let Some(word) = words.get(at).map(|word| word.to_string_lossy()) {
        if !word.starts_with(['-', '+']) {
            return (Some(words[at].clone().into()), at + 1);
        }
        let letters = if word.starts_with("--") { "" } else { &word[1..] };
        // An option with a value takes the rest of its word, or else the next word.
        let with_value: &[char] = if is_python { &['c', 'm', 'W', 'X'] } else { &['o', 'O'] };
        let option = letters.find(with_value).map(|index| &letters[index..]);
        at += 1 + usize::from(option.is_some_and(|option| option.len() == 1));
        if is_python && option.is_some_and(|option| option.starts_with(['c', 'm'])) {
            return (None, at.min(words.len()));
        } else if !is_python && letters.contains('c') {
            break;
        }
    }
    (None, words.len())
}

/// Whether the run sets this variable itself, so that passing it on could have no effect.
fn is_reserved(name: &str) -> bool {
    let scope = ["LOCAL_", "GROUP_", "ROLE_"].iter().find_map(|scope| name.strip_prefix(scope));
    ["RANK", "WORLD_SIZE"].contains(&scope.unwrap_or(name))
        || ["MASTER_ADDR", "MASTER_PORT", "ROLE_NAME", "CUDA_VISIBLE_DEVICES"].contains(&name)
}

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interpreters_options_are_not_taken_for_its_script() {
        for (line, script, own_from) in [
            ("python train.py x", Some("train.py"), 1),
            ("/venv/bin/python3.11 -u -W ignore -Xfrozen_modules train.py", Some("train.py"), 5),
            ("python -m package x", None, 2),
            ("python -mtorch.x y", None, 1),
            ("python -uc text x", None, 2),
            ("bash -eo pipefail go.sh x", Some("go.sh"), 3),
            ("sh -ec text name", None, 3),
            ("python-config train.py", None, 0),
            ("./train data.py", None, 0),
        ] {
            let words: Vec<_> = line.split(' ').map(OsString::from).collect();
            let expected = (script.map(PathBuf::from), own_from);
            assert_eq!(find_script(&words[0], false, &words[1..]), expected, "{line}");
        }
    }
}
