//! Serves the live page, its data and Prometheus's metrics while a job's folder is held.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use coord_config::flags::PageListen;
use coord_folder::{JobFolder, Location};
use coord_job::refuse;
use coord_telemetry::http::{Document, Server};

use crate::history::History;
use crate::{exporter, page};

/// Without `listen`, the page has an address that nobody can guess, and the job does not fail for
/// want of it.
pub fn serve(folder: &mut JobFolder, listen: Option<PageListen>) -> Result<()> {
    let (address, secret) = match listen {
        Some(PageListen::Off) => return Ok(()),
        Some(PageListen::At(address)) => (address, None),
        None => {
            ((Ipv4Addr::LOCALHOST, 0).into(), Some(format!("{}/", uuid::Uuid::new_v4().simple())))
        }
    };
    let root = format!("/{}", secret.as_deref().unwrap_or_default());
    let server = start(folder.location(), address, root);
    match server.with_context(|| format!("cannot serve the job's page on {address}")) {
        Ok(server) => folder.set_page(server, secret),
        Err(error) if listen.is_none() => tracing::warn!("{error:#}"),
        Err(error) => refuse!("{error:#}. Give --page_listen another address or port, or off"),
    }
    Ok(())
}

/// Nothing is read until somebody asks for a path that begins with `root`.
fn start(folder: Location, listen: SocketAddr, root: String) -> Result<Server> {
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
