//! Moves a link from TCP to shared memory, if both ranks can. Over the link's TCP connection:
//!
//! 1. The receiver names a local socket that it listens on.
//! 2. The sender says whether it reached that socket, and left memory and a proof of the secret.
//! 3. The receiver says whether it has mapped the memory.

#[cfg(target_os = "linux")]
mod copier;
#[cfg(target_os = "linux")]
mod end;
#[cfg(target_os = "linux")]
mod linux;
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod offers;
#[cfg(target_os = "linux")]
mod slots;

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result};
use ring::hmac;
use rustix::event::{PollFd, PollFlags};
use uuid::Uuid;

use super::links::{Inlet, Outlet, Position, await_ready, progress, silent};
use super::tcp::TcpEnd;
use super::{RingOptions, Sharing, Unreachable};
use offers::{listen, offer, take};

/// The fastest links that the neighbours agree to.
pub fn best_links(
    from_previous: TcpStream,
    to_next: TcpStream,
    options: &RingOptions<'_>,
    sharing: Sharing,
) -> Result<(Box<dyn Inlet>, Box<dyn Outlet>)> {
    let position = Position { rank: options.rank, world_size: options.world_size };
    let mut previous = Neighbour::new(from_previous, position.behind(1), options)?;
    let mut next = Neighbour::new(to_next, position.next(), options)?;
    let key = hmac::Key::new(hmac::HMAC_SHA256, options.secret);
    let may_share = sharing == Sharing::WithinHost;

    let own = Uuid::new_v4();
    let listener = may_share.then(|| or_tcp(listen(&socket_name(own)))).flatten();
    previous.tell(own.as_bytes())?;
    let theirs = Uuid::from_bytes(next.hear()?);
    let offered = may_share.then(|| or_tcp(offer(&socket_name(theirs), &key))).flatten();
    next.tell(&[offered.is_some().into()])?;
    let has_offer = previous.hear()? == [1];
    let taken = listener.filter(|_| has_offer).and_then(|it| take(&it, &socket_name(own), &key));
    previous.tell(&[taken.is_some().into()])?;
    let is_taken = next.hear()? == [1];

    let inlet = taken.map_or_else(|| TcpEnd::inlet(previous.socket), |end| Box::new(end));
    let offered = offered.filter(|_| is_taken);
    Ok((inlet, offered.map_or_else(|| TcpEnd::outlet(next.socket), |end| Box::new(end))))
}

/// Warns of an error, unless it only shows that the neighbour is elsewhere.
fn or_tcp<T>(result: io::Result<T>) -> Option<T> {
    if let Err(error) = &result
        && !matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::Unsupported)
    {
        tracing::warn!("cannot share memory with a rank on this host, so TCP is used: {error}");
    }
    result.ok()
}

fn socket_name(id: Uuid) -> String {
    format!("coord-ring-{id}")
}

struct Neighbour<'a> {
    socket: TcpStream,
    name: Unreachable,
    options: &'a RingOptions<'a>,
}

impl<'a> Neighbour<'a> {
    fn new(socket: TcpStream, rank: usize, options: &'a RingOptions<'a>) -> Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self { socket, name: Unreachable(rank), options })
    }

    /// A new connection always takes these few bytes at once.
    fn tell(&mut self, message: &[u8]) -> Result<()> {
        self.socket.write_all(message).context(self.name)
    }

    fn hear<const N: usize>(&mut self) -> Result<[u8; N]> {
        // The neighbour may still be waiting for its other one, and must not be blamed for that.
        let patience = self.options.silence_deadline.max(self.options.connect_deadline);
        let mut message = [0; N];
        let mut filled = 0;
        while filled < N {
            let sockets = &mut [PollFd::new(&self.socket, PollFlags::IN)];
            if !await_ready(sockets, patience, &self.options.abort)? {
                return Err(silent(self.name, patience));
            }
            filled += progress(self.socket.read(&mut message[filled..])).context(self.name)?;
        }
        Ok(message)
    }
}

#[test]
#[cfg(target_os = "linux")]
fn memory_is_taken_only_from_the_caller_that_knows_the_secret() {
    let [key, wrong] = [b"right", b"wrong"].map(|it| hmac::Key::new(hmac::HMAC_SHA256, it));
    let name = socket_name(Uuid::new_v4());
    let listener = listen(&name).unwrap();
    let _stranger = offer(&name, &wrong).unwrap();
    assert!(take(&listener, &name, &key).is_none());

    let _stranger = offer(&name, &wrong).unwrap();
    let mut neighbour = offer(&name, &key).unwrap();
    neighbour.slots.fill(|_| 1);
    assert!(take(&listener, &name, &key).unwrap().slots.is_ready());
}
