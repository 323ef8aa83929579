//! The flags that say where a job's workers come from.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, value_parser};
use coord_coordinator::hosts::{self, Host};
use serde::Serialize;

use super::discovery::ServiceName;
use super::slurm;
use crate::remote::Ssh;

#[derive(Args, Clone, Serialize)]
pub struct WorkerFlags {
    /// Start a worker on each host of --nodes through ssh, for the length of the job
    #[arg(long, help_heading = "Where")]
    ssh: Option<bool>,
    /// Use the workers at the addresses of this DNS name, such as a headless service's
    #[arg(long, help_heading = "Where", value_name = "NAME[:PORT]", conflicts_with = "nodes")]
    pub discover: Option<ServiceName>,
    /// With --discover, wait for this many hosts before the start [default: 1]
    #[arg(long, help_heading = "Where", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    min_hosts: Option<u32>,
    /// Start a worker on each node of the Slurm allocation [default: inside one]
    #[arg(long, help_heading = "Where")]
    slurm: Option<bool>,
}

#[derive(Clone)]
pub enum Source {
    /// One on this machine, on loopback.
    Local,
    /// They run already.
    Listed {
        file: PathBuf,
        hosts: Vec<Host>,
    },
    Ssh {
        file: PathBuf,
        hosts: Vec<Host>,
        ssh: Ssh,
    },
    Slurm {
        nodes: String,
    },
    Discovered {
        service: ServiceName,
        fewest: u32,
    },
}

impl WorkerFlags {
    /// Reads the hosts file, and dials nobody. `local_ranks` is `--ranks`, which means this machine.
    pub fn source(&self, nodes: Option<&Path>, local_ranks: Option<u32>) -> Result<Source> {
        let ways = [
            ("--nodes", nodes.is_some()),
            ("--discover", self.discover.is_some()),
            ("--slurm", self.slurm == Some(true)),
            ("--ranks", local_ranks.is_some()),
        ];
        let mut given = ways.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag));
        if let (Some(first), Some(second)) = (given.next(), given.next()) {
            bail!("{first} and {second} both say where to run. Keep one");
        }
        let is_over_ssh = self.ssh == Some(true);
        ensure!(nodes.is_some() || !is_over_ssh, "--ssh needs --nodes, with a hosts file");
        ensure!(
            self.discover.is_some() || self.min_hosts.is_none(),
            "--min_hosts needs --discover"
        );
        if let Some(file) = nodes {
            let (hosts, file) = (hosts::read(file)?, file.to_owned());
            return Ok(match is_over_ssh {
                true => Source::Ssh { file, hosts, ssh: Ssh::from_environment()? },
                false => Source::Listed { file, hosts },
            });
        }
        if let Some(service) = self.discover.clone() {
            return Ok(Source::Discovered { service, fewest: self.min_hosts.unwrap_or(1) });
        }
        if local_ranks.is_some() || self.slurm == Some(false) {
            return Ok(Source::Local);
        }
        ensure!(
            self.slurm.is_none() || std::env::var_os("SLURM_JOB_NODELIST").is_some(),
            "--slurm works only inside an allocation. Run this from sbatch or salloc"
        );
        Ok(slurm::allocation()?.map_or(Source::Local, |nodes| Source::Slurm { nodes }))
    }
}
