//! The page that is served while a job's folder is held, and who may learn its address.

use std::io::Write;
use std::path::Path;

use coord_os::files;
use coord_telemetry::http::Server;

use crate::{JobFolder, SCRATCH_FOLDER};

/// In the launch's scratch folder, for the job's user alone.
const ADDRESS_FILE: &str = "page-address";

pub(crate) struct LivePage {
    server: Server,
    /// The start of every path, with its slash.
    secret: Option<String>,
}

impl LivePage {
    fn address(&self) -> String {
        self.server.url() + self.secret.as_deref().unwrap_or_default()
    }
}

impl JobFolder {
    /// Keeps the page's server for as long as the folder is held.
    pub fn set_page(&mut self, server: Server, secret: Option<String>) {
        self.page = Some(LivePage { server, secret });
    }

    /// To be called once the job is accepted, so that a refusal stands alone.
    pub fn announce_page(&self) {
        if let Some(page) = self.page.as_ref().map(LivePage::address) {
            tracing::info!(page, "watch the job at {page}");
        }
    }

    /// Returns the address if all may know it, and otherwise stores it for [`secret_address`].
    pub(crate) fn publish_page(&self) -> Option<String> {
        let page = self.page.as_ref()?;
        if page.secret.is_none() {
            return Some(page.address());
        }
        let path = self.scratch().join(ADDRESS_FILE);
        if let Ok(mut file) = files::create_private(&path)
            && file.write_all(page.address().as_bytes()).is_err()
        {
            let _ = std::fs::remove_file(path);
        }
        None
    }
}

/// `None` also for a user who may not know it.
pub(crate) fn secret_address(folder: &Path, launch: &str) -> Option<String> {
    std::fs::read_to_string(folder.join(SCRATCH_FOLDER).join(launch).join(ADDRESS_FILE)).ok()
}
