//! The page that is served while a job's folder is held, and who may learn its address.

use std::io::{self, Write};
use std::path::Path;

use coord_os::files;
use coord_telemetry::http::Server;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{JobFolder, SCRATCH_FOLDER, read_versioned};

/// In the launch's scratch folder, for the job's user alone.
const ADDRESS_FILE: &str = "page-address";
/// Likewise private, but it outlasts the launch.
const KEPT_ADDRESS_FILE: &str = ".coord-page";
const FORMAT_VERSION: u32 = 1;

/// A port of loopback, and a path that nobody can guess.
#[derive(Clone, Copy)]
pub struct PageAddress {
    pub port: u16,
    secret: u128,
}

impl PageAddress {
    /// On any free port.
    pub fn random() -> Self {
        Self { port: 0, secret: Uuid::new_v4().as_u128() }
    }

    pub fn secret(&self) -> String {
        format!("{:032x}", self.secret)
    }
}

#[derive(Serialize, Deserialize)]
struct Kept {
    format_version: u32,
    /// The device and the inode. A copy of the folder may be another user's job.
    folder: (u64, u64),
    port: u16,
    secret: String,
}

pub(crate) struct LivePage {
    server: Server,
    /// `None` if the user chose the address, which all may then know.
    private: Option<PageAddress>,
}

impl LivePage {
    fn url(&self) -> String {
        self.server.url() + &self.private.map_or(String::new(), |it| it.secret() + "/")
    }
}

impl JobFolder {
    /// Keeps the page's server for as long as the folder is held.
    pub fn set_page(&mut self, server: Server, private: Option<PageAddress>) {
        let private = private.map(|address| PageAddress { port: server.port(), ..address });
        self.page = Some(LivePage { server, private });
    }

    /// Tells the pages that are open how the job has ended, which takes the folder as it is now.
    pub fn close_page(&mut self) {
        self.page = None;
    }

    /// Where an earlier launch served the page, unless another user may have seen or written that.
    pub fn earlier_page(&self) -> Option<PageAddress> {
        let path = self.path().join(KEPT_ADDRESS_FILE);
        path.symlink_metadata().ok().filter(files::is_private)?;
        let kept: Kept = read_versioned(&path, FORMAT_VERSION).ok()??;
        let secret = u128::from_str_radix(&kept.secret, 16).ok()?;
        (Some(kept.folder) == self.file_identity().ok())
            .then_some(PageAddress { port: kept.port, secret })
    }

    fn file_identity(&self) -> io::Result<(u64, u64)> {
        let path = self.path();
        files::identity(&path, &path.metadata()?)
    }

    /// To be called once the job is accepted, so that a refusal stands alone.
    pub fn announce_page(&self) {
        if let Some(page) = self.page.as_ref().map(LivePage::url) {
            tracing::info!(page, "watch the job at {page}");
        }
    }

    /// Returns the address if all may know it, and otherwise stores it for [`secret_address`].
    pub(crate) fn publish_page(&self) -> Option<String> {
        let page = self.page.as_ref()?;
        let Some(address) = page.private else { return Some(page.url()) };
        // All but the first call fail to create the file.
        if write_private(&self.scratch().join(ADDRESS_FILE), page.url().as_bytes()).is_ok() {
            let _ = self.keep_address(address);
        }
        None
    }

    fn keep_address(&self, address: PageAddress) -> io::Result<()> {
        let kept = Kept {
            format_version: FORMAT_VERSION,
            folder: self.file_identity()?,
            port: address.port,
            secret: address.secret(),
        };
        let draft = self.scratch().join(KEPT_ADDRESS_FILE);
        write_private(&draft, &serde_json::to_vec(&kept)?)?;
        std::fs::rename(draft, self.path().join(KEPT_ADDRESS_FILE))
    }
}

fn write_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    let written = files::create_private(path)?.write_all(contents);
    written.inspect_err(|_| drop(std::fs::remove_file(path)))
}

/// `None` also for a user who may not know it.
pub(crate) fn secret_address(folder: &Path, launch: &str) -> Option<String> {
    std::fs::read_to_string(folder.join(SCRATCH_FOLDER).join(launch).join(ADDRESS_FILE)).ok()
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs::{self, File};

    use super::*;

    #[test]
    fn a_stored_address_is_used_again_unless_it_was_copied_or_laid_open() {
        let root = tempfile::tempdir().unwrap();
        let [original, copy] =
            ["a", "b"].map(|it| JobFolder::claim(&root.path().join(it)).unwrap());
        let (device, inode) = original.file_identity().unwrap();
        let secret = "00e0c3a1d97f4e62b8a4107c9d3e6f21";
        let version_1 = format!(
            r#"{{"format_version":1,"folder":[{device},{inode}],"port":36555,"secret":"{secret}"}}"#
        );
        let stored = original.path().join(KEPT_ADDRESS_FILE);
        write_private(&stored, version_1.as_bytes()).unwrap();
        let address = original.earlier_page().unwrap();
        assert_eq!((address.port, &*address.secret()), (36555, secret));

        fs::copy(&stored, copy.path().join(KEPT_ADDRESS_FILE)).unwrap();
        assert!(copy.earlier_page().is_none());
        files::set_mode(&File::open(stored).unwrap(), 0o640).unwrap();
        assert!(original.earlier_page().is_none());
    }
}
