pub mod channel;
pub mod files;
pub mod folder;
pub mod memory;
pub mod privacy;
pub mod process;
pub mod sharing;
pub mod signals;

use std::io;

/// The outcome of a call that returns zero when it fails.
fn check(outcome: i32) -> io::Result<()> {
    if outcome == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
