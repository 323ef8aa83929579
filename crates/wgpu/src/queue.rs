//! Gathers dispatches and copies into batches, each of which is one submission. All the memory that
//! they pass through is made once.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail};
use wgpu::{
    BindGroup, BufferDescriptor, BufferUsages, CommandEncoder, ComputePass, ComputePipeline,
    Device, MapMode, PollType, SubmissionIndex,
};

use crate::allocation::Span;
use crate::tally::Tally;

const MOST_DISPATCHES: u64 = 256;
/// From one dispatch's arguments to the next. No adapter asks for more.
const ARGUMENT_PITCH: u64 = 256;
const ARGUMENT_BYTES: u64 = MOST_DISPATCHES * ARGUMENT_PITCH;
/// The host may be so many batches ahead of the adapter.
const BATCHES_IN_FLIGHT: usize = 4;
const STAGING_BYTES: u64 = 8 << 20;
/// In the readback buffer, the data follow the [`Tally`].
const TALLY_BYTES: u64 = wgpu::MAP_ALIGNMENT;

pub struct Queue {
    /// The multiply-adds of a batch, and so of a dispatch.
    pub most_work: u64,
    device: Device,
    queue: wgpu::Queue,
    /// The first error, after which the device is of no use.
    failure: Arc<OnceLock<String>>,
    arguments: wgpu::Buffer,
    /// Each carries a batch's arguments and uploads, and is mapped again once that has run.
    staging: [(wgpu::Buffer, Option<SubmissionIndex>); BATCHES_IN_FLIGHT],
    readback: wgpu::Buffer,
    batch: Option<Batch>,
    submissions: usize,
    tally: Tally,
    /// What the tally must come to, once all that was submitted has run.
    pub passes: u32,
}

struct Batch {
    pass: Option<ComputePass<'static>>,
    encoder: CommandEncoder,
    dispatches: u64,
    work: u64,
    staged_bytes: u64,
    tally: Tally,
    passes: u32,
}

impl Batch {
    fn pass(&mut self) -> &mut ComputePass<'static> {
        let begin = || self.encoder.begin_compute_pass(&Default::default()).forget_lifetime();
        self.pass.get_or_insert_with(begin)
    }

    /// Ends the pass, within which nothing can be copied.
    fn encoder(&mut self) -> &mut CommandEncoder {
        if let Some(pass) = self.pass.take() {
            self.tally.end(pass);
            self.passes += 1;
        }
        &mut self.encoder
    }
}

struct Staging<'a> {
    buffer: &'a wgpu::Buffer,
    failure: &'a OnceLock<String>,
}

impl Staging<'_> {
    fn write(&self, start: u64, bytes: &[u8]) -> Result<()> {
        let view = self.buffer.get_mapped_range_mut(start..start + bytes.len() as u64);
        view.map(|mut view| view.copy_from_slice(bytes)).map_err(|error| lost(self.failure, error))
    }
}

/// A lost device may show in a call that fails before wgpu has said so.
fn lost(failure: &OnceLock<String>, error: impl Display) -> anyhow::Error {
    anyhow!("{}", failure.get_or_init(|| format!("the GPU was lost: {error}")))
}

