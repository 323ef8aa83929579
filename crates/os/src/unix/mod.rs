pub mod channel;
pub mod files;
pub mod process;
pub mod signals;
