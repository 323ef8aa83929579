//! The built-in tasks.

mod causal_lm;
mod fresh_masks;
mod masked_lm;
mod masked_records;

pub use causal_lm::CausalLm;
pub use fresh_masks::UniCoreRates;
pub use masked_lm::MaskedLm;
