//! Brings home what a program wrote in the hosts' copies of its code. A worker keeps such a file
//! until we remove it, so what one run could not collect, the next in the same folder does.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use coord_cluster::files::RemoteFiles;
use coord_folder::{Console, JobFolder};
use coord_job::counted;
use coord_os::files::{Durability, sync};
use coord_proto::wire::TreeEntry;
use coord_proto::wire::tree::Kind;
use coord_transport::copy_layout::{COPY, result_path};
use coord_transport::tree;
use uuid::Uuid;

use crate::ID_FILE;
use crate::collection::Collection;
use crate::plan::Plan;
use crate::staging::{Found, Staging};
use crate::torn::{Before, Ending, Exit};

/// In the job's folder: the files, those that they replaced, those that lost their path to
/// another host's, and torn ones.
const FOLDERS: [&str; 4] = ["output", "output.previous", "output.hosts", "output.torn"];

pub struct Outputs<'a> {
    folder: &'a JobFolder,
    console: Console,
    pub job_id: String,
    /// This run or an earlier one in its folder has worked in a copy.
    has_copies: bool,
    /// The checkpoint folder, from the root of the copy's layout if it lies in that. Its files are not ours to collect.
    checkpoints: Option<PathBuf>,
    /// The host whose file has each path, among those collected since the first start.
    owners: HashMap<String, String>,
    /// The workers that were cleared of earlier files, and the checkpoint files left on each.
    pub cleared: HashMap<u64, HashSet<String>>,
    /// The hosts that have run ranks since they were last collected from, and in which start.
    pub owed: BTreeMap<String, u32>,
}

