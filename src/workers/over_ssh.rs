//! Workers that are started through ssh, on the hosts of a file that may change.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_coordinator::hosts::{self, Devices, Host};
use coord_transport::{Keys, Role};

use super::guest::{Kind, Order};
use super::started::{Started, Way};
use super::{Crew, Wanted};
use crate::remote::{self, Item, Script, Ssh};
use coord_config::flags::Device;

const READING_INTERVAL: Duration = Duration::from_millis(500);

pub struct OverSsh {
    ssh: Ssh,
    file: PathBuf,
    script: Script,
    keys: Keys,
    device: Device,
    cpu_slots: u32,
    /// As read last, and as acted on. A file that is half written should start and end nothing.
    readings: [Vec<Host>; 2],
}

impl OverSsh {
    pub fn new(ssh: Ssh, file: PathBuf, hosts: &[Host], wanted: &Wanted) -> Result<Self> {
        let program = Item::read(&coord_os::process::own_executable())?;
        Ok(Self {
            ssh,
            file,
            script: Script::new(include_str!("over_ssh.sh")).with("program", program),
            keys: Keys::load(wanted.keys, Role::Worker)?,
            device: wanted.device,
            cpu_slots: wanted.cpu_slots,
            readings: [hosts.into(), hosts.into()],
        })
    }

    pub async fn worker(&self, host: &Host) -> Result<Started> {
        let order = Order {
            listen: remote::listen_address(host).await.with_context(|| host.to_string())?,
            device: self.device,
            cpu_slots: if let Devices::First(slots) = host.devices {
                slots
            } else {
                self.cpu_slots
            },
            kind: Kind::Far { keys: self.keys.clone() },
        };
        let name = Item::value(format!("{}-{}", host.name, host.port));
        let way =
            Way::Ssh { ssh: self.ssh.clone(), script: self.script.clone().with("name", name) };
        Ok(Started::new(host.clone(), way, order))
    }

    /// Completes with the hosts when the file has changed.
    pub async fn change(&mut self) -> Vec<Host> {
        loop {
            tokio::time::sleep(READING_INTERVAL).await;
            // A pipe can be read only once. Whoever runs the job tells of mistakes in the file.
            let Some(Ok(hosts)) = self.file.is_file().then(|| hosts::read(&self.file)) else {
                continue;
            };
            let [last, in_force] = &mut self.readings;
            if std::mem::replace(last, hosts.clone()) == hosts && hosts != *in_force {
                in_force.clone_from(&hosts);
                return hosts;
            }
        }
    }

    /// The worker of a host that has gone from the file exits once the job has let it go.
    pub async fn adjust(&self, crew: &mut Crew, hosts: &[Host]) {
        let listed: HashMap<_, _> = hosts.iter().map(|host| (host.address(), host)).collect();
        crew.dismissals.retain(|address, _| listed.contains_key(address));
        for (address, host) in listed {
            if !crew.dismissals.contains_key(&address) {
                match self.worker(host).await {
                    Ok(worker) => crew.keep(worker),
                    Err(error) => tracing::warn!("{error:#}"),
                }
            }
        }
    }
}
