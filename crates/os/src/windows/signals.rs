//! Ctrl-C is the interrupt, and no other signal ever comes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::signal::windows::{CtrlC, ctrl_c};

/// With the number that it has on Linux, which is how it travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalKind(i32);

impl SignalKind {
    pub const fn hangup() -> Self {
        Self(1)
    }

    pub const fn interrupt() -> Self {
        Self(2)
    }

    pub const fn quit() -> Self {
        Self(3)
    }

    pub const fn user_defined1() -> Self {
        Self(10)
    }

    pub const fn user_defined2() -> Self {
        Self(12)
    }

    pub const fn terminate() -> Self {
        Self(15)
    }

    pub const fn as_raw_value(&self) -> i32 {
        self.0
    }
}

pub struct Signal(Option<CtrlC>);

impl Signal {
    pub async fn recv(&mut self) -> Option<()> {
        match &mut self.0 {
            Some(presses) => presses.recv().await,
            None => std::future::pending().await,
        }
    }
}

pub fn signal(kind: SignalKind) -> io::Result<Signal> {
    (kind == SignalKind::interrupt()).then(ctrl_c).transpose().map(Signal)
}

pub fn hangup_is_fatal() -> bool {
    true
}

pub fn survive_scheduler() -> io::Result<Arc<AtomicBool>> {
    Ok(Arc::default())
}
