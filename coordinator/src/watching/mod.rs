//! Views of a job that are made from its folder alone: the page, Prometheus's metrics and the logs.
//! They share nothing with the coordinator's loop, and work as well after the job.

mod exporter;
mod history;
mod logs;
mod page;
mod series;
mod timeline;

use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use coord_job::OrRefuse;
use coord_telemetry::http::{Document, Server};

use crate::folder::Location;
use history::History;
pub use logs::{LogView, show_logs};
pub use page::is_report;

/// One HTML file that needs nothing else.
pub fn report(folder: &Path) -> Result<String> {
    let mut history = History::new(folder);
    let view = history.view().or_refuse()?;
    view.damage.iter().for_each(|damage| tracing::warn!("{damage}"));
    Ok(page::render(&view, page::Mode::Report)?.body)
}

/// Nothing is read until somebody asks for a path that begins with `root`.
pub(crate) fn serve(folder: Location, listen: SocketAddr, root: String) -> Result<Server> {
    let mut history = History::new(&folder.path());
    Server::start(listen, move |path| {
        let Some(path) = below(&root, path) else { return Ok(None) };
        history.follow(&folder.path());
        Ok(Some(match path {
            "" => page::render(&history.view()?, page::Mode::Live)?,
            "data.json" => {
                Document::new("application/json", serde_json::to_string(&history.view()?)?)
            }
            "metrics" => exporter::metrics(&history.view()?),
            _ => return Ok(None),
        }))
    })
}

/// `root` may be a secret, so the time that this takes does not tell how much of it was right.
fn below<'a>(root: &str, path: &'a str) -> Option<&'a str> {
    let (start, rest) = path.split_at_checked(root.len())?;
    let difference = start.bytes().zip(root.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    (std::hint::black_box(difference) == 0).then_some(rest)
}
