//! The flags of `coord deploy`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use coord_cluster::deploy::{self, DeployOptions};
use coord_config::values::MAX_PROCESSORS;

// Only this package holds the folder `deploy/`.
const SYSTEM_UNIT: &str = include_str!("../../deploy/coord-worker.service");
const USER_UNIT: &str = include_str!("../../deploy/user/coord-worker.service");
const ACCOUNT_SCRIPT: &str = include_str!("../../deploy/account.sh");

#[derive(Args)]
pub struct Flags {
    /// A hosts file. COORD_SSH may hold a command to use in place of ssh
    #[arg(long, value_name = "FILE")]
    nodes: PathBuf,
    /// The folder that `coord keys` made [default: ~/.config/coord/keys]
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// The program to install [default: the coord-worker beside this one]
    #[arg(long, value_name = "FILE")]
    worker: Option<PathBuf>,
    /// Install a service of your own user, which needs no root
    #[arg(long)]
    user: bool,
    /// Have each worker offer this many CPU ranks instead of GPUs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_PROCESSORS))]
    cpu_slots: Option<u32>,
    /// How many hosts to work on at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// Stop and remove what this command has installed
    #[arg(long)]
    undo: bool,
}

pub fn run(Flags { nodes, keys, worker, user, cpu_slots, parallel, undo }: Flags) -> Result<()> {
    deploy::run(&DeployOptions {
        hosts_file: nodes,
        keys,
        worker,
        user,
        cpu_slots,
        hosts_at_once: parallel.into(),
        undo,
        unit: if user { USER_UNIT } else { SYSTEM_UNIT },
        account_script: ACCOUNT_SCRIPT,
    })
}
