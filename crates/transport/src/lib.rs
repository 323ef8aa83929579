//! Keys, mutual TLS, checksummed transfers, and the services that every port has.

pub mod copy_layout;
mod expiry;
pub mod files;
pub mod grant;
mod keys;
mod services;
mod tls;
pub mod tree;

pub use keys::{
    DEFAULT_KEY_DAYS, Keys, Role, create_keys, default_keys_folder, ensure_default_keys, renew_keys,
};
pub use services::{Health, Services};
pub use tls::{connect, is_key_mismatch, is_refused, is_unconnected, root_cause, server};
