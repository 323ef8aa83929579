//! A worker as a process: its ports, its signals, and what it tells whoever started it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coord_job::OrRefuse;
use coord_os::signals::{SignalKind, signal};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::doctor_server::DoctorServer;
use coord_proto::wire::worker_server::WorkerServer;
use coord_telemetry::output;
use coord_transport::{Health, Keys, Services};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use crate::doctor::DoctorService;
use crate::host::Host;
use crate::service::WorkerService;
use crate::state::StateFolder;
use crate::supervisor::{Call, Supervisor};
use crate::{Settings, Shutdown, systemd, uncollected};

const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(24 * 60 * 60);
/// Begins the line that tells a starter where the worker is.
pub const LISTENING: &str = "listening on ";
pub const DEFAULT_CACHE_GIB: u16 = 8;

/// Prints `listening on ADDRESS`, then serves until a signal or `dismissal`. The first signal lets
/// the ranks finish their step. A second does not, unless a launch is there to dismiss the worker:
/// Slurm signals a job that it pre-empts twice.
pub fn serve(
    mut settings: Settings,
    health_listen: Option<SocketAddr>,
    dismissal: Option<LocalBoxFuture<Shutdown>>,
) -> Result<()> {
    output::write_in_background()?;
    coord_os::runtime::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::spawn(watch_expiry(settings.keys.clone()));
        let is_attended = dismissal.is_some();
        let (server, listener, host) = bind(&mut settings)
            .await
            .map_err(|error| if is_attended { without_flags(error, &settings) } else { error })
            .or_refuse()?;
        let health = announce(listener.local_addr()?, health_listen).await?;
        // Schedulers send this to every process of a job, and it is meant for the coordinator.
        let _ignored = signal(SignalKind::user_defined1())?;

        let (calls, queued) = mpsc::channel(64);
        let services = services(&host, calls.clone());
        let names = services.names();
        let services = services.with_health_and_reflection(&health).await?;
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let mut dismissal = dismissal.unwrap_or_else(|| std::future::pending().boxed()).fuse();
        let shutdowns = async {
            let mut signals = 0;
            loop {
                let dismissed = tokio::select! {
                    _ = terminate.recv() => None,
                    _ = interrupt.recv() => None,
                    how = &mut dismissal => Some(how),
                };
                let how = dismissed.unwrap_or_else(|| {
                    signals += 1;
                    systemd::note_stopping();
                    if signals == 1 || is_attended {
                        Shutdown::Drain
                    } else {
                        Shutdown::SaveAndExit
                    }
                });
                if how != Shutdown::WhenIdle {
                    health.note_stopping(&names).await;
                }
                let _ = calls.send(Call::Shutdown(how)).await;
            }
        };
        tokio::select! {
            result = server.serve_with_incoming(services, incoming) => result?,
            () = Supervisor::run(host.clone(), queued) => {}
            () = shutdowns => {}
        }
        if !settings.keeps_cache {
            host.cache().clear();
        }
        Ok(())
    })
}

/// Takes the state folder and the port.
async fn bind(settings: &mut Settings) -> Result<(Server, TcpListener, Arc<Host>)> {
    let server = coord_transport::server(&settings.keys, settings.listen.ip())?;
    let state = StateFolder::claim(&settings.state_dir, settings.state_moves.take())?;
    let listener = listen(settings.listen, "--listen").await?;
    uncollected::tidy(&state);
    uncollected::warn(&state);
    Ok((server, listener, Arc::new(Host::new(settings, Arc::new(state))?)))
}

async fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| {
        format!("cannot listen on {address}. Choose another address or port with {flag}")
    })
}

/// Tells the worker's starter, Kubernetes' probes and systemd that it is ready.
async fn announce(address: SocketAddr, health_listen: Option<SocketAddr>) -> Result<Health> {
    let health = Health::default();
    let mut lines = format!("{LISTENING}{address}\n");
    if let Some(address) = health_listen {
        let listener = listen(address, "--health_listen").await.or_refuse()?;
        lines += &format!("health on {}\n", listener.local_addr()?);
        tokio::spawn(health.clone().serve_plainly(listener));
    }
    output::print(lines);
    systemd::note_ready(address);
    Ok(health)
}

fn services(host: &Arc<Host>, calls: mpsc::Sender<Call>) -> Services {
    let worker = WorkerServer::new(WorkerService::new(host.clone(), calls.clone()));
    let services = Services::default().add(DoctorServer::new(DoctorService(host.clone())));
    #[cfg(target_os = "linux")]
    let services = services.add(crate::programs::server(host.clone()));
    let services = services.add(crate::transfers::server(host.clone(), calls));
    services.add(worker.max_decoding_message_size(MAX_MESSAGE_BYTES))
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
fn without_flags(error: anyhow::Error, settings: &Settings) -> anyhow::Error {
    let Settings { listen, state_dir, .. } = settings;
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
