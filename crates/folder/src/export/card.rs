//! The model card. It is made of numbers and of the names of a job's parts, and is never given a
//! path or a host, since users publish it.

use coord_checkpoint::ExportPrecision;
use coord_job::{Job, Recipe};
use indicatif::HumanCount;
use serde_json::{Value, json};

use super::history::History;
use crate::FirstWeights;

pub const CARD_FILE: &str = "README.md";
/// No card of ours is longer.
pub const MAX_CARD_BYTES: u64 = 64 << 10;
const MAX_NAME_CHARACTERS: usize = 100;
/// Starts the last line. Stored cards are known by that line, so it never changes.
const SEAL: &str = "<!-- coord replaces this card with each export, until it is edited. Checksum: ";

/// What a card says that the job does not.
pub struct Card {
    /// `None` for a model that `transformers` has no class for.
    pub pipeline: Option<Pipeline>,
    pub first_weights: FirstWeights,
    pub parameters: u64,
    pub has_tokenizer: bool,
}

#[derive(Clone, Copy)]
pub enum Pipeline {
    TextGeneration,
    FillMask,
}

/// Whether we wrote it, and nobody has changed it since.
pub fn is_our_card(text: &[u8]) -> bool {
    let body = str::from_utf8(text).ok().and_then(|text| Some(text.rsplit_once(SEAL)?.0));
    body.is_some_and(|body| sealed(body).as_bytes() == text)
}

fn sealed(body: &str) -> String {
    format!("{body}{SEAL}{:08x} -->\n", crc32c::crc32c(body.as_bytes()))
}

impl Card {
    pub(super) fn text(&self, job: &Job, history: &History, precision: ExportPrecision) -> String {
        let rows = self.model_rows(job, precision).into_iter().chain(training_rows(job, history));
        let table: String = rows.map(|(key, value)| format!("| {key} | {value} |\n")).collect();
        sealed(&format!(
            "---\n{}---\n\n# A {} model, trained with coord\n\n| | |\n|---|---|\n{table}\n{}\n",
            self.front_matter(),
            model_type(&job.recipe),
            self.usage(),
        ))
    }

    fn front_matter(&self) -> String {
        let mut keys = String::new();
        if let Some(pipeline) = self.pipeline {
            let tag = match pipeline {
                Pipeline::TextGeneration => "text-generation",
                Pipeline::FillMask => "fill-mask",
            };
            keys += &format!("library_name: transformers\npipeline_tag: {tag}\n");
        }
        if let FirstWeights::Hub(name) = &self.first_weights {
            // A JSON string is a YAML string too.
            keys += &format!("base_model: {}\n", json!(name));
        }
        keys + "tags:\n- coord\n"
    }

    fn model_rows(&self, job: &Job, precision: ExportPrecision) -> Vec<(&'static str, String)> {
        let size = |key, what| Some(format!("{what}: {}", job.recipe.model.config[key].as_u64()?));
        let sizes = [
            size("num_hidden_layers", "layers"),
            size("hidden_size", "width"),
            size("num_attention_heads", "heads"),
            size("vocab_size", "vocabulary"),
        ];
        let sizes = sizes.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let mut rows = vec![
            ("Architecture", format!("{} ({sizes})", model_type(&job.recipe))),
            ("Parameters", format!("{}, in {}", HumanCount(self.parameters), precision.name())),
        ];
        rows.extend(match &self.first_weights {
            FirstWeights::Seed => None,
            FirstWeights::Hub(name) => Some(("Continued from", code(name))),
            FirstWeights::Unnamed => Some(("Continued from", "earlier weights".into())),
        });
        rows
    }

    fn usage(&self) -> String {
        let class = match self.pipeline {
            Some(Pipeline::TextGeneration) => "AutoModelForCausalLM",
            Some(Pipeline::FillMask) => "AutoModelForMaskedLM",
            None => {
                return "`transformers` has no class for this model. The program that trained it \
                        loads this folder with `--init_checkpoint`.\n"
                    .into();
            }
        };
        let (import, tokenizer) = match self.has_tokenizer {
            true => (", AutoTokenizer", "tokenizer = AutoTokenizer.from_pretrained(folder)\n"),
            false => ("", ""),
        };
        format!(
            "To load it:\n\n```python\nfrom transformers import {class}{import}\n\n\
             folder = \".\"  # This folder, or its name on the hub.\n\
             model = {class}.from_pretrained(folder)\n{tokenizer}```\n"
        )
    }
}

fn training_rows(job: &Job, history: &History) -> Vec<(&'static str, String)> {
    let Recipe { optimizer, global_batch, .. } = &job.recipe;
    let bound = if history.recorded_steps < job.steps { "at least " } else { "" };
    let mut rows = vec![
        ("Steps", format!("{} (records in each: {global_batch})", HumanCount(job.steps))),
        ("Tokens", format!("{bound}{}", HumanCount(history.tokens))),
        (
            "Optimizer",
            format!(
                "{} (betas: {} and {}, weight decay: {})",
                variant(&json!(optimizer.algorithm)),
                optimizer.beta1,
                optimizer.beta2,
                optimizer.weight_decay
            ),
        ),
        (
            "Schedule",
            format!(
                "{} (peak rate: {:e}, warm-up steps: {})",
                variant(&json!(optimizer.schedule)),
                optimizer.learning_rate,
                optimizer.warmup_steps
            ),
        ),
    ];
    let losses =
        [("Last step's loss", history.last_loss), ("Held-out loss", history.held_out_loss)];
    rows.extend(losses.into_iter().filter_map(|(key, loss)| Some((key, format!("{:.4}", loss?)))));
    rows
}

fn model_type(recipe: &Recipe) -> String {
    code(recipe.model.config["model_type"].as_str().unwrap_or(&recipe.model.task))
}

/// The name under which `job.json` stores a variant of an enum.
fn variant(stored: &Value) -> String {
    let with_fields = || stored.as_object()?.keys().next().map(String::as_str);
    code(stored.as_str().or_else(with_fields).unwrap_or_default())
}

/// A code span, in which nothing of a name that a user chose can act as Markdown or HTML.
fn code(name: &str) -> String {
    let is_safe = |it: char| it.is_alphanumeric() || " _-./+".contains(it);
    let shown = name.chars().take(MAX_NAME_CHARACTERS).map(|it| if is_safe(it) { it } else { '?' });
    format!("`{}`", shown.collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_cell() {
        assert_eq!(code("a`|\n<b>[c](d) 模型"), "`a????b??c??d? 模型`");
    }

    #[test]
    fn any_edit_makes_a_card_the_users() {
        // Its checksum is CRC-32C's published check value.
        let stored = "123456789<!-- coord replaces this card with each export, until it is edited. Checksum: e3069283 -->\n";
        assert!(is_our_card(stored.as_bytes()));
        let edits = [stored.replace('5', "6"), format!("{stored}more"), format!("a{stored}")];
        for text in edits.iter().map(String::as_bytes).chain([&b""[..], b"\xff"]) {
            assert!(!is_our_card(text));
        }
    }
}
