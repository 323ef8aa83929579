//! What differs between Unix and Windows. Both sides have the same items. The Unix side says what
//! each is for, and the Windows side only how it differs.

#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
pub mod temporary;
pub mod text;

pub use system::{channel, files, folder, privacy, process, signals};
