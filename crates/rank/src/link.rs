//! The rank's end of its control socket.

use std::io::{BufReader, Read};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use coord_collective::Abort;
use coord_job::{Command, RankSpec};
use coord_os::channel;
use coord_proto::RankInput;
use coord_proto::wire::{BackupFiles, BlockKey, Folder, ToRank};

use crate::backups::Backups;
use crate::blocks::WorkerBlocks;
use crate::heartbeat::Heartbeat;
use crate::job_folder::JobFolder;
use crate::reporter::Reporter;

pub struct Link {
    pub orders: Receiver<Order>,
    pub reporter: Reporter,
    pub heartbeat: Arc<Heartbeat>,
    pub blocks: WorkerBlocks,
    pub job_folder: JobFolder,
    pub backups: Backups,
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
        let reporter = Reporter::new(to_worker);
        let mut socket = BufReader::new(socket);
        let spec = loop {
            match read(&mut socket).context("only a worker can start a rank")? {
                RankInput::Spec(spec) => break spec,
                RankInput::Command(Command::Renew) => {}
                _ => bail!("the worker sent no spec"),
            }
        };
        let heartbeat = Heartbeat::start(&spec, reporter.clone())?;
        let (order_sender, orders) = mpsc::channel();
        let (block_sender, arriving) = mpsc::channel();
        let (folder_sender, folders) = mpsc::channel();
        let (backup_sender, backup_files) = mpsc::channel();
        let listener_heartbeat = heartbeat.clone();
        std::thread::Builder::new().name("link".into()).spawn(move || {
            listen(
                socket,
                &listener_heartbeat,
                &order_sender,
                &block_sender,
                &folder_sender,
                &backup_sender,
            );
            // Exit handlers could wait for a stuck GPU.
            coord_os::process::kill_self();
        })?;
        let blocks = WorkerBlocks::new(&spec.job, reporter.clone(), heartbeat.clone(), arriving);
        let job_folder = JobFolder::new(reporter.clone(), folders);
        let backups = Backups::new(reporter.clone(), backup_files);
        Ok((Self { orders, reporter, heartbeat, blocks, job_folder, backups }, *spec))
    }
}

fn read(socket: &mut impl Read) -> Result<RankInput> {
    coord_proto::read_frame::<ToRank>(socket)?.try_into()
}

/// Returns when the worker is gone. A rank that has failed has dropped the receivers.
fn listen(
    mut socket: impl Read,
    heartbeat: &Heartbeat,
    orders: &Sender<Order>,
    blocks: &Sender<(BlockKey, Vec<u8>)>,
    folders: &Sender<Folder>,
    backups: &Sender<BackupFiles>,
) {
    while let Ok(input) = read(&mut socket) {
        match input {
            RankInput::Command(command) => {
                // The main thread may be blocked in a collective, so these cannot wait for it.
                match command {
                    Command::Prepare(_) => heartbeat.renew_abort(),
                    Command::Halt { .. } => heartbeat.abort().trigger(),
                    _ => {}
                }
                let order = Order { command, abort: heartbeat.abort(), arrived: Instant::now() };
                let _ = orders.send(order);
            }
            RankInput::Block { key, records } => drop(blocks.send((key, records))),
            RankInput::Folder(folder) => drop(folders.send(folder)),
            RankInput::BackupFiles(files) => drop(backups.send(files)),
            RankInput::Spec(_) => {}
        }
    }
}
