use anyhow::Result;
use coord_model::api::*;
use coord_model::{Choices, Registry};
use serde_json::json;

use crate::rig::{self, Rig, assert_refused, features, record};

/// `tanh(parameter · input)`. The first field is the factor by which its input's gradient is
/// wrong, and the second says whether it overwrites the parameters' gradients.
struct Squash(f32, bool);

impl Layer for Squash {
    fn parameter_count(&self, width: usize) -> usize {
        width
    }

    fn initial_value(&self) -> f32 {
        1.0
    }

    fn forward(&self, gains: &[f32], input: &[f32], output: &mut [f32]) {
        (0..input.len()).for_each(|at| output[at] = (gains[at] * input[at]).tanh());
    }

    fn backward(
        &self,
        gains: &[f32],
        input: &[f32],
        from: &[f32],
        to: &mut [f32],
        sums: &mut [f32],
    ) {
        for at in 0..input.len() {
            let grad = from[at] * (1.0 - (gains[at] * input[at]).tanh().powi(2));
            to[at] = self.0 * grad * gains[at];
            sums[at] = grad * input[at] + if self.1 { 0.0 } else { sums[at] };
        }
    }
}

/// Cross-entropy, with its gradient wrong by a factor.
struct Plain(f32);

impl Loss for Plain {
    fn compute(&self, logits: &[f32], label: usize, grads: &mut [f32]) -> f32 {
        let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
        for (class, grad) in grads.iter_mut().enumerate() {
            *grad = self.0 * (logits[class].exp() / total - f32::from(class == label));
        }
        total.ln() - logits[label]
    }
}

trait Build: Fn(&mut Graph, Table, Value) + Copy + Send + Sync + 'static {}
impl<F: Fn(&mut Graph, Table, Value) + Copy + Send + Sync + 'static> Build for F {}

struct Described<F>(F);

impl<F: Build> Model for Described<F> {
    fn build(&self, graph: &mut Graph) -> Result<()> {
        let words = graph.table("words", 11, 6);
        let positions = graph.table("positions", 7, 6);
        let embedded = graph.embed(&[(words, Index::Token), (positions, Index::Position)]);
        self.0(graph, words, embedded);
        Ok(())
    }
}

fn described(build: impl Build) -> Result<coord_model::Assembly> {
    let mut registry = Registry::builtin();
    registry.add_model("own", move |_| Ok(Described(build)));
    let choices = Choices { task: Some("gpt2".into()), ..Choices::default() };
    rig::task(&registry, json!({"model_type": "own"}), choices)
}

#[test]
fn the_checkers_pass_right_gradients_and_name_wrong_ones() {
    for width in [1, 7, 300] {
        check_layer(&Squash(1.0, false), width).unwrap();
        check_loss(&Plain(1.0), width).unwrap();
    }
    for (result, expected) in [
        (check_layer(&Squash(1.02, false), 7), "input_grad is"),
        (check_layer(&Squash(f32::NAN, false), 7), "input_grad is NaN"),
        (check_layer(&Squash(1.0, true), 7), "parameter_grads"),
        (check_loss(&Plain(0.98), 7), "grads is"),
    ] {
        assert!(result.unwrap_err().to_string().contains(expected));
    }
}

#[test]
fn gradients_meet_where_many_layers_read_one_value() {
    let task = described(|graph, words, embedded| {
        let input = graph.norm("first", embedded);
        let qkv = graph.dense("qkv", &input, 18, Some(Activation::Tanh));
        let both_ways = graph.attention(&qkv, Attention::new(2));
        let causal = graph.attention(&qkv, Attention::new(1).causal().dropout(0.2));
        let causal = graph.dropout(causal, 0.2);
        let squashed = graph.layer("squash", &input, Squash(1.0, false));
        let (normalised, stream) = graph.pre_norm("second", both_ways, 0.1, Some(&input));
        let third = graph.add_norm("third", causal, 0.1, &stream);
        let fourth = graph.add_norm("fourth", squashed, 0.1, &stream);
        let fifth = graph.add_norm("fifth", input, 0.0, &third);
        let sixth = graph.add_norm("sixth", fourth, 0.0, &fifth);
        let output = graph.add_norm("last", normalised, 0.1, &sixth);
        graph.predict("head", &output, words);
    });
    Rig::new(task.unwrap()).assert_gradients();
}

#[test]
fn layers_that_work_in_place_may_border_on_a_recomputable_stretch() {
    let task = || {
        described(|graph, words, mut value| {
            for block in 0..3 {
                let inside = graph.recomputable(|graph| {
                    let dropped = graph.dropout(value, 0.2);
                    graph.layer(&format!("squash{block}"), &dropped, Squash(1.0, false))
                });
                value = graph.norm(&format!("norm{block}"), inside);
            }
            graph.predict("head", &value, words);
        })
    };
    Rig::new(task().unwrap()).assert_recomputes_alike();
    let unmarked = described(|graph, words, input| graph.predict("head", &input, words));
    assert_refused(unmarked.unwrap().network(&features(7), 1, true), &["Graph::recomputable"]);
}

