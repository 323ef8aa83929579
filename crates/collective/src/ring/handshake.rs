//! Connects a rank to its two neighbours. The one that dials answers a random challenge with an
//! HMAC under the generation's secret, so the secret never crosses the unencrypted connection.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use ring::hmac;
use rustix::event::{PollFd, PollFlags};

use super::links::await_ready;
use super::{RingOptions, Unanswered, Unreachable};

/// Dialling cannot be aborted, so it is done in turns of this length.
const DIAL_TURN: Duration = Duration::from_millis(500);
const REDIAL_PAUSE: Duration = Duration::from_millis(20);
/// Callers are heard side by side, so a silent one delays nobody. Past this the oldest is dropped.
const MAX_CALLERS: usize = 64;
type Challenge = [u8; 16];

/// The connections from the previous rank and to the next, neither of which blocks.
pub fn meet_neighbours(
    listener: &TcpListener,
    options: &RingOptions<'_>,
) -> Result<(TcpStream, TcpStream)> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, options.secret);
    let RingOptions { rank, world_size, .. } = *options;
    let previous = (rank + world_size - 1) % world_size;
    let next = (rank + 1) % world_size;
    let deadline = Instant::now() + options.connect_deadline;
    // The listener's backlog completes this before the next rank accepts.
    options.abort.check()?;
    let to_next = dial(options, deadline).context(Unanswered(next))?;
    listener.set_nonblocking(true)?;
    let mut acceptor = Acceptor { listener, key: &key, rank: previous, callers: VecDeque::new() };
    let mut challenge = Some(Partial::<16>::new());
    let mut from_previous = None;
    loop {
        if let Some(partial) = &mut challenge
            && let Some(whole) = partial.read(&to_next).context(Unreachable(next))?
        {
            let proof = hmac::sign(&key, &claim(whole, rank));
            (&to_next).write_all(proof.as_ref()).context(Unreachable(next))?;
            challenge = None;
        }
        from_previous = from_previous.or_else(|| acceptor.admit());
        if let Some(from_previous) = from_previous.take_if(|_| challenge.is_none()) {
            return Ok((from_previous, to_next));
        }
        if Instant::now() >= deadline {
            let late = if challenge.is_some() { next } else { previous };
            let waited = options.connect_deadline;
            return Err(anyhow!("it did not connect within {waited:?}").context(Unreachable(late)));
        }
        let mut sockets = if from_previous.is_none() { acceptor.sockets() } else { vec![] };
        sockets.extend(challenge.as_ref().map(|_| PollFd::new(&to_next, PollFlags::IN)));
        await_ready(&mut sockets, DIAL_TURN, &options.abort)?;
    }
}

/// A call that fails at once is repeated too. Giving up would close this rank's own port, and the
/// rank before it would then blame the wrong host.
fn dial(options: &RingOptions<'_>, deadline: Instant) -> Result<TcpStream> {
    loop {
        let has_time = || Instant::now() < deadline && !options.abort.is_triggered();
        match TcpStream::connect_timeout(&options.next, DIAL_TURN) {
            Err(_) if has_time() => std::thread::sleep(REDIAL_PAUSE),
            result => {
                let socket = result.with_context(|| format!("dialling {}", options.next))?;
                socket.set_nonblocking(true)?;
                return Ok(socket);
            }
        }
    }
}

fn claim(challenge: Challenge, rank: usize) -> Vec<u8> {
    [&challenge[..], &(rank as u64).to_le_bytes()].concat()
}

/// A message of `N` bytes that may arrive in pieces.
struct Partial<const N: usize> {
    bytes: [u8; N],
    filled: usize,
}

impl<const N: usize> Partial<N> {
    fn new() -> Self {
        Self { bytes: [0; N], filled: 0 }
    }

    fn read(&mut self, mut socket: &TcpStream) -> io::Result<Option<[u8; N]>> {
        self.filled += super::links::progress(socket.read(&mut self.bytes[self.filled..]))?;
        Ok((self.filled == N).then_some(self.bytes))
    }
}

/// Lets in the one caller that proves itself to be `rank`.
struct Acceptor<'a> {
    listener: &'a TcpListener,
    key: &'a hmac::Key,
    rank: usize,
    callers: VecDeque<Caller>,
}

struct Caller {
    socket: TcpStream,
    challenge: Challenge,
    proof: Partial<32>,
}

impl Acceptor<'_> {
    fn admit(&mut self) -> Option<TcpStream> {
        for _ in 0..self.callers.len() {
            let mut caller = self.callers.pop_front()?;
            let claim = claim(caller.challenge, self.rank);
            match caller.proof.read(&caller.socket) {
                Ok(None) => self.callers.push_back(caller),
                Ok(Some(proof)) if hmac::verify(self.key, &claim, &proof).is_ok() => {
                    return Some(caller.socket);
                }
                _ => tracing::warn!("turned away a caller that is not rank {}", self.rank),
            }
        }
        if let Ok(caller) = self.challenge_caller() {
            if self.callers.len() == MAX_CALLERS {
                self.callers.pop_front();
            }
            self.callers.push_back(caller);
        }
        None
    }

    fn challenge_caller(&self) -> io::Result<Caller> {
        let (mut socket, _) = self.listener.accept()?;
        let challenge = uuid::Uuid::new_v4().into_bytes();
        socket.set_nonblocking(true)?;
        socket.write_all(&challenge)?;
        Ok(Caller { socket, challenge, proof: Partial::new() })
    }

    fn sockets(&self) -> Vec<PollFd<'_>> {
        let callers = self.callers.iter().map(|caller| PollFd::new(&caller.socket, PollFlags::IN));
        callers.chain([PollFd::new(self.listener, PollFlags::IN)]).collect()
    }
}
