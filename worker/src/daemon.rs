//! A worker as a process: its signals, its probes, and what it tells whoever started it.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coord_job::OrRefuse;
use coord_os::signals::{SignalKind, signal};
use coord_telemetry::output;
use coord_transport::Keys;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;

use crate::{Settings, Shutdown, Worker, systemd};

const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// Begins the line that tells a starter where the worker is.
pub const LISTENING: &str = "listening on ";
pub const DEFAULT_CACHE_GIB: u16 = 8;

/// Prints `listening on ADDRESS`, then serves until a signal or `dismissal`. The first signal lets
/// the ranks finish their step. A second does not, unless a launch is there to dismiss the worker:
/// Slurm signals a job that it pre-empts twice.
pub fn serve(
    settings: Settings,
    health_listen: Option<SocketAddr>,
    dismissal: Option<LocalBoxFuture<Shutdown>>,
) -> Result<()> {
    output::write_in_background()?;
    coord_os::runtime::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::spawn(watch_expiry(settings.keys.clone()));
        let (listen, state_dir) = (settings.listen, settings.state_dir.clone());
        let worker = Worker::bind(settings).await.map_err(|error| match dismissal {
            Some(_) => without_flags(error, listen, &state_dir),
            None => error,
        });
        let worker = worker.or_refuse()?;
        let probes = listen_for_probes(health_listen).await.or_refuse()?;
        output::print(format!("{LISTENING}{}\n", worker.address()?));
        if let Some(listener) = probes {
            output::print(format!("health on {}\n", listener.local_addr()?));
            tokio::spawn(worker.health().serve_plainly(listener));
        }
        systemd::note_ready(worker.address()?);
        // Schedulers send this to every process of a job, and it is meant for the coordinator.
        let _ignored = signal(SignalKind::user_defined1())?;
        let (is_attended, mut signals) = (dismissal.is_some(), 0);
        let mut dismissal = dismissal.unwrap_or_else(|| std::future::pending().boxed()).fuse();
        let shutdown = async || {
            tokio::select! {
                _ = terminate.recv() => signals += 1,
                _ = interrupt.recv() => signals += 1,
                how = &mut dismissal => return how,
            }
            systemd::note_stopping();
            if signals == 1 || is_attended { Shutdown::Drain } else { Shutdown::SaveAndExit }
        };
        worker.serve(shutdown).await
    })
}

async fn listen_for_probes(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    let Some(address) = address else { return Ok(None) };
    TcpListener::bind(address).await.map(Some).with_context(|| {
        format!("cannot listen on {address}. Choose another address or port with --health_listen")
    })
}

/// A worker may run for longer than its keys last.
async fn watch_expiry(keys: Keys) {
    loop {
        tokio::time::sleep(EXPIRY_CHECK_INTERVAL).await;
        if let Err(error) = keys.check_expiry() {
            tracing::warn!("{error:#}");
        }
    }
}

/// Says why the worker could not start, to a user who never gave it `--listen` or `--state_dir`.
fn without_flags(error: anyhow::Error, listen: SocketAddr, state_dir: &Path) -> anyhow::Error {
    let Some(cause) = error.root_cause().downcast_ref::<std::io::Error>() else { return error };
    if std::net::TcpListener::bind(listen).is_err() {
        return anyhow!(
            "cannot listen on port {} ({cause}). If a coord-worker runs there already, leave out \
             --ssh. Otherwise give the host another port= in the hosts file",
            listen.port()
        );
    }
    let folder = state_dir.parent().unwrap_or(state_dir).display();
    anyhow!("cannot make the worker's folder in {folder} ({cause}). Check that you may write there")
}
