//! A job's evaluations, as one curve for each set of data and each source in it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use crate::log_reader::Summary;

/// Of a longer curve, the page gets every second point, or every third, and so on.
const MAX_POINTS: usize = 4096;
/// One more drops the oldest.
const MAX_CURVES: usize = 256;

#[derive(Deserialize)]
pub struct Line {
    step: u64,
    loss: Option<f64>,
    #[serde(default)]
    coverage: Coverage,
    #[serde(default)]
    sources: BTreeMap<String, Scores>,
    #[serde(default)]
    data_digest: String,
}

#[derive(Deserialize)]
struct Scores {
    loss: Option<f64>,
    #[serde(default)]
    coverage: Coverage,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Coverage {
    training_data: Option<bool>,
}

#[derive(Serialize)]
struct Curve {
    /// Losses on different data cannot be compared, so they are never joined.
    data_digest: String,
    source: Option<String>,
    /// `None` if that is not known.
    has_training_data: Option<bool>,
    /// By step. A step that is evaluated again keeps the later loss.
    #[serde(serialize_with = "thinned")]
    points: BTreeMap<u64, Option<f64>>,
}

fn thinned<S: Serializer>(points: &BTreeMap<u64, Option<f64>>, to: S) -> Result<S::Ok, S::Error> {
    let stride = points.len().div_ceil(MAX_POINTS).max(1);
    let to_keep_the_last = points.len().saturating_sub(1) % stride;
    to.collect_seq(points.iter().skip(to_keep_the_last).step_by(stride))
}

#[derive(Default, Serialize)]
pub struct Evaluations {
    curves: Vec<Curve>,
    #[serde(skip)]
    pub newest_loss: Option<f64>,
}

impl Summary for Evaluations {
    type Line = Line;

    fn push(&mut self, Line { step, loss, coverage, sources, data_digest }: Line, _: u64) -> bool {
        self.newest_loss = loss;
        let sources = sources.into_iter().map(|(name, scores)| (Some(name), scores));
        for (source, scores) in [(None, Scores { loss, coverage })].into_iter().chain(sources) {
            let is_its = |it: &&mut Curve| it.data_digest == data_digest && it.source == source;
            match self.curves.iter_mut().find(is_its) {
                Some(curve) => _ = curve.points.insert(step, scores.loss),
                None => self.curves.push(Curve {
                    data_digest: data_digest.clone(),
                    source,
                    has_training_data: scores.coverage.training_data,
                    points: [(step, scores.loss)].into(),
                }),
            }
        }
        self.curves.drain(..self.curves.len().saturating_sub(MAX_CURVES));
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_data_has_its_own_curve_and_a_long_one_keeps_its_end() {
        let mut all = Evaluations::default();
        for (step, digest) in (1..=10_001).map(|step| (step, "a")).chain([(7, "b")]) {
            let line = json!({"step": step, "loss": 0.5, "data_digest": digest});
            assert!(all.push(serde_json::from_value(line).unwrap(), 0));
        }
        let curves = &json!(all)["curves"];
        let points = curves[0]["points"].as_array().unwrap();
        assert_eq!((points.len(), &points[3333]), (3334, &json!([10_001, 0.5])));
        assert_eq!(curves[1]["points"], json!([[7, 0.5]]));
    }
}
