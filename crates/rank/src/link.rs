//! The rank's end of its control socket.

use std::collections::HashMap;
use std::io::{BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use coord_job::{Assignment, BlockId, Command, Report};
use coord_proto::RankInput;
use coord_proto::wire::{BlockKey, FromRank, ToRank, from_rank};
use coord_trainer::BlockSource;
use prost::Message;
use rustix::process::{Signal, getpid, kill_process};

pub struct Link {
    pub commands: Receiver<Command>,
    pub reporter: Reporter,
    pub blocks: WorkerBlocks,
}

impl Link {
    /// From here on the process dies with its worker, whatever its other threads are stuck in.
    pub fn open() -> Result<(Self, Assignment)> {
        // This covers a rank that is stopped, and so cannot see its socket close.
        #[cfg(target_os = "linux")]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let reporter = Reporter(Arc::new(Mutex::new(socket.try_clone()?)));
        let mut socket = BufReader::new(socket);
        let RankInput::Assignment(assignment) =
            read(&mut socket).context("only a worker can start a rank")?
        else {
            bail!("the worker sent no assignment");
        };
        let (command_sender, commands) = mpsc::channel();
        let (block_sender, arriving) = mpsc::channel();
        std::thread::Builder::new().name("link".into()).spawn(move || {
            listen(socket, &command_sender, &block_sender);
            // Exit handlers could wait for a stuck GPU.
            let _ = kill_process(getpid(), Signal::KILL);
        })?;
        let fingerprints =
            assignment.job.recipe.data.shards.iter().map(|shard| shard.fingerprint).collect();
        let blocks = WorkerBlocks {
            fingerprints,
            reporter: reporter.clone(),
            arriving,
            arrived: HashMap::new(),
        };
        Ok((Self { commands, reporter, blocks }, *assignment))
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
fn listen(mut socket: impl Read, commands: &Sender<Command>, blocks: &Sender<(BlockKey, Vec<u8>)>) {
    while let Ok(input) = read(&mut socket) {
        match input {
            RankInput::Command(command) => drop(commands.send(command)),
            RankInput::Block { key, records } => drop(blocks.send((key, records))),
            RankInput::Assignment(_) => {}
        }
    }
}

#[derive(Clone)]
pub struct Reporter(Arc<Mutex<UnixStream>>);

impl Reporter {
    pub fn report(&self, report: Report) {
        self.send(&report.into());
    }

    /// A worker that is gone is noticed by the listening thread.
    fn send(&self, message: &FromRank) {
        let mut socket = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = socket.write_all(&coord_proto::frame(message));
    }
}

/// Blocks from the worker's cache.
pub struct WorkerBlocks {
    fingerprints: Vec<u64>,
    reporter: Reporter,
    arriving: Receiver<(BlockKey, Vec<u8>)>,
    /// A block may have been asked for more than once.
    arrived: HashMap<BlockKey, Vec<Vec<u8>>>,
}

impl WorkerBlocks {
    fn key(&self, id: BlockId) -> BlockKey {
        BlockKey { fingerprint: self.fingerprints[id.shard as usize], block: id.block }
    }
}

impl BlockSource for WorkerBlocks {
    fn request(&mut self, block: BlockId) -> Result<()> {
        self.reporter
            .send(&FromRank { message: Some(from_rank::Message::BlockWanted(self.key(block))) });
        Ok(())
    }

    fn receive(&mut self, block: BlockId) -> Result<Vec<u8>> {
        let wanted = self.key(block);
        loop {
            if let Some(mut copies) = self.arrived.remove(&wanted)
                && let Some(records) = copies.pop()
            {
                if !copies.is_empty() {
                    self.arrived.insert(wanted, copies);
                }
                return Ok(records);
            }
            let (key, records) = self.arriving.recv().context("the worker is gone")?;
            self.arrived.entry(key).or_default().push(records);
        }
    }
}
