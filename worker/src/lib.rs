//! The daemon that offers a host's devices and supervises its ranks.

mod cache;
mod code_copy;
mod daemon;
mod devices;
mod doctor;
mod host;
mod job;
mod metrics;
mod nccl_settings;
mod process;
#[cfg_attr(windows, path = "no_programs.rs")]
mod programs;
mod replies;
mod service;
mod state;
mod store;
mod supervisor;
#[cfg_attr(windows, path = "no_systemd.rs")]
mod systemd;
mod uncollected;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_os::folder::OpenFolder;
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::doctor_server::DoctorServer;
#[cfg(unix)]
use coord_proto::wire::programs_server::ProgramsServer;
use coord_proto::wire::worker_server::WorkerServer;
use coord_transport::{Health, Keys, Services};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

use cache::BlockCache;
pub use daemon::{DEFAULT_CACHE_GIB, LISTENING, serve};
pub use devices::{Offer, print_visible_gpus};
use doctor::DoctorService;
pub use doctor::RING_SUBCOMMAND;
use host::Host;
pub use metrics::serve_metrics;
pub use process::own_program;
#[cfg(unix)]
use programs::ProgramService;
pub use programs::reap;
use service::Service;
use state::StateFolder;
pub use state::is_in_use;
use supervisor::{Call, Supervisor};
pub use uncollected::holds_uncollected;

/// The hidden subcommands by which a worker runs its own executable: as a rank, and to call
/// [`print_visible_gpus`].
pub const RANK_SUBCOMMAND: &str = "__rank";
pub const PROBE_SUBCOMMAND: &str = "__probe";
/// And to call [`reap`], as the parent of a user's program.
pub const REAPER_SUBCOMMAND: &str = "__reap";

pub struct Settings {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    /// A state folder within a job's folder is made again by that job's launch, and not by the
    /// worker. It arrives here whenever that has happened, or it has moved.
    pub state_moves: Option<std::sync::mpsc::Receiver<OpenFolder>>,
    pub keys: Keys,
    pub offer: Offer,
    pub cache_bytes: u64,
    /// Whether the cache outlasts the worker.
    pub keeps_cache: bool,
    /// The names in the task registry of this executable's ranks.
    pub tasks: Vec<String>,
}

/// How a worker is to stop.
#[derive(Clone, Copy, PartialEq)]
pub enum Shutdown {
    /// The coordinator takes the ranks out between two steps.
    Drain,
    /// The ranks halt and save to the state folder.
    SaveAndExit,
    /// It serves on until no job holds it.
    WhenIdle,
}

pub struct Worker {
    listener: TcpListener,
    server: Server,
    host: Arc<Host>,
    keeps_cache: bool,
    health: Health,
}

impl Worker {
    pub async fn bind(mut settings: Settings) -> Result<Self> {
        let server = coord_transport::server(&settings.keys, settings.listen.ip())?;
        let state = Arc::new(StateFolder::claim(&settings.state_dir, settings.state_moves.take())?);
        let listener = TcpListener::bind(settings.listen).await.with_context(|| {
            format!(
                "cannot listen on {}. Choose another address or port with --listen",
                settings.listen
            )
        })?;
        uncollected::tidy(&state);
        uncollected::warn(&state);
        let cache = BlockCache::open(state.clone(), settings.cache_bytes)?;
        let host = Arc::new(Host::new(settings.offer, settings.tasks, state, cache));
        Ok(Self {
            listener,
            server,
            host,
            keeps_cache: settings.keeps_cache,
            health: Health::default(),
        })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    pub fn health(&self) -> Health {
        self.health.clone()
    }

    /// Serves until `shutdown` has first completed and the ranks are gone. It is then called again,
    /// so that a later signal can hurry an earlier one.
    pub async fn serve(self, mut shutdown: impl AsyncFnMut() -> Shutdown) -> Result<()> {
        let (calls, queued) = mpsc::channel(64);
        let service = Service::new(self.host.clone(), calls.clone());
        let api = Services::default().add(DoctorServer::new(DoctorService(self.host.clone())));
        #[cfg(unix)]
        let api = api.add(ProgramsServer::new(ProgramService::new(self.host.clone())));
        let api = api.add(WorkerServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES));
        let names = api.names();
        let api = api.with_health_and_reflection(&self.health).await?;
        let incoming = TcpIncoming::from(self.listener).with_nodelay(Some(true));
        let signals = async {
            loop {
                let call = match shutdown().await {
                    Shutdown::WhenIdle => Call::Retire,
                    how => {
                        self.health.note_stopping(&names).await;
                        Call::Stop { patience: how == Shutdown::Drain }
                    }
                };
                if calls.send(call).await.is_err() {
                    break;
                }
            }
        };
        tokio::select! {
            result = self.server.serve_with_incoming(api, incoming) => result?,
            () = Supervisor::new(self.host.clone()).run(queued) => {}
            () = signals => {}
        }
        if !self.keeps_cache {
            self.host.cache().clear();
        }
        Ok(())
    }
}
