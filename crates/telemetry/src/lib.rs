//! How the programs are watched: logging, a small HTTP server and Prometheus's text format.

pub mod http;
pub mod logging;
pub mod prometheus;
mod text;

pub use text::{printable, timestamp};
