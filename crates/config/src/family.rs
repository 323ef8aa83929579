//! The little that a default may know of the model.

/// The kinds of model that have defaults of their own. All others take those of Google's BERT.
#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    /// With Mistral and Qwen.
    Llama,
    ModernBert,
    XlmRoberta,
}

impl Family {
    pub fn of(model_type: &str) -> Option<Self> {
        match model_type {
            "llama" | "mistral" | "qwen2" | "qwen3" => Some(Self::Llama),
            "modernbert" => Some(Self::ModernBert),
            "xlm-roberta" => Some(Self::XlmRoberta),
            _ => None,
        }
    }
}

/// A model of one of these families.
#[derive(Clone, Copy)]
pub struct ModelSummary {
    pub family: Family,
    pub hidden_size: usize,
    /// Whether the job starts from weights.
    pub is_pretrained: bool,
}
