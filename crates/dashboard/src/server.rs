//! Serves the live page, its data and Prometheus's metrics while a job's folder is held.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use coord_config::flags::PageListen;
use coord_folder::{JobFolder, Location, PageAddress};
use coord_job::refuse;
use coord_telemetry::http::{Document, Server};
use ring::hmac;
use serde::Serialize;

use crate::exporter;
use crate::history::History;
use crate::page::{self, Data, Mode};
use crate::steps::TileId;

/// Without `listen`, the page has an address that nobody can guess, and the job does not fail for
/// want of it.
pub fn serve(folder: &mut JobFolder, listen: Option<PageListen>) -> Result<()> {
    match listen {
        Some(PageListen::Off) => {}
        Some(PageListen::At(address)) => match start(folder.location(), address, None) {
            Ok(server) => folder.set_page(server, None),
            Err(error) => refuse!("{error:#}. Give --page_listen another address or port, or off"),
        },
        None => {
            let at = |address: PageAddress| {
                let listen = (Ipv4Addr::LOCALHOST, address.port).into();
                start(folder.location(), listen, Some(address.secret())).map(|it| (it, address))
            };
            // Whoever has taken the earlier port may have learnt the earlier secret too.
            let earlier = folder.earlier_page().and_then(|address| at(address).ok());
            match earlier.map_or_else(|| at(PageAddress::random()), Ok) {
                Ok((server, address)) => folder.set_page(server, Some(address)),
                Err(error) => tracing::warn!("{error:#}"),
            }
        }
    }
    Ok(())
}

/// Nothing is read until somebody asks who knows the `secret`.
fn start(folder: Location, listen: SocketAddr, secret: Option<String>) -> Result<Server> {
    let root = secret.as_ref().map_or("/".into(), |secret| format!("/{secret}/"));
    let mut history = History::new(&folder.path());
    let site = move |path: &str| {
        if let Some((secret, challenge)) = secret.as_ref().zip(path.strip_prefix("/proof/")) {
            return json(&proof(secret, challenge)).map(Some);
        }
        let Some(path) = below(&root, path) else { return Ok(None) };
        history.follow(&folder.path());
        answer(&mut history, path)
    };
    Server::start(listen, site).with_context(|| format!("cannot serve the job's page on {listen}"))
}

fn answer(history: &mut History, path: &str) -> Result<Option<Document>> {
    match Vec::from_iter(path.split('/'))[..] {
        [""] => page::render(&Data::new(vec![history.view()?], vec![]), Mode::Live).map(Some),
        ["data.json"] => json(&Data::new(vec![history.view()?], vec![])).map(Some),
        ["metrics"] => Ok(Some(exporter::metrics(&history.view()?))),
        ["tiles", revision, level, index] => {
            let (Ok(level), Ok(index)) = (level.parse(), index.parse()) else { return Ok(None) };
            history.tile(revision, TileId { level, index })?.as_ref().map(json).transpose()
        }
        _ => Ok(None),
    }
}

fn json(value: &impl Serialize) -> Result<Document> {
    Ok(Document::new("application/json", serde_json::to_string(value)?))
}

/// Between launches any user can take the port. So a page that has lost its server sends the secret
/// again only to one that has shown, with this, that it knows it.
fn proof(secret: &str, challenge: &str) -> Vec<u8> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    hmac::sign(&key, challenge.as_bytes()).as_ref().into()
}

/// `root` may be a secret, so the time that this takes does not tell how much of it was right.
fn below<'a>(root: &str, path: &'a str) -> Option<&'a str> {
    let (start, rest) = path.split_at_checked(root.len())?;
    let difference = start.bytes().zip(root.bytes()).fold(0, |all, (a, b)| all | (a ^ b));
    (std::hint::black_box(difference) == 0).then_some(rest)
}
