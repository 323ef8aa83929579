//! Workers that are started through ssh, on the hosts of a file that may change.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_job::DeviceKind;
use coord_transport::{Keys, Role};

use super::job_worker::{Kind, WorkerSpec};
use super::managed::{Launcher, ManagedWorker};
use super::{Running, WorkerOptions};
use crate::hosts::{Devices, Host, HostsFile};
use crate::remote::{self, Item, Script, Ssh};

pub struct OverSsh {
    ssh: Ssh,
    file: Option<HostsFile>,
    script: Script,
    keys: Keys,
    device: Option<DeviceKind>,
    takes_adapters: bool,
    cpu_slots: u32,
}

impl OverSsh {
    pub fn new(ssh: Ssh, file: PathBuf, hosts: &[Host], options: &WorkerOptions) -> Result<Self> {
        let program = Item::read(&coord_os::process::own_executable())?;
        Ok(Self {
            ssh,
            file: HostsFile::watch(file, hosts),
            script: Script::new(include_str!("over_ssh.sh")).with("program", program),
            keys: Keys::load(options.keys, Role::Worker)?,
            device: options.device,
            takes_adapters: options.takes_adapters,
            cpu_slots: options.cpu_slots,
        })
    }

    pub async fn worker(&self, host: &Host) -> Result<ManagedWorker> {
        let spec = WorkerSpec {
            listen: remote::listen_address(host).await.with_context(|| host.to_string())?,
            device: self.device,
            takes_adapters: self.takes_adapters,
            cpu_slots: if let Devices::First(slots) = host.devices {
                slots
            } else {
                self.cpu_slots
            },
            kind: Kind::Remote { keys: self.keys.clone() },
        };
        let name = Item::value(format!("{}-{}", host.name, host.port));
        let launcher =
            Launcher::Ssh { ssh: self.ssh.clone(), script: self.script.clone().with("name", name) };
        Ok(ManagedWorker::new(host.clone(), launcher, spec))
    }

    /// Completes with the hosts when the file has changed.
    pub async fn change(&mut self) -> Vec<Host> {
        let Some(file) = &mut self.file else { return std::future::pending().await };
        loop {
            tokio::time::sleep(HostsFile::READING_INTERVAL).await;
            // Whoever runs the job tells of mistakes in the file.
            if let Some(Ok(hosts)) = file.change() {
                return hosts;
            }
        }
    }

    /// The worker of a host that has gone from the file exits once the job has let it go.
    pub async fn adjust(&self, running: &mut Running, hosts: &[Host]) {
        let listed: HashMap<_, _> = hosts.iter().map(|host| (host.address(), host)).collect();
        running.dismissals.retain(|address, _| listed.contains_key(address));
        for (address, host) in listed {
            if !running.dismissals.contains_key(&address) {
                match self.worker(host).await {
                    Ok(worker) => running.keep(worker),
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }
    }
}
