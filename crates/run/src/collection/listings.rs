//! What the hosts' checkpoint folders hold at one time.

use anyhow::Result;
use coord_cluster::files::RemoteFiles;
use coord_proto::wire::TreeEntry;
use coord_proto::wire::tree::Kind;
use futures_util::future::try_join_all;

use crate::changes::{Files, by_path, is_log};

#[derive(Default)]
pub struct Listings {
    /// These three have an item for each host.
    pub listed: Vec<Files>,
    pub roots: Vec<Vec<u8>>,
    pub was_deleted: Vec<bool>,
    /// A host has more files than it has listed.
    pub is_partial: bool,
    /// The files that are open for writing and no logs.
    pub open: Vec<String>,
    /// Names a file that is not listed.
    pub left_out: Option<String>,
}

impl Listings {
    pub async fn of(hosts: &[RemoteFiles]) -> Result<Self> {
        let listings = try_join_all(hosts.iter().map(|host| host.list(Kind::Checkpoints))).await?;
        let mut all = Self::default();
        for (host, listing) in hosts.iter().zip(listings) {
            all.listed.push(by_path(listing.entries));
            all.roots.push(listing.root);
            all.is_partial |= listing.has_more;
            all.was_deleted.push(listing.was_deleted);
            all.open.extend(listing.being_written.into_iter().filter(|path| !is_log(path)));
            let left_out = listing.left_out.map(|why| format!("{}: {why}", host.name));
            all.left_out = all.left_out.or(left_out);
        }
        Ok(all)
    }
}

pub fn without_logs(listed: &[Files]) -> impl Iterator<Item = &TreeEntry> {
    listed.iter().flat_map(Files::values).filter(|entry| !is_log(&entry.path))
}