impl<'a> Outputs<'a> {
    pub fn open(plan: &Plan, folder: &'a JobFolder, console: Console) -> Result<Self> {
        let path = folder.path().join(ID_FILE);
        let earlier = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            other => {
                let bytes = other.with_context(|| format!("cannot read {}", path.display()))?;
                Some(Uuid::try_parse_ascii(bytes.trim_ascii()).ok().with_context(|| {
                    format!(
                        "{} is damaged. Remove it, and look in jobs-1 in the workers' state folders for files of earlier runs",
                        path.display()
                    )
                })?)
            }
        };
        let checkpoints = plan.options.checkpoints.as_ref().filter(|_| plan.code.is_some());
        Ok(Self {
            folder,
            console,
            job_id: earlier.unwrap_or_else(Uuid::new_v4).to_string(),
            has_copies: earlier.is_some() || plan.code.is_some(),
            checkpoints: checkpoints.and_then(|it| {
                within(&Path::new(COPY).join(&plan.working_folder).join(&it.folder))
            }),
            owners: HashMap::new(),
            cleared: HashMap::new(),
            owed: BTreeMap::new(),
        })
    }

    /// To be called before ranks start in a copy on these hosts.
    pub fn expect_from(&mut self, hosts: &[RemoteFiles], start: u32) -> Result<()> {
        if start == 1 {
            self.owners.clear();
        }
        self.owed.extend(hosts.iter().map(|host| (host.name.clone(), start)));
        self.store_id()
    }

    pub fn store_id(&self) -> Result<()> {
        self.folder.replace_file(ID_FILE, self.job_id.as_bytes(), Durability::Synced)
    }

    /// Collects what a host still has from before it was held, which new code could overwrite.
    pub async fn clear(&mut self, host: &RemoteFiles) -> Result<()> {
        if !self.cleared.contains_key(&host.id) {
            let left = self.collect(host, &Ending::default(), None).await?;
            self.cleared.insert(host.id, left);
        }
        Ok(())
    }

    /// For when no rank is running. Returns the paths from the copy that stay, as `collection` lacks them.
    pub async fn collect(
        &mut self,
        host: &RemoteFiles,
        ending: &Ending,
        collection: Option<&Collection<'_>>,
    ) -> Result<HashSet<String>> {
        if !self.has_copies {
            return Ok(HashSet::new());
        }
        let mut left = HashSet::new();
        let mut is_complete = true;
        for kind in [Kind::Outputs, Kind::OutputsBeside] {
            let left_out = loop {
                let listing = host.list(kind).await?;
                let mut ours = vec![];
                let mut home = vec![];
                for entry in &listing.entries {
                    match self.in_checkpoints(kind, entry) {
                        None => ours.push((0, entry)),
                        Some(path) if collection.is_some_and(|it| it.has(host, &path, entry)) => {
                            home.push(entry.path.clone());
                        }
                        Some(_) if kind == Kind::Outputs => _ = left.insert(entry.path.clone()),
                        Some(_) => _ = left.insert(format!("../{}", entry.path)),
                    }
                }
                self.fetch(host, kind, &ours, ending).await?;
                home.extend(ours.iter().map(|(_, entry)| entry.path.clone()));
                host.remove(kind, &home).await?;
                // What has gone makes space in the next listing.
                if !listing.has_more || home.is_empty() {
                    break listing.left_out;
                }
            };
            if let Some(why) = left_out {
                is_complete = false;
                self.console
                    .warn(format!("not all files were collected from {}: {why}", host.name));
            }
        }
        if is_complete && left.is_empty() {
            self.owed.remove(&host.name);
        }
        Ok(left)
    }

    /// The file's path from the checkpoint folder, if it lies in that.
    fn in_checkpoints(&self, kind: Kind, entry: &TreeEntry) -> Option<String> {
        let path = PathBuf::from(path_from_root(kind, entry));
        let path = path.strip_prefix(self.checkpoints.as_ref()?).ok()?.to_str()?;
        (!path.is_empty()).then(|| path.into())
    }

    async fn fetch(
        &mut self,
        host: &RemoteFiles,
        kind: Kind,
        found: &[Found<'_>],
        ending: &Ending,
    ) -> Result<()> {
        if found.is_empty() {
            return Ok(());
        }
        let unwritable =
            || format!("cannot write {}", self.folder.path().join(FOLDERS[0]).display());
        let mut staging = loop {
            let scratch = self.folder.scratch();
            let staging = Staging::new(&scratch).with_context(unwritable)?;
            let fetched = staging.fetch(std::slice::from_ref(host), kind, found).await;
            // The run's folder may have been moved meanwhile.
            if scratch == self.folder.scratch() {
                break fetched.map(|()| staging)?;
            }
        };
        let mut counts = BTreeMap::<PathBuf, usize>::new();
        for &(_, entry) in found {
            let root = self.place(&mut staging, host, kind, entry, ending);
            let root = root.with_context(|| format!("cannot put {} in place", entry.path))?;
            *counts.entry(root).or_default() += 1;
        }
        let synced = staging.sync().and_then(|()| sync(&self.folder.path()));
        synced.context("cannot write the collected files")?;
        for (root, count) in counts {
            let files = counted(count, "file");
            self.console.say(format!("collected {files} from {} in {}", host.name, root.display()));
        }
        Ok(())
    }

    /// Returns the folder that has taken the file.
    fn place(
        &mut self,
        staging: &mut Staging,
        host: &RemoteFiles,
        kind: Kind,
        entry: &TreeEntry,
        ending: &Ending,
    ) -> io::Result<PathBuf> {
        let [output, previous, conflicts, torn] = FOLDERS.map(|name| self.folder.path().join(name));
        let conflicts = host.folder_in(&conflicts);
        let path = &result_path(&path_from_root(kind, entry));
        // How the ranks that left a file behind came to end is not known.
        let is_leftover = !self.cleared.contains_key(&host.id);
        let unknown = Ending { exit: Exit::Failed, ..Ending::default() };
        let ending = if is_leftover { &unknown } else { ending };
        let is_taken = self.owners.get(path).is_some_and(|owner| *owner != host.name);
        let root = match output.join(path).symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => output,
            Ok(there) if !there.is_dir() && !is_taken => {
                let there = tree::entry(path.clone(), &there);
                let copy = staging.path((0, entry));
                let suffix = format!("/{}", entry.path);
                let was_open = ending.left_open.iter().any(|it| it.ends_with(suffix.as_bytes()));
                let before = Before { size: there.size, file: &output.join(path) };
                if is_leftover && there.modified_nanos > entry.modified_nanos {
                    conflicts
                } else if ending.has_torn(&host.name, path, &copy, Some(before), was_open)? {
                    torn
                } else {
                    tree::move_file(&output.join(path), &previous.join(path))?;
                    output
                }
            }
            _ => conflicts,
        };
        staging.place_at((0, entry), &root, path)?;
        self.owners.entry(path.clone()).or_insert_with(|| host.name.clone());
        Ok(root)
    }
}

fn path_from_root(kind: Kind, entry: &TreeEntry) -> String {
    if kind == Kind::Outputs { format!("{COPY}/{}", entry.path) } else { entry.path.clone() }
}

/// A relative path without `.` and `..`. `None` if it leads out.
fn within(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut plain, component| match component {
        Component::Normal(name) => Some(plain.join(name)),
        Component::CurDir => Some(plain),
        Component::ParentDir => plain.pop().then_some(plain),
        Component::RootDir | Component::Prefix(_) => None,
    })
}