#[test]
fn cross_entropy_written_by_hand_trains_the_built_in_models_alike() {
    let mut registry = Registry::builtin();
    registry.add_loss("plain", |_| Ok(Plain(1.0)));
    for model in ["bert", "gpt2"] {
        let [mut own, mut built_in] = ["plain", "cross_entropy"].map(|loss| {
            let choices = Choices { loss: Some(loss.into()), ..Choices::default() };
            Rig::new(rig::task(&registry, json!({"model_type": model}), choices).unwrap())
        });
        assert!((own.train() / built_in.train() - 1.0).abs() < 1e-6);
        let errors = own.grads().into_iter().zip(built_in.grads()).map(|(a, b)| (a - b).abs());
        let largest = built_in.grads().into_iter().fold(0.0, f32::max);
        assert!(errors.fold(0.0, f32::max) < 1e-5 * largest, "{model}");
    }
}

#[test]
fn a_graph_that_cannot_work_is_refused() {
    let check = |build: fn(&mut Graph, Table, Value), words| {
        assert_refused(described(build), &["\"own\" cannot be built", words])
    };
    check(|_, _, _| {}, "never calls predict");
    check(
        |graph, words, input| [0; 2].iter().for_each(|_| graph.predict("head", &input, words)),
        "twice",
    );
    type Step = fn(&mut Graph, Value) -> Value;
    let cases: [(Step, _); 13] = [
        (|graph, input| graph.recomputable(|graph| graph.recomputable(|_| input)), "nests"),
        (
            |graph, input| {
                let first = graph.recomputable(|graph| graph.dense("first", &input, 6, None));
                graph.recomputable(|graph| graph.dense("second", &first, 6, None))
            },
            "first is recomputable",
        ),
        (|graph, input| graph.dense("words", &input, 6, None), "named words.weight"),
        (|graph, input| graph.dense("wide", &input, 7, None), "rows of 7 and a table of width 6"),
        (|graph, input| graph.dense("empty", &input, 0, None), "empty has no outputs"),
        (|graph, input| graph.attention(&input, Attention::new(4)), "6 columns"),
        (
            |graph, input| graph.attention(&input, Attention::new(3).key_value_heads(2)),
            "cannot share 2",
        ),
        (|graph, input| graph.attention(&input, Attention::new(1).window(Some(0))), "window of 0"),
        (
            |graph, input| {
                let some = graph.predicted_rows(&input);
                graph.attention(&some, Attention::new(1))
            },
            "follows predicted_rows",
        ),
        (
            |graph, input| {
                let rotary = graph.rotary(&[1.0, 0.1], 1.0);
                graph.rotary_attention(input, Attention::new(1), rotary, None)
            },
            "a rotary for heads of 4",
        ),
        (
            |graph, input| graph.linear(&input, Linear::new("odd", 7).gate(Activation::Silu)),
            "7 outputs in half",
        ),
        (|graph, input| graph.dropout(input, 1.0), "dropout rate of 1"),
        (|graph, input| (graph.dense("idle", &input, 6, None), input).1, "idle never reaches"),
    ];
    for (layer, words) in cases {
        let task = described(move |graph, table, input| {
            let output = layer(graph, input);
            graph.predict("head", &output, table);
        });
        assert_refused(task, &[words]);
    }
}

#[test]
fn an_example_that_would_index_out_of_bounds_is_an_error() {
    struct Careless(fn(&mut Example));

    impl Task for Careless {
        fn example(&self, _: &mut Record<'_>, example: &mut Example) -> Result<()> {
            example.push(5);
            self.0(example);
            Ok(())
        }
    }

    let check = |fill: fn(&mut Example), expected: &str| {
        let mut registry = Registry::builtin();
        registry.add_task("bert", move |_| Ok(Careless(fill)));
        let task = rig::task(&registry, json!({}), Choices::default()).unwrap();
        let error = task
            .network(&features(2), 1, false)
            .unwrap()
            .push(0, &record(&[]), &mut [0; 2])
            .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    };
    check(|example| example.push(11), "input_ids holds 11");
    check(|example| (0..2).for_each(|_| example.push(1)), "3 tokens");
    check(|example| (0..3).for_each(|_| example.predict(0, 1)), "3 predictions");
    check(|example| example.predict(1, 1), "index holds 1");
    check(|example| example.predict(0, 11), "label holds 11");
}
