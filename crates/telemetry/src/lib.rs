//! How the programs are watched: logging, a small HTTP server and Prometheus's text format.

mod text;

pub use text::{printable, timestamp};
