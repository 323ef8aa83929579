//! The page that is served while a job's folder is held, and who may learn its address.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use coord_os::files;
use coord_telemetry::http::Server;

use super::{JobFolder, SCRATCH_FOLDER};

/// In the launch's scratch folder, for the job's user alone.
const ADDRESS_FILE: &str = "page-address";

pub(super) struct LivePage {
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
    /// Serves the job's page and metrics. Without `listen`, nobody can guess their address.
    pub fn serve_page(&mut self, listen: Option<SocketAddr>) -> Result<()> {
        let secret = listen.is_none().then(|| format!("{}/", uuid::Uuid::new_v4().simple()));
        let listen = listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
        let root = format!("/{}", secret.as_deref().unwrap_or_default());
        let server = crate::watching::serve(self.location(), listen, root)
            .with_context(|| format!("cannot serve the job's page on {listen}"))?;
        self.page = Some(LivePage { server, secret });
        Ok(())
    }

    /// To be called once the job is accepted, so that a refusal stands alone.
    pub(crate) fn announce_page(&self) {
        if let Some(page) = self.page.as_ref().map(LivePage::address) {
            tracing::info!(page, "watch the job at {page}");
        }
    }

    /// Returns the address if all may know it, and otherwise stores it for [`secret_address`].
    pub(super) fn publish_page(&self) -> Option<String> {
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
pub(super) fn secret_address(folder: &Path, launch: &str) -> Option<String> {
    std::fs::read_to_string(folder.join(SCRATCH_FOLDER).join(launch).join(ADDRESS_FILE)).ok()
}
