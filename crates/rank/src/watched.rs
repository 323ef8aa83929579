//! A collective that tells the heartbeat when the rank waits, and marks its errors as its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_collective::{Collective, Exchange, Mark};
use coord_compute::Buffer;

use crate::heartbeat::Heartbeat;

/// The context of an error that ends a generation, but says nothing against this rank.
#[derive(Debug, thiserror::Error)]
#[error("the generation was interrupted")]
pub struct Interrupted;

pub struct Watched {
    inner: Box<dyn Collective>,
    heartbeat: Arc<Heartbeat>,
}

impl Watched {
    pub fn new(inner: Box<dyn Collective>, heartbeat: Arc<Heartbeat>) -> Self {
        Self { inner, heartbeat }
    }

    fn watch<T>(&mut self, call: impl FnOnce(&mut dyn Collective) -> Result<T>) -> Result<T> {
        // A rank that is alone waits for nobody, and loses less by finishing its step.
        if self.inner.world_size() > 1 {
            self.heartbeat.abort().check().context(Interrupted)?;
        }
        let _waiting = self.heartbeat.waiting();
        let result = call(&mut *self.inner).context(Interrupted)?;
        self.heartbeat.note_progress();
        Ok(result)
    }
}

impl Collective for Watched {
    fn rank(&self) -> usize {
        self.inner.rank()
    }

    fn world_size(&self) -> usize {
        self.inner.world_size()
    }

    fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        self.watch(|inner| inner.start(exchange, values))
    }

    fn mark(&mut self) -> Result<Mark> {
        self.watch(|inner| inner.mark())
    }

    fn wait_for(&mut self, mark: Mark) -> Result<Duration> {
        self.watch(|inner| inner.wait_for(mark))
    }

    fn wait(&mut self) -> Result<()> {
        self.watch(|inner| inner.wait())
    }

    fn sum_counters(&mut self, counters: &mut [u64]) -> Result<()> {
        self.watch(|inner| inner.sum_counters(counters))
    }

    fn finish(
        &mut self,
        counters: &mut [u64],
        then: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        self.watch(|inner| inner.finish(counters, then))
    }
}
