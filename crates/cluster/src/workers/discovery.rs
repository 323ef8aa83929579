//! Workers that are found as the addresses of one DNS name, as a headless service of Kubernetes or
//! a scaled service of Compose gives them. They are kept in a hosts file, which a job follows.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coord_config::flags::ServiceName;
use coord_os::files::{self, Durability};
use coord_os::temporary;

const HOSTS_FILE: &str = "discovered-hosts";
const LOOKUP_INTERVAL: Duration = Duration::from_secs(1);
/// Pods may have to wait for a node and an image.
const GATHERING_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// A pod with both kinds of address is still one worker, so IPv6 counts only where it is alone.
async fn look_up(service: &ServiceName) -> Result<BTreeSet<SocketAddr>> {
    let mut found: BTreeSet<_> =
        tokio::net::lookup_host((&*service.name, service.port)).await?.collect();
    if found.iter().any(SocketAddr::is_ipv4) {
        found.retain(SocketAddr::is_ipv4);
    }
    ensure!(!found.is_empty(), "it has no address");
    Ok(found)
}

pub struct Discovery {
    service: ServiceName,
    pub hosts_file: PathBuf,
    /// Holds that file. The job's folder would not do, since it may move.
    _folder: temporary::Folder,
}

impl Discovery {
    /// Waits until the name has `fewest` addresses.
    pub async fn gather(service: ServiceName, fewest: u32) -> Result<Self> {
        let folder =
            temporary::Folder::new().context("cannot make a temporary folder. Set TMPDIR")?;
        let discovery =
            Self { service, hosts_file: folder.path().join(HOSTS_FILE), _folder: folder };
        let name = &discovery.service.name;
        let started = Instant::now();
        let mut said = String::new();
        loop {
            let state = match look_up(&discovery.service).await {
                Ok(found) if found.len() >= fewest as usize => {
                    discovery.write(&found)?;
                    return Ok(discovery);
                }
                Ok(found) => format!("{name} has {} of {fewest} addresses", found.len()),
                Err(error) => format!("{name} is not known ({error})"),
            };
            ensure!(
                started.elapsed() < GATHERING_DEADLINE,
                "after {GATHERING_DEADLINE:?}, {state}. Check --discover, --min_hosts, and that the workers are ready"
            );
            if std::mem::replace(&mut said, state.clone()) != state {
                tracing::info!("waiting for workers: {state}");
            }
            tokio::time::sleep(LOOKUP_INTERVAL).await;
        }
    }

    /// A look-up that fails takes no host away, since DNS can fail while the workers are well.
    pub async fn follow(self) {
        let mut written = BTreeSet::new();
        loop {
            tokio::time::sleep(LOOKUP_INTERVAL).await;
            if let Ok(found) = look_up(&self.service).await
                && found != written
                && self.write(&found).is_ok()
            {
                written = found;
            }
        }
    }

    fn write(&self, found: &BTreeSet<SocketAddr>) -> Result<()> {
        let lines: String =
            found.iter().map(|it| format!("{} port={}\n", it.ip(), it.port())).collect();
        files::replace(&self.hosts_file, lines.as_bytes(), Durability::Cached)
            .with_context(|| format!("cannot write {}", self.hosts_file.display()))?;
        Ok(())
    }
}
