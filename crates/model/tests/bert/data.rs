use coord_job::{FeatureKind, FeatureSummary};
use coord_records::example::Builder;
use serde_json::json;

use crate::rig::{Example, Rig, assert_refused, features, task_with};

#[test]
fn shards_that_do_not_suit_the_model_are_refused_with_both_values() {
    let task = task_with(json!({}));
    task.check_data(&features()).unwrap();
    let check = |name: &str, change: fn(&mut FeatureSummary), words: &[&str]| {
        let mut features = features();
        change(features.get_mut(name).unwrap());
        assert_refused(task.check_data(&features), words);
    };
    check("input_ids", |it| it.max_length = 8, &["8 tokens", "7 positions", "--max_seq_length 7"]);
    check("input_ids", |it| it.max_value = 11, &["id 11", "vocabulary of 11", "at least 12"]);
    check("input_ids", |it| it.min_value = -1, &["-1 in input_ids"]);
    check("input_ids", |it| it.min_length = 0, &["0 values in input_ids"]);
    check("masked_lm_ids", |it| it.max_value = 40, &["id 40", "vocabulary of 11"]);
    check("segment_ids", |it| it.max_value = 2, &["2 in segment_ids", "type_vocab_size"]);
    check("input_mask", |it| it.min_length = 4, &["4 to 6 values in input_mask", "6 in input_ids"]);
    check("masked_lm_positions", |it| it.max_value = 6, &["6 in masked_lm_positions", "is 5"]);
    check("masked_lm_weights", |it| it.kind = FeatureKind::Int64, &["Int64", "Float"]);
    check("next_sentence_labels", |it| it.max_value = 2, &["2 in next_sentence_labels", "is 1"]);
    check("next_sentence_labels", |it| it.max_length = 2, &["1 to 2 values in next_sentence"]);
    let mut lacking = features();
    lacking.remove("segment_ids");
    assert_refused(task.check_data(&lacking), &["lack segment_ids", "shard-tool create"]);
}

#[test]
fn a_record_that_would_index_out_of_bounds_is_an_error() {
    let mut model = task_with(json!({})).network(&features(), 1, false).unwrap();
    let mut message = |record: &[u8]| {
        model.begin_batch(None);
        format!("{:#}", model.push(0, record, &mut [0; 2]).unwrap_err())
    };
    let mut check = |change: fn(&mut Example), expected: &str| {
        let mut example = Example::default();
        change(&mut example);
        let message = message(&example.encode());
        assert!(message.contains(expected), "{message}");
    };
    check(|it| it.ids[1] = 11, "input_ids holds 11");
    check(|it| it.ids[1] = (1 << 32) + 1, "input_ids holds 4294967297");
    check(|it| it.ids.push(0), "input_ids has 7 values");
    check(|it| it.segments[1] = -1, "segment_ids holds -1");
    check(|it| it.segments.truncate(5), "segment_ids has 5 values");
    check(|it| it.mask[1] = 2, "input_mask holds 2");
    check(|it| it.mask.fill(0), "input_mask must begin with 1");
    check(|it| it.positions[0] = 5, "masked_lm_positions holds 5");
    check(|it| it.positions.push(1), "masked_lm_positions has 4 values");
    check(|it| it.labels[0] = 11, "masked_lm_ids holds 11");
    check(|it| it.weights[0] = f32::NAN, "masked_lm_weights holds NaN");
    check(|it| it.next_sentence[0] = 2, "next_sentence_labels holds 2");
    check(|it| it.next_sentence.clear(), "next_sentence_labels has 0 values");
    assert!(message(&Builder::new().int64s("input_ids", &[1]).finish()).contains("lacks"));
    assert!(message(&Builder::new().floats("input_ids", &[1.0]).finish()).contains("Float"));
}

#[test]
fn padding_does_not_reach_the_loss() {
    let loss = |example| Rig::new(task_with(json!({})), &[example]).train(0..1);
    let mut other_padding = Example::default();
    other_padding.ids[5] = 9;
    other_padding.labels[2] = 4;
    assert_eq!(loss(other_padding.clone()), loss(Example::default()));
    other_padding.mask[5] = 1;
    assert_ne!(loss(other_padding), loss(Example::default()));
}
