//! Keys, mutual TLS and checksummed transfers.

pub mod files;
mod keys;
mod tls;

pub use keys::{Keys, Role, create_keys, default_keys_folder, ensure_default_keys};
pub use tls::{connect, is_key_mismatch, is_refused, is_unconnected, root_cause, server};