impl Queue {
    pub fn new(device: &Device, queue: wgpu::Queue, most_work: u64) -> Self {
        let failure = Arc::new(OnceLock::new());
        let (on_error, on_loss) = (failure.clone(), failure.clone());
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| format!("the GPU failed: {error}"));
        }));
        device.set_device_lost_callback(move |reason, message| {
            on_loss
                .get_or_init(|| format!("the GPU was lost ({reason:?}) {message}").trim().into());
        });
        let buffer = |size, usage: BufferUsages| {
            let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
            device.create_buffer(&BufferDescriptor { label: None, size, usage, mapped_at_creation })
        };
        let staging_bytes = STAGING_BYTES.min(device.limits().max_buffer_size / 2);
        let staging =
            |_| (buffer(staging_bytes, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC), None);
        Self {
            device: device.clone(),
            queue,
            failure,
            arguments: buffer(ARGUMENT_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            staging: std::array::from_fn(staging),
            readback: buffer(
                TALLY_BYTES + staging_bytes,
                BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            ),
            batch: None,
            submissions: 0,
            tally: Tally::new(device),
            passes: 0,
            most_work,
        }
    }

    /// Where a dispatch finds its arguments, at a dynamic offset.
    pub fn arguments(&self) -> &wgpu::Buffer {
        &self.arguments
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| bail!("{failure}"))
    }

    /// The batch that is being recorded, and its staging buffer.
    fn open(&mut self) -> Result<(&mut Batch, Staging<'_>)> {
        self.check()?;
        let turn = self.submissions % BATCHES_IN_FLIGHT;
        if let Some(earlier) = self.staging[turn].1.take() {
            self.poll(Some(earlier))?;
        }
        let staging = &self.staging[turn].0;
        let batch = self.batch.get_or_insert_with(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(staging, 0, &self.arguments, 0, ARGUMENT_BYTES);
            Batch {
                pass: None,
                encoder,
                dispatches: 0,
                work: 0,
                staged_bytes: ARGUMENT_BYTES,
                tally: self.tally.clone(),
                passes: 0,
            }
        });
        Ok((batch, Staging { buffer: staging, failure: &self.failure }))
    }

    pub fn dispatch(
        &mut self,
        (pipeline, bindings): (&ComputePipeline, &BindGroup),
        arguments: &[u8],
        [across, down]: [u32; 2],
        work: u64,
    ) -> Result<()> {
        let is_full =
            |it: &Batch| it.dispatches == MOST_DISPATCHES || it.work + work > self.most_work;
        if self.batch.as_ref().is_some_and(is_full) {
            self.submit()?;
        }
        let (batch, staging) = self.open()?;
        let offset = batch.dispatches * ARGUMENT_PITCH;
        staging.write(offset, arguments)?;
        let pass = batch.pass();
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, bindings, &[offset as u32]);
        pass.dispatch_workgroups(across, down, 1);
        batch.dispatches += 1;
        batch.work += work;
        Ok(())
    }

    /// This and the next two take whole words.
    pub fn clear(&mut self, span: &Span<'_>) -> Result<()> {
        let encoder = self.open()?.0.encoder();
        encoder.clear_buffer(&span.chunk.buffer, span.bytes.start, Some(span.len() as u64));
        Ok(())
    }

    pub fn write(&mut self, mut from: &[u8], to: &Span<'_>) -> Result<()> {
        while !from.is_empty() {
            let (batch, staging) = self.open()?;
            let start = batch.staged_bytes;
            let len = (staging.buffer.size() - start).min(from.len() as u64);
            let place = to.bytes.end - from.len() as u64;
            let part;
            (part, from) = from.split_at(len as usize);
            staging.write(start, part)?;
            batch.encoder().copy_buffer_to_buffer(
                staging.buffer,
                start,
                &to.chunk.buffer,
                place,
                len,
            );
            batch.staged_bytes = (start + len).next_multiple_of(wgpu::MAP_ALIGNMENT);
            if batch.staged_bytes >= staging.buffer.size() {
                self.submit()?;
            }
        }
        Ok(())
    }

    /// Waits for all earlier work, and hands the bytes to `receive` in order.
    pub fn read(&mut self, from: &Span<'_>, receive: &mut dyn FnMut(&[u8])) -> Result<()> {
        let (readback, count) = (self.readback.clone(), self.tally.count.clone());
        let most = readback.size() - TALLY_BYTES;
        for start in from.bytes.clone().step_by(most as usize) {
            let len = most.min(from.bytes.end - start);
            let (batch, _) = self.open()?;
            // So the bytes of an earlier read never have this one's tally.
            batch.pass();
            let encoder = batch.encoder();
            encoder.copy_buffer_to_buffer(&count, 0, &readback, 0, count.size());
            encoder.copy_buffer_to_buffer(&from.chunk.buffer, start, &readback, TALLY_BYTES, len);
            self.submit()?;
            // If this fails, so does the view below.
            readback.map_async(MapMode::Read, ..TALLY_BYTES + len, drop);
            self.poll(None)?;
            let view = readback.get_mapped_range(..TALLY_BYTES + len);
            let view = view.map_err(|error| lost(&self.failure, error))?;
            if !view.starts_with(&self.passes.to_le_bytes()) {
                return Err(lost(&self.failure, "it has left some of its work undone"));
            }
            receive(&view[TALLY_BYTES as usize..]);
            drop(view);
            readback.unmap();
        }
        Ok(())
    }

    pub fn submit(&mut self) -> Result<()> {
        if let Some(mut batch) = self.batch.take() {
            batch.encoder();
            self.passes = self.passes.wrapping_add(batch.passes);
            self.check()?;
            let (staging, submission) = &mut self.staging[self.submissions % BATCHES_IN_FLIGHT];
            staging.unmap();
            *submission = self.queue.submit([batch.encoder.finish()]);
            staging.map_async(MapMode::Write, .., drop);
            self.submissions += 1;
        }
        self.check()
    }

    pub fn wait(&mut self) -> Result<()> {
        self.submit()?;
        self.poll(None)
    }

    /// Waits for a submission, or for all.
    fn poll(&self, submission_index: Option<SubmissionIndex>) -> Result<()> {
        let wait = PollType::Wait { submission_index, timeout: None };
        // wgpu panics if the device is lost meanwhile, and unwinding would wait for it again.
        let polled = catch_unwind(AssertUnwindSafe(|| self.device.poll(wait)));
        self.check()?;
        let polled = polled.map_err(|_| lost(&self.failure, "waiting for it failed"))?;
        polled.map(drop).map_err(|error| lost(&self.failure, error))
    }

    #[cfg(test)]
    pub fn submissions(&self) -> usize {
        self.submissions
    }
}
