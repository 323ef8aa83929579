//! The facts of a host, the verdicts on them, and the choice of addresses.
//!
//! [`gather`] asks a host, [`judge`] is a pure function of the answers and of `rules.toml`, and a
//! [`Report`] shows both, as a table or as JSON.

pub mod facts;
pub mod gather;
mod host;
pub mod judge;
pub mod network;
mod report;
mod rules;
mod show;
mod verdict;
mod version;
mod wording;

pub use host::HostReport;
pub use report::Report;
pub use verdict::{Level, Verdict};
pub use version::Version;
