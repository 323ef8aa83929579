//! A worker that one job starts for itself, as seen from outside: on this machine, through `srun`
//! or through `ssh`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coord_nvidia::KERNEL_CACHE_VARIABLE;
use coord_os::files::last_write_below;
use coord_os::folder::OpenFolder;
use coord_worker::LISTENING;
use tokio::process::Command;
use tokio::sync::oneshot;

use super::job_worker::{DISMISSED, Kind, MOVED, PING_INTERVAL, SUBCOMMAND, WorkerSpec};
use super::slurm;
use super::state_in_job::{POLL_INTERVAL, StateInJob};
use crate::hosts::Host;
use crate::remote::{Script, Session, Ssh, USERS_SHELL};

/// It may include copying the program over a slow link.
const START_DEADLINE: Duration = Duration::from_secs(300);
const EXIT_DEADLINE: Duration = Duration::from_secs(30);
/// For the worker of a launch that was just killed to save and exit, since it last wrote anything.
const PREDECESSOR_DEADLINE: Duration = Duration::from_secs(600);
/// A stop that is sent to every process should reach the coordinator before a new worker does.
const RESTART_DELAY: Duration = Duration::from_millis(200);
const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(30);

pub enum Launcher {
    Child { state: StateInJob },
    Srun { node: slurm::Node, state: StateInJob, keys_folder: OpenFolder },
    Ssh { ssh: Ssh, script: Script },
}

impl Launcher {
    fn state(&mut self) -> Option<&mut StateInJob> {
        match self {
            Self::Child { state } | Self::Srun { state, .. } => Some(state),
            Self::Ssh { .. } => None,
        }
    }
}

/// The worker leaves when this is sent. If it is dropped, the worker finds its launch gone.
pub type Dismissal = oneshot::Sender<()>;

pub struct ManagedWorker {
    pub host: Host,
    launcher: Launcher,
    spec: WorkerSpec,
    session: Option<Session>,
}

impl ManagedWorker {
    /// Nothing runs until [`Self::start`] or [`Self::keep_running`].
    pub fn new(host: Host, launcher: Launcher, spec: WorkerSpec) -> Self {
        Self { host, launcher, spec, session: None }
    }

    pub async fn start(&mut self) -> Result<()> {
        if let Some(state) = self.launcher.state() {
            await_predecessor(&state.prepare().await?).await;
        }
        let started = tokio::time::timeout(START_DEADLINE, self.open()).await;
        let (session, address) =
            started.with_context(|| format!("it did not answer within {START_DEADLINE:?}"))??;
        // A port that was left to the worker's choice stays the same over its restarts.
        self.host.port = address.port();
        self.spec.listen = address;
        if let Kind::Node { is_restart, .. } = &mut self.spec.kind {
            *is_restart = true;
        }
        self.session = Some(session);
        Ok(())
    }

    async fn open(&mut self) -> Result<(Session, SocketAddr)> {
        let mut session = match &mut self.launcher {
            Launcher::Child { state } => {
                run_near(coord_os::process::own_program(), &state.prepare().await?)?
            }
            Launcher::Srun { node, state, keys_folder } => {
                if let (Kind::Node { keys, .. }, Some(path)) =
                    (&mut self.spec.kind, keys_folder.path())
                {
                    *keys = path;
                }
                run_near(slurm::srun(node)?, &state.prepare().await?)?
            }
            Launcher::Ssh { ssh, script } => ssh.run(&self.host.name, USERS_SHELL, script).await?.1,
        };
        let spec = serde_json::to_string(&self.spec).context("a path is not UTF-8")?;
        session.send(format!("{spec}\n").as_bytes()).await;
        let address = session.expect(LISTENING).await?.parse()?;
        Ok((session, address))
    }

    /// Does for this worker what systemd does for the others, until it is dismissed.
    pub async fn keep_running(mut self, dismissal: oneshot::Receiver<()>) -> Result<()> {
        let is_dismissed = tokio::select! {
            dismissal = dismissal => dismissal.is_ok(),
            error = self.restart_forever() => return Err(error),
        };
        if let Some(mut session) = self.session.take() {
            if is_dismissed {
                session.send(format!("{DISMISSED}\n").as_bytes()).await;
            }
            session.close_input();
            let _ = tokio::time::timeout(EXIT_DEADLINE, session.wait()).await;
        }
        self.launcher.state().inspect(|state| state.remove_unless_needed());
        Ok(())
    }

    /// A job can do without another host, but not without the worker on its only one.
    async fn restart_forever(&mut self) -> anyhow::Error {
        let mut delay = RESTART_DELAY;
        loop {
            if self.session.is_some() {
                self.keep_informed().await;
                self.session = None;
                delay = RESTART_DELAY;
            }
            tokio::time::sleep(delay).await;
            match self.start().await {
                Ok(()) => {}
                Err(error) if matches!(self.launcher, Launcher::Child { .. }) => {
                    return self.explain(error);
                }
                Err(error) if delay == RESTART_DELAY => tracing::warn!("{:#}", self.explain(error)),
                Err(_) => {}
            }
            delay = LONGEST_RESTART_DELAY.min(2 * delay);
        }
    }

    /// Until the worker exits.
    async fn keep_informed(&mut self) {
        let Some(session) = &mut self.session else { return };
        let mut last_ping = Instant::now();
        while tokio::time::timeout(POLL_INTERVAL, session.wait()).await.is_err() {
            if let Some(path) = self.launcher.state().and_then(StateInJob::change) {
                let path = serde_json::json!(path.as_os_str());
                session.send(format!("{MOVED}{path}\n").as_bytes()).await;
            } else if last_ping.elapsed() >= PING_INTERVAL {
                last_ping = Instant::now();
                session.send(b"\n").await;
            }
        }
    }

    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        error.context(match &self.launcher {
            Launcher::Child { .. } => "the local worker did not start".into(),
            Launcher::Srun { node, .. } => format!(
                "{}: srun did not start a worker, for which every node must see this program, the keys and the job's folder",
                node.name
            ),
            Launcher::Ssh { .. } => format!("{}: ssh did not start a worker", self.host),
        })
    }
}

/// `program` runs this executable.
fn run_near(mut program: Command, state_dir: &Path) -> Result<Session> {
    program.arg(SUBCOMMAND).arg(state_dir);
    program.envs(kernel_cache().map(|folder| (KERNEL_CACHE_VARIABLE, folder)));
    Session::start(program)
}

async fn await_predecessor(state_dir: &Path) {
    let (mut since, mut written) = (Instant::now(), last_write_below(state_dir));
    if coord_worker::is_in_use(state_dir) {
        tracing::info!("waiting for the ranks of the last launch to save and exit");
    }
    while coord_worker::is_in_use(state_dir) {
        if since.elapsed() > PREDECESSOR_DEADLINE {
            since = Instant::now();
            if std::mem::replace(&mut written, last_write_below(state_dir)) == written {
                return;
            }
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A state folder within the job's lasts for one launch, and compiled kernels should outlast it.
fn kernel_cache() -> Option<PathBuf> {
    let named = std::env::var_os(KERNEL_CACHE_VARIABLE).filter(|value| !value.is_empty());
    named.map(PathBuf::from).or_else(|| Some(coord_os::user::cache_folder()?.join("coord/kernels")))
}
