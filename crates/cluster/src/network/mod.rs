//! How the workers reach each other.

pub mod bandwidth;
pub mod peer;
pub mod survey;
