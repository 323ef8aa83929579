pub mod channel;
pub mod files;
pub mod folder;
pub mod memory;
pub mod privacy;
pub mod process;
pub mod sharing;
pub mod signals;
