//! What differs between Unix and Windows. Both sides have the same items. The Unix side says what
//! each is for, and the Windows side only how it differs.

pub mod files;
pub mod memory;
pub mod probe;
pub mod runtime;
pub mod spelling;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
pub mod temporary;
pub mod text;
pub mod user;

pub use system::{channel, folder, privacy, process, sharing, signals};
