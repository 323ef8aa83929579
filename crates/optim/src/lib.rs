//! Optimizers and schedules of the learning rate.
//!
//! Each parameter belongs to a group, which has an update rule and may have weight decay. A rule
//! names the state that it keeps. Checkpoints, transfers and the memory plan know that state only
//! as a list of [`StateLayout`]s.

mod adam;
mod groups;
mod muon;
mod optimizer;
mod rule;
mod schedule;
mod state;

pub use groups::is_elementwise;
pub use muon::scratch_len;
pub use optimizer::{Optimizer, allocate_scratch};
pub use rule::Update;
pub use schedule::{learning_rate, next_rate};
pub use state::{StateLayout, state_layouts, stored_bytes};
