//! Messages from and to the worker.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use coord_job::Report;
use coord_os::channel::ToParent;
use coord_proto::wire::{FromRank, from_rank};
use prost::Message;

pub fn read_frame<M: Message + Default>(input: &mut impl Read) -> Result<M> {
    let mut header = [0; 4];
    input.read_exact(&mut header)?;
    let mut body = coord_proto::frame_body(header)?;
    input.read_exact(&mut body)?;
    Ok(M::decode(&body[..])?)
}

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
