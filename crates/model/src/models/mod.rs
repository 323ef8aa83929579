//! The built-in models.

mod bert;
mod config;
mod gpt2;
pub mod presets;
mod roberta;
mod transformer;
mod unicore;

use anyhow::Result;
use serde_json::Value;

pub use self::bert::Bert;
pub use self::gpt2::Gpt2;
pub use self::roberta::Roberta;
pub use self::unicore::UniCoreBert;
use crate::api::{Model, Settings};

pub trait Builtin: Model + Sized {
    /// Its `model_type`, which also names its task.
    const NAME: &str;

    fn new(settings: &Settings<'_>) -> Result<Self>;

    /// The configuration that a job stores: every default filled in, and the dimensions under
    /// BERT's names. [`Builtin::new`] reads it too.
    fn config(&self) -> Value;
}
