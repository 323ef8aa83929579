//! The rank's end of its control socket.

use std::io::{BufReader, Read, Write};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use coord_collective::Abort;
use coord_job::{Command, RankSpec, Report};
use coord_os::channel::{self, ToParent};
use coord_proto::RankInput;
use coord_proto::wire::{BlockKey, Folder, FromRank, ToRank, from_rank};
use prost::Message;

use crate::blocks::WorkerBlocks;
use crate::job_folder::JobFolder;
use crate::pulse::Pulse;

pub struct Link {
    pub orders: Receiver<Order>,
    pub reporter: Reporter,
    pub pulse: Arc<Pulse>,
    pub blocks: WorkerBlocks,
    pub job_folder: JobFolder,
}

/// A command, which may wait for a step to end before it is read.
pub struct Order {
    pub command: Command,
    /// Ends the generation that was the newest when the command came.
    pub abort: Abort,
    pub arrived: Instant,
}

impl Link {
    /// From here on the process dies with its worker, whatever its other threads are stuck in.
    pub fn open() -> Result<(Self, RankSpec)> {
        let (socket, to_worker) = channel::open()?;
        let reporter = Reporter(Arc::new(Mutex::new(to_worker)));
        let mut socket = BufReader::new(socket);
        let spec = loop {
            match read(&mut socket).context("only a worker can start a rank")? {
                RankInput::Spec(spec) => break spec,
                RankInput::Command(Command::Renew) => {}
                _ => bail!("the worker sent no spec"),
            }
        };
        let pulse = Pulse::start(&spec, reporter.clone())?;
        let (order_sender, orders) = mpsc::channel();
        let (block_sender, arriving) = mpsc::channel();
        let (folder_sender, folders) = mpsc::channel();
        let listener_pulse = pulse.clone();
        std::thread::Builder::new().name("link".into()).spawn(move || {
            listen(socket, &listener_pulse, &order_sender, &block_sender, &folder_sender);
            // Exit handlers could wait for a stuck GPU.
            coord_os::process::kill_self();
        })?;
        let blocks = WorkerBlocks::new(&spec.job, reporter.clone(), pulse.clone(), arriving);
        let job_folder = JobFolder::new(reporter.clone(), folders);
        Ok((Self { orders, reporter, pulse, blocks, job_folder }, *spec))
    }
}

fn read(socket: &mut impl Read) -> Result<RankInput> {
    let mut header = [0; 4];
    socket.read_exact(&mut header)?;
    let mut body = coord_proto::frame_body(header)?;
    socket.read_exact(&mut body)?;
    ToRank::decode(&body[..])?.try_into()
}

/// Returns when the worker is gone. A rank that has failed has dropped the receivers.
fn listen(
    mut socket: impl Read,
    pulse: &Pulse,
    orders: &Sender<Order>,
    blocks: &Sender<(BlockKey, Vec<u8>)>,
    folders: &Sender<Folder>,
) {
    while let Ok(input) = read(&mut socket) {
        match input {
            RankInput::Command(command) => {
                // The main thread may be blocked in a collective, so these cannot wait for it.
                match command {
                    Command::Prepare(_) => pulse.renew_abort(),
                    Command::Halt { .. } => pulse.abort().trigger(),
                    _ => {}
                }
                let _ =
                    orders.send(Order { command, abort: pulse.abort(), arrived: Instant::now() });
            }
            RankInput::Block { key, records } => drop(blocks.send((key, records))),
            RankInput::Folder(folder) => drop(folders.send(folder)),
            RankInput::Spec(_) => {}
        }
    }
}

#[derive(Clone)]
pub struct Reporter(Arc<Mutex<ToParent>>);

impl Reporter {
    pub fn report(&self, report: Report) {
        self.write(&report.into());
    }

    pub fn send(&self, message: from_rank::Message) {
        self.write(&FromRank { message: Some(message) });
    }

    /// A worker that is gone is noticed by the listening thread.
    fn write(&self, message: &FromRank) {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = socket.write_all(&coord_proto::frame(message));
    }
}
