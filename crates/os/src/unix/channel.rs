//! A private channel between a process and its child. The child finds a socket as standard input,
//! which leaves its standard output free for libraries that print there, as NCCL does.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use tokio::process::{Child, Command};

pub type FromChild = tokio::net::unix::OwnedReadHalf;
pub type ToChild = tokio::net::unix::OwnedWriteHalf;
pub type FromParent = UnixStream;
pub type ToParent = UnixStream;

pub fn spawn(mut command: Command) -> io::Result<(Child, (FromChild, ToChild))> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let socket = tokio::net::UnixStream::from_std(ours)?.into_split();
    Ok((command.stdin(OwnedFd::from(theirs)).spawn()?, socket))
}

/// The child's end, to be taken once. From here on, at the latest, the child dies with its parent.
pub fn open() -> io::Result<(FromParent, ToParent)> {
    // This covers a child that is stopped, and so cannot see its socket close.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let to_parent = socket.try_clone()?;
    Ok((socket, to_parent))
}
