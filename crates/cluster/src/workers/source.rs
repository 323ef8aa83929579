//! Where a job's workers come from.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coord_config::flags::{ServiceName, WorkerFlags};

use super::slurm;
use crate::hosts::{self, Host};
use crate::remote::Ssh;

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

impl Source {
    /// Reads the hosts file, and dials nobody. `local_ranks` is `--ranks`, which means this machine.
    pub fn of(
        flags: &WorkerFlags,
        nodes: Option<&Path>,
        local_ranks: Option<u32>,
    ) -> Result<Source> {
        let ways = [
            ("--nodes", nodes.is_some()),
            ("--discover", flags.discover.is_some()),
            ("--slurm", flags.slurm == Some(true)),
            ("--ranks", local_ranks.is_some()),
        ];
        let mut given = ways.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag));
        if let (Some(first), Some(second)) = (given.next(), given.next()) {
            bail!("{first} and {second} both say where to run. Keep one");
        }
        let is_over_ssh = flags.ssh == Some(true);
        ensure!(nodes.is_some() || !is_over_ssh, "--ssh needs --nodes, with a hosts file");
        ensure!(
            flags.discover.is_some() || flags.min_hosts.is_none(),
            "--min_hosts needs --discover"
        );
        if let Some(file) = nodes {
            let hosts = hosts::read(file)?;
            let file = file.to_owned();
            return Ok(match is_over_ssh {
                true => Source::Ssh { file, hosts, ssh: Ssh::from_environment()? },
                false => Source::Listed { file, hosts },
            });
        }
        if let Some(service) = flags.discover.clone() {
            return Ok(Source::Discovered { service, fewest: flags.min_hosts.unwrap_or(1) });
        }
        if local_ranks.is_some() || flags.slurm == Some(false) {
            return Ok(Source::Local);
        }
        ensure!(
            flags.slurm.is_none() || std::env::var_os("SLURM_JOB_NODELIST").is_some(),
            "--slurm works only inside an allocation. Run this from sbatch or salloc"
        );
        Ok(slurm::allocation()?.map_or(Source::Local, |nodes| Source::Slurm { nodes }))
    }
}
