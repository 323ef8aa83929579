//! Watches the masks through a model whose tables are the identity.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_compute::reference::Reference;
use coord_job::{MaskingSettings, TokenFormat};
use coord_model::api::{Graph, Index, Loss, Model};
use coord_model::{Arena, Choices, Registry, Weights};
use coord_records::example::Builder;
use serde_json::{Value, json};

use crate::rig::{SPECIALS, features, format, task};

const WORDS: usize = 50;
const MASK: usize = SPECIALS.mask.unwrap() as usize;

/// Its largest logit is that of the token that it reads.
struct Mirror;

impl Model for Mirror {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let words = graph.table("words", WORDS, WORDS);
        let embedded = graph.embed(&[(words, Index::Token)]);
        graph.predict("head", &embedded, words);
        Ok(())
    }
}

/// What the model read, and the label, of each prediction.
#[derive(Clone, Default)]
struct Seen(Arc<Mutex<Vec<(usize, usize)>>>);

impl Loss for Seen {
    fn compute(&self, logits: &[f32], label: usize, _: &mut [f32]) -> f32 {
        let shown = logits.iter().position(|&logit| logit == 1.0).unwrap();
        self.0.lock().unwrap().push((shown, label));
        0.0
    }
}

/// Gives the predictions for a step's key and a slot. The record is 0, then 5 to 44, then 2 if it
/// `is_whole`; its words are two tokens long.
fn masker(
    name: &str,
    mut changes: Value,
    tokens: TokenFormat,
    is_whole: bool,
) -> impl FnMut(Option<u64>, u32) -> Vec<(usize, usize)> + use<> {
    let mut registry = Registry::builtin();
    let seen = Seen::default();
    let watcher = seen.clone();
    registry.add_model("mirror", |_| Ok(Mirror)).add_loss("seen", move |_| Ok(watcher.clone()));
    (changes["model_type"], changes["vocab_size"]) = ("mirror".into(), WORDS.into());
    let task_name = Some(name.into());
    let loss = Some("seen".into());
    let choices = Choices { task: task_name, loss, tokens: Some(tokens), ..Choices::default() };
    let task = task(&registry, changes, choices).unwrap();

    let mut backend = Reference::default();
    let weights = Weights::allocate(&mut backend, &task.layout).unwrap();
    let table = weights.values().slice(task.layout.tensors()[0].range.clone());
    table.host_write::<f32>().unwrap().iter_mut().step_by(WORDS + 1).for_each(|one| *one = 1.0);
    let mut model = task.network(&features(42), 1, false).unwrap();
    let arena = Arena::allocate(&mut backend, &model.arena).unwrap();
    let ids: Vec<i64> = [0].into_iter().chain(5..45).chain(is_whole.then_some(2)).collect();
    let starts: Vec<i64> = ids.iter().map(|id| i64::from(id % 2 == 1 || *id < 5)).collect();
    let record = Builder::new().int64s("input_ids", &ids).int64s("word_starts", &starts).finish();
    move |key, slot| {
        model.begin_batch(key);
        model.push(slot, &record, &mut [0; 2]).unwrap();
        model.compute(&mut backend, &mut &weights, &arena, 0..1, None).unwrap();
        std::mem::take(&mut seen.0.lock().unwrap())
    }
}

/// Of the predictions that show the mask, their own token, and another.
#[track_caller]
fn assert_shares(predictions: &[(usize, usize)], expected: [f64; 3]) {
    let mut counts = [0.0; 3];
    for &(shown, label) in predictions {
        assert!(shown >= MASK, "a special token was drawn");
        counts[if shown == MASK { 0 } else { 1 + usize::from(shown != label) }] += 1.0;
    }
    for (count, share) in counts.into_iter().zip(expected) {
        assert!((count / predictions.len() as f64 - share).abs() < 0.025, "{counts:?}");
    }
}

#[test]
fn training_masks_follow_the_step_and_slot_and_evaluation_masks_the_record() {
    let mut masks = masker("roberta", json!({}), format(WORDS, 0.15), true);
    let first = masks(Some(1), 0);
    assert!(first != masks(Some(2), 0) && first != masks(Some(1), 1));
    assert_eq!(first, masks(Some(1), 0));
    let fixed = masks(None, 0);
    assert_ne!(fixed, masks(Some(7), 0));
    assert_eq!(fixed, masks(None, 3));
}

#[test]
fn googles_rules_round_the_quota_to_even_and_spread_it_over_the_text() {
    // 42 · 0.25 is 10.5.
    let mut masks = masker("bert", json!({}), format(WORDS, 0.25), true);
    let all: Vec<_> = (0..400).flat_map(|step| masks(Some(step), 0)).collect();
    assert_eq!(all.len(), 400 * 10);
    assert_shares(&all, [0.8, 0.1, 0.1]);
    for word in 5..45 {
        let count = all.iter().filter(|(_, label)| *label == word).count();
        assert!((65..135).contains(&count), "{word} was masked {count} times");
    }
    assert_eq!(masker("bert", json!({}), format(WORDS, 0.9), true)(None, 0).len(), 20);
    assert_eq!(masker("bert", json!({}), format(WORDS, 0.001), true)(None, 0).len(), 1);
}

#[test]
fn whole_words_are_masked_together_or_not_at_all() {
    let masking =
        Some(MaskingSettings { probability: 0.17, max_predictions: 20, whole_word: true });
    let mut masks =
        masker("roberta", json!({}), TokenFormat { masking, ..format(WORDS, 0.0) }, true);
    for step in 0..50 {
        let labels: Vec<_> = masks(Some(step), 0).into_iter().map(|(_, label)| label).collect();
        // The quota is 7, which a fourth word would overflow.
        assert_eq!(labels.len(), 6);
        assert!(labels.chunks(2).all(|word| word[0] % 2 == 1 && word[1] == word[0] + 1));
    }
}

#[test]
fn uni_cores_rules_round_at_random_and_spare_both_ends() {
    let rates = json!({"mask_prob": 0.2, "leave_unmasked_prob": 0.3, "random_token_prob": 0.2});
    let mut masks = masker("unicore_bert", rates, format(WORDS, 0.01), false);
    let records: Vec<_> = (0..500).map(|step| masks(Some(step), 0)).collect();
    // 0.2 · (41 − 2) is 7.8.
    assert!(records.iter().all(|record| (7..=8).contains(&record.len())));
    let all = records.concat();
    assert!((all.len() as f64 / 500.0 - 7.8).abs() < 0.06);
    assert_shares(&all, [0.5, 0.3, 0.2]);
    let labels = all.iter().map(|&(_, label)| label);
    assert_eq!((labels.clone().min(), labels.max()), (Some(5), Some(43)));
}

#[test]
fn a_stored_job_draws_the_masks_that_it_always_did() {
    let stored: Value = serde_json::from_str(include_str!("../fixtures/masks.json")).unwrap();
    let tokens = serde_json::from_value(stored["tokens"].clone()).unwrap();
    for name in ["roberta", "unicore_bert"] {
        let mut masks = masker(name, json!({}), tokens, true);
        for (case, (key, slot)) in [(1, 0), (2, 5)].into_iter().enumerate() {
            assert_eq!(json!([key, slot, masks(Some(key), slot)]), stored[name][case]);
        }
    }
}
