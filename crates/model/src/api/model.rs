//! What describes an architecture.

use anyhow::Result;

use super::Graph;

const HEADS: [&str; 7] = ["cls", "pooler", "qa_outputs", "score", "fc", "regressor", "crf"];

/// An architecture. It describes its forward pass, from which the backward pass follows.
pub trait Model: Send + Sync + 'static {
    /// Adds the layers to `graph`, ending with [`Graph::predict`]. It is called several times, and
    /// must describe the same model each time. The order of its calls keys the initial weights
    /// and the dropout masks.
    fn build(&self, graph: &mut Graph) -> Result<()>;

    /// This model's name for a tensor in `--init_checkpoint`, or `None` if it is not a weight.
    fn imported_name(&self, name: &str) -> Option<String> {
        Some(name.to_owned())
    }

    /// Whether this tensor of the model may be missing from `--init_checkpoint`, and then starts
    /// from the seed. By default it may if its name starts with a module such as `head`, `lm_head`,
    /// `cls` or `classifier`, or if it is a pooler's.
    fn is_head(&self, name: &str) -> bool {
        is_named_as_a_head(name)
    }

    /// What an exported `config.json` holds, if not the job's settings.
    #[doc(hidden)]
    fn exported_config(&self) -> Option<serde_json::Value> {
        None
    }
}

/// Whether a tensor lies in a module that is named as heads usually are.
pub(crate) fn is_named_as_a_head(name: &str) -> bool {
    let module = first_module(name);
    HEADS.contains(&module)
        || ["head", "heads", "classifier"].iter().any(|ending| module.ends_with(ending))
        || is_of_the_pooler(name)
}

pub(crate) fn is_of_the_pooler(name: &str) -> bool {
    name.split('.').any(|module| module == "pooler")
}

pub(crate) fn first_module(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}
