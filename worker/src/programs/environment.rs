//! What a worker adds to the environment that the coordinator sends.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_proto::wire::{Environment, StartProgram};

use super::bytes_of;

pub const ERROR_FILE_VARIABLE: &str = "TORCHELASTIC_ERROR_FILE";
/// Linux refuses to start a program with a variable of 128 KiB.
const MAX_VALUE_BYTES: usize = 120 << 10;

pub type Variables = HashMap<String, Vec<u8>>;

/// The variables to set on top of the worker's own.
pub fn resolve(Environment { fixed, defaults }: Environment) -> Variables {
    let unless_ours = |(name, value): (String, Vec<u8>)| match std::env::var_os(&name) {
        None => Some((name, value)),
        Some(ours) if name == "PATH" && bytes_of(&ours) != value => {
            Some((name, [value, bytes_of(ours)].join(&b':')))
        }
        Some(_) => None,
    };
    defaults.into_iter().filter_map(unless_ours).chain(fixed).collect()
}

/// A rank's variables, and the file to which PyTorch's `@record` would write its exception.
pub fn of_rank(
    sent: Environment,
    start: &StartProgram,
    job_folder: &Path,
) -> Result<(Variables, PathBuf)> {
    let folder = job_folder.join(format!("rank-{}", start.rank));
    let unwritable = || format!("cannot write in {}", folder.display());
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).with_context(unwritable)?;
    let error_file = folder.join("error.json");
    let mut variables = resolve(sent);
    variables.insert(ERROR_FILE_VARIABLE.into(), bytes_of(&error_file));
    if !start.shards.is_empty() {
        let list = folder.join("shards.txt");
        fs::write(&list, [start.shards.join(&b'\n'), vec![b'\n']].concat())
            .with_context(unwritable)?;
        variables.insert("COORD_SHARDS_FILE".into(), bytes_of(list));
        let joined = Some(start.shards.join(&b',')).filter(|it| it.len() <= MAX_VALUE_BYTES);
        variables.extend(joined.map(|joined| ("COORD_SHARDS".into(), joined)));
    }
    Ok((variables, error_file))
}
