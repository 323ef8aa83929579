//! Backups: copies of pieces in files that lie in a worker's memory, and so outlive the rank.
//!
//! Such a file holds the replicated parameters, then its pieces in their order, each with its
//! buffers end to end, and last the rest of the state. Only the program that wrote it reads it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use coord_checkpoint::parts;
use coord_collective::Collective;
use coord_compute::{Backend, Buffer, HostStorage};
use coord_job::{Algorithms, PieceSet, ZeroStage};
use coord_model::upload_parts;
use coord_os::files::FileExt;

use super::{ShardPlan, Shards, runs};
use crate::state::TrainerState;

/// What one rank has written of a state.
#[derive(Clone, Debug)]
pub struct Backup {
    pub path: PathBuf,
    pub pieces: PieceSet,
}

/// A piece in a backup.
#[derive(Clone)]
pub(crate) struct Stored {
    file: Arc<File>,
    offset: u64,
}

impl Stored {
    /// From element `start` of the piece's buffers on.
    pub fn read(&self, start: usize, values: &mut [f32]) -> Result<()> {
        let offset = self.offset + (start * size_of::<f32>()) as u64;
        self.file.read_exact_at(cast_slice_mut(values), offset).context("cannot read a backup")
    }

    pub fn load(&self, backend: &mut dyn Backend, buffers: &[Buffer]) -> Result<()> {
        let mut first = 0;
        for buffer in buffers {
            match buffer.storage::<HostStorage>() {
                Some(_) => self.read(first, &mut buffer.host_write()?)?,
                None => upload_parts(backend, buffer, |start, to| self.read(first + start, to))?,
            }
            first += buffer.len();
        }
        Ok(())
    }
}

/// All that a host has of one state.
pub(crate) struct Backups {
    pub state: TrainerState,
    pub algorithms: Algorithms,
    replicated: Stored,
    pieces: Vec<Option<Stored>>,
}

impl Backups {
    pub fn open(backups: &[Backup], plan: &ShardPlan) -> Result<Self> {
        let mut pieces = vec![None; plan.pieces.len()];
        let mut last = None;
        for Backup { path, pieces: own } in backups {
            let file = Arc::new(File::open(path).context("cannot open a backup")?);
            let mut offset = plan.replicated.bytes();
            for piece in own.iter() {
                pieces[piece] = Some(Stored { file: file.clone(), offset });
                offset += plan.pieces[piece].piece.bytes();
            }
            last = Some((file, offset));
        }
        let (file, end) = last.context("its host has no backup of this state")?;
        let mut rest = Vec::new();
        (&*file).seek(SeekFrom::Start(end))?;
        (&*file).read_to_end(&mut rest)?;
        let words: Vec<_> = rest.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let (&state, algorithms) = words.split_first_chunk().context("a backup is cut short")?;
        Ok(Self {
            state: TrainerState::decode(state).context("a backup holds no state")?,
            algorithms: Algorithms::from_words(algorithms),
            replicated: Stored { file, offset: 0 },
            pieces,
        })
    }

    /// A sharded piece, or else the replicated parameters.
    pub fn find(&self, piece: Option<usize>) -> Result<&Stored> {
        let found = piece.map_or(Some(&self.replicated), |piece| self.pieces[piece].as_ref());
        found.context("no backup on its host has the piece that it is to read")
    }
}

/// After a failed write it takes no more, so that the rank can go on sending to the others.
struct Writer {
    file: std::io::Result<File>,
    staging: Vec<u8>,
}

impl Writer {
    fn attempt<T>(&mut self, call: impl FnOnce(&mut File) -> std::io::Result<T>) {
        if let Some(error) = self.file.as_mut().ok().and_then(|file| call(file).err()) {
            self.file = Err(error);
        }
    }

    fn seek(&mut self, offset: u64) {
        self.attempt(|file| file.seek(SeekFrom::Start(offset)));
    }

    fn put(&mut self, bytes: &[u8]) {
        self.attempt(|file| file.write_all(bytes));
    }

    fn put_buffer(&mut self, backend: &mut dyn Backend, buffer: &Buffer) -> Result<()> {
        if buffer.storage::<HostStorage>().is_some() {
            self.put(cast_slice(&buffer.host_read::<f32>()?));
            return Ok(());
        }
        let mut staging = std::mem::take(&mut self.staging);
        for part in parts(buffer.len()).map(|part| buffer.slice(part)) {
            staging.resize(part.bytes(), 0);
            backend.download(&part, &mut staging)?;
            self.put(&staging);
        }
        self.staging = staging;
        Ok(())
    }
}

impl Shards {
    /// Writes this rank's backup over `file`. Every rank calls it, since the owner of a piece sends
    /// it to its keeper on another host. The inner error is the file's.
    pub fn back_up(
        &self,
        backend: &mut dyn Backend,
        collective: &mut dyn Collective,
        file: File,
        replicated: &[Buffer],
        (state, algorithms): (TrainerState, &Algorithms),
    ) -> Result<std::io::Result<()>> {
        let pools = self.pools()?;
        let rank = collective.rank();
        let mut writer = Writer { file: Ok(file), staging: Vec::new() };
        replicated.iter().try_for_each(|buffer| writer.put_buffer(backend, buffer))?;
        let ownership = &pools.ownership;
        let mut offsets = vec![0; ownership.ranks.len()];
        let mut end = self.plan.replicated.bytes();
        for piece in ownership.backed_up_by(rank).iter() {
            offsets[piece] = end;
            end += self.plan.pieces[piece].piece.bytes();
        }
        // All ranks can do this at the same time, but only one can send.
        for piece in ownership.owned_by(rank).iter() {
            writer.seek(offsets[piece]);
            self.buffers(piece)
                .iter()
                .flatten()
                .try_for_each(|it| writer.put_buffer(backend, it))?;
        }
        for (piece, &[owner, keeper]) in
            ownership.ranks.iter().enumerate().filter(|(_, it)| it[0] != it[1])
        {
            let buffers = self.buffers(piece);
            writer.seek(offsets[piece]);
            for (index, &len) in self.plan.pieces[piece].piece.lens.iter().enumerate() {
                // Between steps, the pool of gradients has nothing else to do.
                for (start, spare) in runs(len, &pools.grads) {
                    let own =
                        buffers.as_ref().map(|it| it[index].slice(start..start + spare.len()));
                    collective.broadcast(own.as_ref().unwrap_or(&spare), owner as usize)?;
                    if rank == keeper as usize {
                        writer.put_buffer(backend, &spare)?;
                    }
                }
            }
        }
        writer.seek(end);
        if self.plan.stage == ZeroStage::Optimizer {
            self.zero_grads(backend)?;
        }
        writer.put(cast_slice(&TrainerState::encode(Some(state))));
        writer.put(cast_slice(&algorithms.to_words()));
        Ok(writer.file.and_then(|mut file| {
            let end = file.stream_position()?;
            file.set_len(end)
        }))
    }
}
