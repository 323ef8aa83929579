//! Messages to the worker.

use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};

use coord_job::Report;
use coord_os::channel::ToParent;
use coord_proto::wire::{FromRank, from_rank};

#[derive(Clone)]
pub struct Reporter(Arc<Mutex<ToParent>>);

impl Reporter {
    pub fn new(worker: ToParent) -> Self {
        Self(Arc::new(Mutex::new(worker)))
    }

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
