//! `coord keys`.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, value_parser};
use coord_job::OrRefuse;
use coord_transport::DEFAULT_KEY_DAYS;

#[derive(Args)]
pub struct Flags {
    /// Where to put them
    dir: PathBuf,
    /// Replace the keys in DIR, and keep the old ones in DIR/previous-N
    #[arg(long)]
    renew: bool,
    /// How many days they last
    #[arg(long, value_name = "N", default_value_t = DEFAULT_KEY_DAYS, value_parser = value_parser!(u16).range(1..))]
    days: u16,
}

pub fn run(Flags { dir, renew, days }: &Flags) -> Result<()> {
    let folder = dir.display();
    if *renew {
        let previous = coord_transport::renew_keys(dir, *days).or_refuse()?;
        tracing::info!(
            "renewed the keys. Give every worker {folder}/worker and restart it, as `coord deploy` does. Until then, --keys {} reaches them",
            previous.display()
        );
    } else {
        coord_transport::create_keys(dir, *days).or_refuse()?;
        tracing::info!(
            "made the keys. Copy {folder}/worker to every host, for coord-worker --keys, and keep {folder} for coord launch --keys"
        );
    }
    Ok(())
}
