//! The flags that say how a job shows its progress.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use crate::values::{http_address, interval};

#[derive(Args, Clone, Serialize)]
pub struct WatchingFlags {
    /// Steps between lines of progress [default: a bar, or a line every five seconds]
    #[arg(long, alias = "display_loss_steps", help_heading = "Watching", value_name = "N", value_parser = interval())]
    pub log_interval: Option<u64>,
    /// Where to write TensorBoard's event files
    #[arg(long, help_heading = "Watching", value_name = "DIR")]
    pub tensorboard_logdir: Option<PathBuf>,
    /// Time each kind of work in every step, and end with a table of where the time went
    #[arg(long, help_heading = "Training")]
    #[serde(skip)]
    pub profile: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub page: PageFlags,
}

/// `coord run` takes this too.
#[derive(Args, Clone, Serialize)]
pub struct PageFlags {
    /// Where to serve the live page and /metrics, or off [default: a random address on 127.0.0.1]
    #[arg(long, help_heading = "Watching", value_name = "ADDR:PORT", value_parser = page_listen)]
    pub page_listen: Option<PageListen>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PageListen {
    Off,
    #[serde(untagged)]
    At(SocketAddr),
}

fn page_listen(text: &str) -> Result<PageListen, &'static str> {
    if text == "off" { Ok(PageListen::Off) } else { http_address(text).map(PageListen::At) }
}
