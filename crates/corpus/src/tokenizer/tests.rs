//! The fast engines against the `tokenizers` crate.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::bpe::CHARACTERS;
use super::patterns::{LLAMA_3, QWEN};
use super::steps::byte_level;
use super::*;

/// The fast tokenizer of a file, and the general one.
fn both(file: &Value) -> [Tokenizer; 2] {
    let parse = || Tokenizer::parse(&file.to_string(), "tokenizer.json".as_ref(), None).unwrap();
    let (fast, general) = (parse(), parse());
    assert!(!matches!(fast.engine, Engine::General(_)), "{}", file["pre_tokenizer"]);
    [fast, Tokenizer { engine: Engine::general(&general.pipeline).unwrap(), ..general }]
}

/// Every pair of these bytes is a merge, so that a word cut elsewhere has other ids.
fn byte_level_file(normalizer: Value, pre_tokenizer: Value, ignore_merges: bool) -> Value {
    let letters = " \n\r\t's1!aT\u{301}é".bytes().map(|byte| CHARACTERS[usize::from(byte)]);
    let pairs = letters.clone().flat_map(|left| letters.clone().map(move |right| [left, right]));
    let mut tokens: Vec<_> =
        CHARACTERS.iter().filter(|&&c| c != 'z').map(char::to_string).collect();
    tokens.extend(pairs.clone().map(String::from_iter).chain(["aaa".into()]));
    let added = [("<s>", false), ("</s>", false), ("<mask>", false), ("   ", true), ("s>a", true)];
    let added = added.into_iter().zip(tokens.len()..).map(|((content, normalized), id)| {
        json!({"id": id, "content": content, "normalized": normalized, "special": !normalized, "lstrip": content == "<mask>"})
    });
    json!({
        "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "added_tokens": added.collect::<Value>(),
        "model": {
            "type": "BPE", "ignore_merges": ignore_merges, "merges": pairs.collect::<Vec<_>>(),
            "vocab": tokens.into_iter().zip(0..).collect::<Value>(),
        },
    })
}

fn split_by(pattern: &str) -> Value {
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    json!({"type": "Sequence", "pretokenizers": [split, byte_level(false, false)]})
}

fn word_piece_file(
    letters: impl Iterator<Item = char>,
    [lower, strip, chinese]: [bool; 3],
) -> Value {
    let tokens = letters.flat_map(|c| [c.to_string(), format!("##{c}")]);
    let specials = ["[UNK]", "[CLS]", "[SEP]", "[MASK]"];
    let added = specials.iter().zip(0..).map(
        |(content, id)| json!({"id": id, "content": content, "special": true, "rstrip": id == 2}),
    );
    json!({
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": chinese,
            "strip_accents": strip, "lowercase": lower,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "added_tokens": added.collect::<Value>(),
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 9,
            "vocab": specials.map(String::from).into_iter().chain(tokens).zip(0..).collect::<Value>(),
        },
    })
}

static PAIRS: std::sync::LazyLock<Vec<[Tokenizer; 2]>> = std::sync::LazyLock::new(|| {
    let nfc = || json!({"type": "NFC"});
    let letters = || "aAsStTe1!'é\u{301}中文σςΣİi".chars();
    let files = [
        byte_level_file(Value::Null, byte_level(false, true), false),
        byte_level_file(nfc(), byte_level(true, true), false),
        byte_level_file(nfc(), split_by(QWEN), false),
        byte_level_file(Value::Null, split_by(LLAMA_3), true),
        word_piece_file(letters(), [true, true, true]),
        word_piece_file(letters(), [true, false, false]),
        word_piece_file(letters(), [false, true, true]),
    ];
    files.iter().map(both).collect()
});

const AWKWARD: &str = "( | |\n|\r|\t|'|s|S|ſ|T|re|LL|1|1|²|!|a|a|aaa|z|e\u{301}|é|\u{338}|中|文|。|Σ|İ|\u{a0}|\u{85}|\u{1c}|\
    \u{200b}|<s>|</s>|<mask>|\\[MASK\\]|\\[SEP\\]|.){0,24}";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1500, ..Default::default() })]

    #[test]
    fn the_fast_engines_give_the_general_ones_ids(text in AWKWARD) {
        for (number, [fast, general]) in PAIRS.iter().enumerate() {
            prop_assert_eq!(fast.encode(&text).unwrap(), general.encode(&text).unwrap(), "{}", number);
        }
    }

    #[test]
    fn cuts_change_no_id(text in AWKWARD, mut cuts in prop::collection::vec(0..60usize, 0..6)) {
        cuts.sort();
        for tokenizer in PAIRS.iter().flatten() {
            let (mut counts, mut ids) = (Vec::new(), Vec::new());
            tokenizer.encoder().push(&text, &cuts, &mut counts, &mut ids).unwrap();
            prop_assert_eq!(&ids, &tokenizer.encode(&text).unwrap());
            prop_assert!(counts.len() == cuts.len() && counts.is_sorted());
        }
    }

    #[test]
    fn both_engines_cut_alike_at_the_starts_of_lines(text in "( |\n|s|1|!|a|e\u{301}|中|</s>){0,24}") {
        let cuts: Vec<_> = text.match_indices('\n').map(|(place, _)| place + 1).collect();
        for pair in PAIRS.iter() {
            let [fast, general] = pair.each_ref().map(|tokenizer| {
                let mut counts = Vec::new();
                tokenizer.encoder().push(&text, &cuts, &mut counts, &mut Vec::new()).unwrap();
                counts
            });
            prop_assert_eq!(fast, general);
        }
    }
}
