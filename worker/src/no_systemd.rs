//! Takes the place of `systemd` on Windows, where there is nobody to tell.

pub fn note_ready(_: std::net::SocketAddr) {}

pub fn note_stopping() {}
