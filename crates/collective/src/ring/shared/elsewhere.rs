//! Only Linux has nameless memory and sockets, so on other systems the links stay on TCP.

use std::convert::Infallible;
use std::io::{self, ErrorKind};

use ring::hmac;

use crate::ring::tcp::TcpEnd;

pub fn listen(_: &str) -> io::Result<Infallible> {
    Err(ErrorKind::Unsupported.into())
}

pub fn offer(_: &str, _: &hmac::Key) -> io::Result<TcpEnd> {
    Err(ErrorKind::Unsupported.into())
}

pub fn take(listener: &Infallible, _: &str, _: &hmac::Key) -> Option<TcpEnd> {
    match *listener {}
}
