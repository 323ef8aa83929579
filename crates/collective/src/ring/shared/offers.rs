//! Memory that is offered, and taken, with a proof of the ring's secret.

use std::io;
use std::os::unix::net::UnixListener;

use ring::hmac;

use super::end::SharedEnd;
use super::linux;
pub use super::linux::listen;
use super::or_tcp;
use super::slots::{Side, Slots};

pub fn offer(name: &str, key: &hmac::Key) -> io::Result<SharedEnd> {
    let (bell, memory) = linux::offer(name, hmac::sign(key, name.as_bytes()).as_ref())?;
    Ok(SharedEnd::new(Slots::map(&memory, Side::Filling)?, bell))
}

/// Looks among the callers that are waiting for the one that knows the secret.
pub fn take(listener: &UnixListener, name: &str, key: &hmac::Key) -> Option<SharedEnd> {
    listener.incoming().map_while(Result::ok).find_map(|bell| {
        let mut proof = [0; 32];
        let memory = linux::take_offer(&bell, &mut proof).ok()?;
        hmac::verify(key, name.as_bytes(), &proof).ok()?;
        Some(SharedEnd::new(or_tcp(Slots::map(&memory, Side::Emptying))?, bell))
    })
}
