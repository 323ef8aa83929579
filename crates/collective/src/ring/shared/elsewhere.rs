//! Only Linux has nameless memory and sockets, so on other systems the links stay on TCP.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

pub fn listen(_: &str) -> io::Result<UnixListener> {
    Err(ErrorKind::Unsupported.into())
}

pub fn offer(_: &str, _: &[u8]) -> io::Result<(UnixStream, OwnedFd)> {
    Err(ErrorKind::Unsupported.into())
}

pub fn take_offer(_: &UnixStream, _: &mut [u8]) -> io::Result<OwnedFd> {
    Err(ErrorKind::Unsupported.into())
}
