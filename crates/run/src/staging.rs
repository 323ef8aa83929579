//! Files on their way from the hosts. They reach their places only once they have been judged.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coord_cluster::files::{RemoteFiles, TRANSFERS_AT_ONCE};
use coord_os::files::sync;
use coord_proto::wire::TreeEntry;
use coord_proto::wire::tree::Kind;
use coord_transport::tree::move_file;
use futures_util::{StreamExt, TryStreamExt, stream};

/// A file, with the index of its host.
pub type Found<'a> = (usize, &'a TreeEntry);

pub struct Staging {
    folder: tempfile::TempDir,
    /// The folders that have gained a name.
    unsynced: BTreeSet<PathBuf>,
}

impl Staging {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        Ok(Self { folder: tempfile::tempdir_in(scratch)?, unsynced: BTreeSet::new() })
    }

    /// A free name, for anything else that should go when this does.
    pub fn spare(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn root(&self, host: usize) -> PathBuf {
        self.spare(&host.to_string())
    }

    pub fn path(&self, (host, entry): Found<'_>) -> PathBuf {
        self.root(host).join(&entry.path)
    }

    pub async fn fetch(
        &self,
        hosts: &[RemoteFiles],
        kind: Kind,
        files: &[Found<'_>],
    ) -> Result<()> {
        let one = async |&(host, entry): &Found<'_>| {
            // Writing on would make a folder under the name that the run's has given up.
            ensure!(self.folder.path().exists(), "the run's folder was moved or deleted");
            hosts[host].get(kind, entry, &self.root(host)).await
        };
        stream::iter(files.iter().map(one)).buffer_unordered(TRANSFERS_AT_ONCE).try_collect().await
    }

    /// Moves a fetched file to its path under `root`, which lies in the job's folder.
    pub fn place(&mut self, file: Found<'_>, root: &Path) -> io::Result<()> {
        self.place_at(file, root, &file.1.path)
    }

    pub fn place_at(&mut self, file: Found<'_>, root: &Path, path: &str) -> io::Result<()> {
        let target = root.join(path);
        move_file(&self.path(file), &target)?;
        let folders = target.ancestors().skip(1).take_while(|it| it.starts_with(root));
        self.unsynced.extend(folders.chain(root.parent()).map(PathBuf::from));
        Ok(())
    }

    /// Only after this may a host give up what was placed.
    pub fn sync(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.unsynced).iter().try_for_each(|folder| sync(folder))
    }
}
