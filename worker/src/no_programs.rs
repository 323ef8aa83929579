//! Takes the place of `programs` outside Linux, where a worker does not serve `coord run`.

use std::time::Duration;

use anyhow::{Result, bail};
use coord_proto::wire::ToPrograms;

use crate::host::Host;
use crate::replies::Replies;
use crate::store::Store;

const REFUSAL: &str =
    "only a worker on Linux can serve `coord run`. On Windows, start it under WSL2";

#[derive(Default)]
pub struct Programs {}

impl Programs {
    pub fn on_request(&mut self, _: ToPrograms, _: &Host, _: &Store, _: &Replies) -> Result<()> {
        bail!(REFUSAL)
    }

    pub fn abandon(&mut self, _now: Duration) {}

    pub fn advance(&mut self, _now: Duration) {}

    pub fn is_empty(&self) -> bool {
        true
    }
}

pub async fn reap() -> Result<()> {
    bail!(REFUSAL)
}
