//! The built-in models.

mod bert;
mod config;
mod gpt2;
mod llama;
mod modernbert;
mod roberta;
mod rope;
mod transformer;
mod unicore;

use crate::Registry;

impl Registry {
    /// Has the built-in models, each with the task of the same name.
    pub fn builtin() -> Self {
        let mut registry = Self::empty();
        registry.add_builtin::<bert::Bert>();
        registry.add_builtin::<roberta::Roberta>();
        registry.add_builtin::<gpt2::Gpt2>();
        registry.add_builtin::<llama::Llama>();
        registry.add_builtin::<modernbert::ModernBert>();
        registry.add_builtin::<unicore::UniCoreBert>();
        registry
    }
}
