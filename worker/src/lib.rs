//! The daemon that offers a host's devices and supervises its ranks.

mod attachment;
mod cache;
mod devices;
mod process;
mod service;
mod state;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::worker_server::WorkerServer;
use coord_transport::Keys;
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;

pub use devices::{Offer, print_visible_gpus};
use service::Service;
use state::StateFolder;

/// The hidden subcommands by which a worker runs its own executable: as a rank, and to call
/// [`print_visible_gpus`].
pub const RANK_SUBCOMMAND: &str = "__rank";
pub const PROBE_SUBCOMMAND: &str = "__probe";

pub struct Settings {
    pub listen: SocketAddr,
    pub state_dir: PathBuf,
    pub keys: Keys,
    pub offer: Offer,
    pub cache_bytes: u64,
    /// The names in the task registry of this executable's ranks.
    pub tasks: Vec<String>,
}

pub struct Worker {
    listener: TcpListener,
    server: Server,
    service: Service,
}

impl Worker {
    pub async fn bind(settings: Settings) -> Result<Self> {
        let server = coord_transport::server(&settings.keys, settings.listen.ip())?;
        let state = StateFolder::claim(&settings.state_dir)?;
        let listener = TcpListener::bind(settings.listen).await.with_context(|| {
            format!(
                "cannot listen on {}. Choose another address or port with --listen",
                settings.listen
            )
        })?;
        Ok(Self { listener, server, service: Service::new(settings, state)? })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until `shutdown` completes, then ends any ranks and waits for them.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<()> {
        let api =
            WorkerServer::new(self.service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let incoming = TcpIncoming::from(self.listener).with_nodelay(Some(true));
        tokio::select! {
            result = self.server.serve_with_incoming(api, incoming) => result?,
            () = shutdown => {}
        }
        self.service.shut_down().await;
        Ok(())
    }
}
