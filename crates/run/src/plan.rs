//! What the user has asked for, and the plan that is made of it. Making it refuses what cannot work.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_cluster::workers::Source;
use coord_config::flags::PageListen;
use coord_folder::{JobFolder, STATUS_FILE, status};
use coord_job::DeviceKind;
use coord_proto::wire::TreeEntry;
use coord_shard_tool::{expand_inputs, without_vocabulary};
use coord_transport::tree;

use crate::command::{Program, Variables};
use crate::group::Rules;
use crate::{COLLECTION_FOLDERS, ID_FILE};

pub struct RunOptions {
    pub program: Program,
    pub environment: Variables,
    /// `None` makes a new folder.
    pub output_dir: Option<PathBuf>,
    pub page_listen: Option<PageListen>,
    pub source: Source,
    /// `None` takes the user's own.
    pub keys: Option<PathBuf>,
    /// The fewest hosts and the most. `None` takes all.
    pub host_counts: Option<(usize, usize)>,
    /// `None` takes the GPUs if there are any.
    pub device: Option<DeviceKind>,
    /// `None` takes all that the hosts file gives.
    pub ranks_per_host: Option<u32>,
    /// What a worker that the run starts itself offers, if it has no GPU.
    pub cpu_slots: u32,
    pub working_folder: Option<PathBuf>,
    /// A folder of code to copy to every host.
    pub copy: Option<PathBuf>,
    /// Patterns that name the shards.
    pub input_files: Vec<String>,
    pub checkpoints: Option<Checkpoints>,
    pub master_address: Option<String>,
    pub master_port: Option<u16>,
    pub role: String,
    pub run_id: Option<String>,
    /// Its `min_hosts` is replaced once the hosts are known.
    pub rules: Rules,
    pub heartbeat_timeout: Duration,
    /// Each rank sees only its own GPU, and has 0 for `LOCAL_RANK`.
    pub virtual_local_rank: bool,
    /// The names of the signals that stop the run, as torchrun passes them on.
    pub signals_to_handle: Vec<String>,
    /// The local ranks whose output is shown. Empty for all.
    pub shown_local_ranks: Vec<u32>,
    /// torchrun's template for what goes before each line.
    pub line_prefix: String,
}

/// The options, and what they come to on this machine.
pub struct Plan {
    pub options: RunOptions,
    /// The one worker is this run's own, and sees its files.
    pub is_local: bool,
    /// The user's own, for programs whose workers have inherited a narrower one from us.
    pub umask: Option<u32>,
    /// A relative one starts from the copy of `code`.
    pub working_folder: PathBuf,
    pub code: Option<Code>,
    pub shards: Vec<PathBuf>,
}

impl Plan {
    pub fn new(
        options: RunOptions,
        shards: Vec<PathBuf>,
        users_umask: Option<u32>,
        folder: &JobFolder,
    ) -> Result<Self> {
        let output_dir = folder.path();
        ensure!(
            folder.recipe()?.is_none(),
            "{} holds a job of `coord launch`. Choose another --output_dir",
            output_dir.display()
        );
        let working_folder = match (&options.working_folder, &options.copy) {
            (given, Some(_)) => given.clone().unwrap_or_default(),
            (given, None) => std::path::absolute(given.as_deref().unwrap_or(Path::new(".")))?,
        };
        if let Some(checkpoints) = &options.checkpoints {
            checkpoints.check_apart(&working_folder, &output_dir.canonicalize()?)?;
        }
        let code = options.copy.as_deref().map(|it| Code::list(it, &output_dir).context("--copy"));
        let is_local = matches!(options.source, Source::Local);
        let is_inherited = is_local || matches!(options.source, Source::Slurm { .. });
        let umask = users_umask.filter(|_| is_inherited);
        Ok(Self { code: code.transpose()?, options, is_local, umask, working_folder, shards })
    }
}

pub fn find_shards(patterns: &[String]) -> Result<Vec<PathBuf>> {
    if patterns.is_empty() {
        return Ok(vec![]);
    }
    let shards =
        expand_inputs(patterns).context("--input_file, whose list ends at a flag or at --")?;
    let shards = without_vocabulary(shards, None);
    for shard in &shards {
        let name = shard.display();
        ensure!(shard.is_file(), "--input_file: {name} is not a plain file. Save it as one");
        ensure!(
            !std::path::absolute(shard)?.to_string_lossy().contains([',', '\n']),
            "--input_file: the path of {name} has a comma or a line break, and these separate a rank's shards. Rename it"
        );
    }
    Ok(shards)
}

pub struct Checkpoints {
    /// On the hosts, from the working folder.
    pub folder: PathBuf,
    pub interval: Duration,
}

impl Checkpoints {
    fn check_apart(&self, working_folder: &Path, output_dir: &Path) -> Result<()> {
        let here = working_folder.join(&self.folder);
        if here.is_absolute() {
            let here = resolved(&here);
            let is_collection = |name: &&str| here.starts_with(output_dir.join(name));
            ensure!(
                !output_dir.starts_with(&here) && !COLLECTION_FOLDERS.iter().any(is_collection),
                "--checkpoint_dir {} would be collected into itself, under --output_dir. Keep the two apart",
                self.folder.display()
            );
        }
        Ok(())
    }
}

/// Without links, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

/// A folder that is copied to every host.
pub struct Code {
    pub folder: PathBuf,
    pub files: Vec<TreeEntry>,
}

impl Code {
    /// Code is far smaller. A folder over this holds data or weights by mistake.
    const MAX_BYTES: u64 = 4 << 30;

    /// Leaves out version control, Python's caches and virtual environments, `output_dir`, and the
    /// folders of earlier runs.
    fn list(folder: &Path, output_dir: &Path) -> Result<Self> {
        let output_dir = output_dir.canonicalize().ok();
        let is_of_a_run = |path: &Path| {
            // Only a run that has worked in a copy has an id.
            path.join(ID_FILE).exists()
                || path.join(STATUS_FILE).is_file()
                    && status::read(path).is_ok_and(|it| it.restarts.is_some())
        };
        let skip = |path: &Path| {
            [".git", ".hg", "__pycache__"].iter().any(|name| path.ends_with(name))
                || is_of_a_run(path)
                || path.is_dir()
                    && (path.join("pyvenv.cfg").exists() || path.canonicalize().ok() == output_dir)
        };
        let files = tree::list(folder, tree::Links::Follow, &skip)?;
        let name = folder.display();
        let largest = files.iter().max_by_key(|file| file.size);
        let Some(largest) = largest.filter(|_| folder.is_dir()) else {
            bail!("{name} is not a folder with files in it")
        };
        ensure!(
            files.iter().map(|file| file.size).sum::<u64>() <= Self::MAX_BYTES,
            "{name} holds over 4 GiB, of which the largest file is {}. Name a folder of code alone, and send data with --input_file",
            largest.path
        );
        Ok(Self { folder: folder.into(), files })
    }

    /// A host that comes late must not get other code than the rest have.
    pub fn check_unchanged(&self) -> Result<()> {
        for entry in &self.files {
            let path = self.folder.join(&entry.path);
            let now = path.metadata().ok().map(|file| tree::entry(entry.path.clone(), &file));
            ensure!(
                now.as_ref() == Some(entry),
                "{} has changed since the run began, so its code can be copied no more",
                path.display()
            );
        }
        Ok(())
    }
}
