//! Connects a rank to its two neighbours. The one that dials answers a random challenge with an
//! HMAC under the job's secret, so the secret itself never crosses the unencrypted connection.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ring::hmac;
use rustix::event::{PollFd, PollFlags};

use super::RingOptions;
use super::links::await_ready;

/// How long one caller may take over its answer before the next is heard.
const ANSWER_DEADLINE: Duration = Duration::from_secs(5);
type Challenge = [u8; 16];

/// The connections from the previous rank and to the next.
pub fn meet_neighbours(
    listener: &TcpListener,
    options: &RingOptions<'_>,
) -> Result<(TcpStream, TcpStream)> {
    let key = hmac::Key::new(hmac::HMAC_SHA256, options.secret);
    let world_size = options.addresses.len();
    let (previous, next) =
        ((options.rank + world_size - 1) % world_size, (options.rank + 1) % world_size);
    let address = options.addresses[next];
    let unreachable = || {
        format!(
            "cannot reach rank {next} at {address}. Ranks connect to each other on free TCP ports: \
             allow that between the hosts"
        )
    };
    // The listener's backlog completes this before the next rank accepts.
    let to_next =
        TcpStream::connect_timeout(&address, options.connect_deadline).with_context(unreachable)?;
    std::thread::scope(|scope| {
        let answering = scope.spawn(|| answer(&to_next, &key, options));
        let from_previous = accept(listener, &key, previous, options.connect_deadline)?;
        answering.join().expect("answering does not panic").with_context(unreachable)?;
        Ok(from_previous)
    })
    .map(|from_previous| (from_previous, to_next))
}

fn claim(challenge: Challenge, rank: usize) -> Vec<u8> {
    [&challenge[..], &(rank as u64).to_le_bytes()].concat()
}

fn answer(mut socket: &TcpStream, key: &hmac::Key, options: &RingOptions<'_>) -> io::Result<()> {
    socket.set_read_timeout(Some(options.connect_deadline))?;
    let mut challenge = Challenge::default();
    socket.read_exact(&mut challenge)?;
    socket.write_all(hmac::sign(key, &claim(challenge, options.rank)).as_ref())
}

fn accept(
    listener: &TcpListener,
    key: &hmac::Key,
    rank: usize,
    patience: Duration,
) -> Result<TcpStream> {
    let deadline = Instant::now() + patience;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if await_ready(&mut [PollFd::new(listener, PollFlags::IN)], left)?
            && let Ok((socket, caller)) = listener.accept()
        {
            if proves_itself(&socket, key, rank).unwrap_or(false) {
                return Ok(socket);
            }
            tracing::warn!("turned away {caller}, which is not rank {rank} of this job");
        }
    }
    bail!("rank {rank} did not connect to {} within {patience:?}", listener.local_addr()?)
}

fn proves_itself(mut socket: &TcpStream, key: &hmac::Key, rank: usize) -> io::Result<bool> {
    let challenge: Challenge = uuid::Uuid::new_v4().into_bytes();
    socket.set_read_timeout(Some(ANSWER_DEADLINE))?;
    socket.write_all(&challenge)?;
    let mut proof = [0; 32];
    socket.read_exact(&mut proof)?;
    Ok(hmac::verify(key, &claim(challenge, rank), &proof).is_ok())
}
