//! How the programs are watched: logging, a small HTTP server and Prometheus's text format.

pub mod bar;
mod format;
pub mod http;
pub mod logging;
pub mod output;
pub mod prometheus;
mod stream;
mod text;

pub use text::{clock_time, printable, timestamp, unix_time};
