//! The built-in models.

mod bert;
mod config;
mod gpt2;
mod roberta;
mod transformer;
mod unicore;

use crate::Registry;

impl Registry {
    /// Has the tasks and models `bert`, `roberta`, `gpt2` and `unicore_bert`.
    pub fn builtin() -> Self {
        let mut registry = Self::empty();
        registry.add_builtin::<bert::Bert>();
        registry.add_builtin::<roberta::Roberta>();
        registry.add_builtin::<gpt2::Gpt2>();
        registry.add_builtin::<unicore::UniCoreBert>();
        registry
    }
}
