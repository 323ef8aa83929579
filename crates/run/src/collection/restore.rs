//! Files of the copy on their way back to the hosts.

use anyhow::{Result, ensure};
use coord_cluster::files::RemoteFiles;
use coord_job::counted;
use coord_proto::wire::TreeEntry;
use coord_proto::wire::tree::Kind;
use coord_transport::tree;
use futures_util::future::try_join_all;

use super::Collection;
use super::listings::Listings;
use crate::changes::{Files, is_same};
use crate::staging::Found;

impl Collection<'_> {
    /// Gives each host the files that it lacks or has in another state, but for those that it
    /// wrote itself. It removes nothing.
    pub async fn offer(&mut self, hosts: &[RemoteFiles]) -> Result<()> {
        let [folder, ..] = self.folders();
        let held = self.held().await?;
        let Listings { listed, is_partial, left_out, .. } = Listings::of(hosts).await?;
        // A file that is not listed may be newer than ours.
        ensure!(!is_partial, "{}", left_out.unwrap_or_default());
        let offer = async |(host, has): (&RemoteFiles, &Files)| {
            let is_own = |path: &String| {
                has.contains_key(path)
                    && self.writers.get(path).is_some_and(|it| it.1.contains(&host.id))
            };
            let lacking =
                held.values().filter(|it| !is_same(it, has.get(&it.path)) && !is_own(&it.path));
            let lacking: Vec<_> = lacking.map(|entry| (folder.join(&entry.path), entry)).collect();
            if !lacking.is_empty() {
                self.console.say(format!(
                    "restoring {} to {} from {}",
                    counted(lacking.len(), "file"),
                    host.name,
                    folder.display()
                ));
            }
            host.put(Kind::Checkpoints, lacking.into_iter()).await
        };
        try_join_all(hosts.iter().zip(&listed).map(offer)).await?;
        self.seen =
            hosts.iter().map(|host| host.id).zip(Listings::of(hosts).await?.listed).collect();
        self.starts += 1;
        Ok(())
    }

    /// Gives the hosts what they had before a torn save, so that the program does not resume from it.
    pub(super) async fn take_back(
        &self,
        hosts: &[RemoteFiles],
        held: &Files,
        files: &[Found<'_>],
    ) -> Result<()> {
        let [folder, _, conflicts_folder, _] = self.folders();
        for &(index, TreeEntry { path, .. }) in files {
            let host = &hosts[index];
            let own = host.folder_in(&conflicts_folder).join(path);
            let own = own.metadata().ok().map(|file| (own, tree::entry(path.clone(), &file)));
            let shared = held.get(path).map(|entry| (folder.join(path), entry.clone()));
            match own.filter(|(_, entry)| self.has(host, path, entry)).or(shared) {
                Some((file, entry)) => {
                    host.put(Kind::Checkpoints, [(file, &entry)].into_iter()).await?;
                }
                None => host.remove(Kind::Checkpoints, std::slice::from_ref(path)).await?,
            }
        }
        Ok(())
    }
}
