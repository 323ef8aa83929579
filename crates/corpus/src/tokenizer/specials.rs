//! Which tokens start, end, pad and mask: as the configuration says, or else by their spelling.

use anyhow::{Context, Result, ensure};
use coord_job::SpecialIds;
use serde_json::{Map, Value};

use super::classes::Class;
use super::pipeline::Pipeline;

const STARTS: [&str; 2] = ["<s>", "[CLS]"];
const ENDS: [&str; 6] =
    ["</s>", "<|endoftext|>", "[SEP]", "<|end_of_text|>", "<eos>", "<｜end▁of▁sentence｜>"];
/// A chat model names the first of each pair as its end token, though it ends only a turn.
const TURN_AND_DOCUMENT_ENDS: [[&str; 2]; 3] = [
    ["<|im_end|>", "<|endoftext|>"],
    ["<|eot_id|>", "<|end_of_text|>"],
    ["<end_of_turn>", "<eos>"],
];
const PADS: [&str; 3] = ["<pad>", "<|pad|>", "[PAD]"];
const UNKNOWNS: [&str; 2] = ["<unk>", "[UNK]"];
const MASKS: [&str; 3] = ["<mask>", "<|mask|>", "[MASK]"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Specials {
    /// With the tokens that enclose a record.
    pub masked: SpecialIds,
    /// As the configuration names them for a causal model.
    pub named: SpecialIds,
    /// With the tokens that stand around a document.
    pub causal: SpecialIds,
    /// Whether a causal model reads its start token before each document and prompt, as Llama does.
    pub starts_documents: bool,
}

impl Specials {
    /// A token that is found by its spelling becomes an added one, as it will be in the export.
    pub fn choose(pipeline: &mut Pipeline, model_config: &Map<String, Value>) -> Result<Self> {
        let role = |role: &str| pipeline.roles.get(role).copied();
        // An ordinary token may be spelled like a special one: Qwen has `</s>`.
        let has_specials = pipeline.added.values().any(|token| token.special);
        let spelled = |names: &[&str]| {
            let mut ids = names.iter().filter_map(|name| pipeline.id(name));
            ids.find(|id| !has_specials || pipeline.added.contains_key(id))
        };
        let of_model = model_config.get("eos_token_id").map(|ids| ids.get(0).unwrap_or(ids));
        let of_model = of_model.and_then(Value::as_u64).and_then(|id| u32::try_from(id).ok());
        let (before, after) = (pipeline.template.start(), pipeline.template.end());
        let end = (role("eos_token").or(role("sep_token")))
            .or(of_model.filter(|id| pipeline.added.contains_key(id)))
            .or(after)
            .or(spelled(&ENDS))
            .context(
                "nothing says which token ends a document. Name it as `eos_token` in a \
                 tokenizer_config.json beside a tokenizer.json",
            )?;
        let start = before.or(role("bos_token")).or(role("cls_token")).or(spelled(&STARTS));
        let unknown = pipeline.steps.model["unk_token"].as_str().and_then(|it| pipeline.id(it));
        let named = SpecialIds {
            start: start.unwrap_or(end),
            end,
            pad: role("pad_token").or(spelled(&PADS)),
            // GPT-2 calls its end token unknown, and never needs one.
            unknown: unknown.or(role("unk_token")).or(spelled(&UNKNOWNS)).filter(|&id| id != end),
            mask: role("mask_token").or(spelled(&MASKS)),
        };
        let masked = SpecialIds { end: after.or(role("sep_token")).unwrap_or(end), ..named };
        let document_end = TURN_AND_DOCUMENT_ENDS
            .iter()
            .find(|[of_turn, _]| pipeline.id(of_turn) == Some(end))
            .and_then(|[_, of_document]| spelled(&[of_document]));
        // Its start and padding tokens may be those of a turn too.
        let causal = document_end.map_or(named, |document_end| SpecialIds {
            start: before.unwrap_or(document_end),
            end: document_end,
            pad: named.pad.filter(|&pad| pad != end),
            ..named
        });
        let ids = [Some(named.start), Some(end), named.pad, named.unknown, named.mask];
        for id in ids.into_iter().chain([Some(masked.end), document_end]).flatten() {
            pipeline.special(&pipeline.vocabulary.tokens()[id as usize].clone().into())?;
        }
        // One that also ends its texts is an encoder's, unless it says otherwise.
        let is_decoders = after.is_none()
            || pipeline.class == Some(Class::Llama)
            || pipeline.config.get("add_bos_token") == Some(&Value::Bool(true));
        Ok(Self { masked, named, causal, starts_documents: before.is_some() && is_decoders })
    }
}

/// A `vocab.txt` is known only by these lines from any other text.
pub fn require_berts(pipeline: &Pipeline) -> Result<()> {
    for role in ["unk", "cls", "sep", "mask"] {
        let key = format!("{role}_token");
        ensure!(
            pipeline.roles.contains_key(key.as_str()) || pipeline.config.contains_key(&key),
            "the vocabulary has no line `[{}]`; give a WordPiece vocab.txt, one token a line, or \
             make one with `shard-tool vocab`",
            role.to_uppercase()
        );
    }
    Ok(())
}
