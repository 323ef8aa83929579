//! Which rule updates each parameter, and which parameters decay.

use std::ops::Range;

use coord_job::{Algorithm, OptimizerSpec};
use coord_model::{Layout, StoredTensor};

use crate::rule::{Rule, Takes};
use crate::{adam, muon};

/// An algorithm may give different rules to different tensors.
pub(crate) fn rule_of(algorithm: Algorithm, tensor: &StoredTensor) -> &'static Rule {
    match algorithm {
        Algorithm::GoogleAdam => &adam::GOOGLE_ADAM,
        Algorithm::UniCoreAdam => &adam::UNI_CORE_ADAM,
        Algorithm::Lamb => &adam::LAMB,
        Algorithm::Muon if tensor.is_hidden_matrix => &muon::MUON,
        Algorithm::AdamW | Algorithm::Muon => &adam::ADAMW,
    }
}

/// Whether each element of `tensor` is updated alone, so that several ranks can share the work.
pub fn is_elementwise(algorithm: Algorithm, tensor: &StoredTensor) -> bool {
    matches!(rule_of(algorithm, tensor).takes, Takes::Neighbours)
}

/// What the parameters of a group have in common.
#[derive(Clone, Copy)]
pub(crate) struct ParameterGroup {
    pub rule: &'static Rule,
    pub decays: bool,
}

/// The part of a group that one call of its rule updates.
pub(crate) struct Span<'a> {
    pub group: ParameterGroup,
    /// Within the flat buffers of the weights.
    pub range: Range<usize>,
    /// In their order in memory.
    pub tensors: Vec<&'a StoredTensor>,
}

impl Span<'_> {
    fn has_room_for(
        &self,
        group: ParameterGroup,
        tensor: &StoredTensor,
        is_next: bool,
        is_batched: bool,
    ) -> bool {
        let first = self.tensors[0];
        let ParameterGroup { rule, decays } = self.group;
        let is_taken = match rule.takes {
            Takes::Neighbours => is_next,
            Takes::One => false,
            Takes::Batch(most) => {
                (&first.shape, first.transposed) == (&tensor.shape, tensor.transposed)
                    && self.tensors.len() < most(first, is_batched)
            }
        };
        std::ptr::eq(rule, group.rule) && decays == group.decays && is_taken
    }
}

pub(crate) fn spans<'a>(
    spec: &OptimizerSpec,
    layout: &'a Layout,
    is_batched: bool,
) -> Vec<Span<'a>> {
    let is_spared = |name: &str| spec.no_decay_names.iter().any(|part| name.contains(part));
    let mut tensors: Vec<_> = layout.tensors().iter().collect();
    tensors.sort_by_key(|tensor| tensor.range.start);
    let mut spans: Vec<Span<'_>> = Vec::new();
    let mut end = 0;
    for tensor in tensors {
        let decays = tensor.range.start < layout.decayed_len() && !is_spared(&tensor.name);
        let group = ParameterGroup { rule: rule_of(spec.algorithm, tensor), decays };
        match spans
            .iter_mut()
            .find(|it| it.has_room_for(group, tensor, it.range.end == end, is_batched))
        {
            Some(span) => {
                span.range.end = tensor.range.end;
                span.tensors.push(tensor);
            }
            None => spans.push(Span { group, range: tensor.range.clone(), tensors: vec![tensor] }),
        }
        end = tensor.range.end;
    }
    spans
}

#[cfg(test)]
pub(crate) mod tests {
    use coord_model::{Declaration, Init};

    use super::*;

    pub fn layout() -> Layout {
        let declare = |names: &[&str], shape: &[usize]| {
            let names = names.iter().map(|&name| name.into()).collect();
            Declaration::new(names, shape, Init::Constant(0.0))
        };
        Layout::new(&[
            declare(&["table"], &[2, 3]),
            declare(&["query", "key"], &[2, 2]),
            declare(&["gain"], &[3]),
        ])
    }

    #[test]
    fn adam_takes_runs_of_tensors_and_lamb_each_part_of_a_fused_matrix() {
        let found = |spec: &OptimizerSpec| -> Vec<_> {
            spans(spec, &layout(), true).into_iter().map(|it| (it.range, it.group.decays)).collect()
        };
        let mut adam = OptimizerSpec::google(1.0, 0);
        assert_eq!(found(&adam), [(0..22, true), (32..35, false)]);
        adam.no_decay_names = vec!["tab".into()];
        assert_eq!(found(&adam), [(0..8, true), (16..35, false)]);
        let lamb = found(&OptimizerSpec::nvidia_lamb(1.0, 0));
        assert_eq!(lamb, [(0..4, true), (4..8, true), (16..22, true), (32..35, false)]);
    }

    #[test]
    fn muon_takes_matrices_of_one_shape_and_decay_together_while_their_scratch_is_small() {
        let matrix = |name: &str, shape: &[usize]| Declaration {
            is_hidden_matrix: true,
            ..Declaration::new(vec![name.into()], shape, Init::Constant(0.0))
        };
        // Each of these needs 16M elements of scratch, and a batch has 32M.
        let large = [2048, 2048];
        let layout = Layout::new(&[
            matrix("g", &large),
            matrix("spared", &[2, 3]),
            matrix("f", &[2, 3]),
            matrix("e", &large),
            Declaration::new(vec!["table".into()], &[2, 3], Init::Constant(0.0)),
            Declaration { transposed: true, ..matrix("turned", &[3, 2]) },
            matrix("c", &[3, 5]),
            matrix("b", &[2, 3]),
            matrix("a", &large),
        ]);
        let spec = OptimizerSpec {
            algorithm: Algorithm::Muon,
            no_decay_names: vec!["spared".into()],
            ..OptimizerSpec::google(1.0, 0)
        };
        let names =
            |span: &Span<'_>| Vec::from_iter(span.tensors.iter().map(|it| &*it.name)).join(" ");
        let found =
            |is_batched| Vec::from_iter(spans(&spec, &layout, is_batched).iter().map(names));
        assert_eq!(found(true), ["a e", "b f", "c", "turned", "table", "spared", "g"]);
        assert_eq!(muon::scratch_len(Algorithm::Muon, &layout, true), 32 << 20);
        assert_eq!(found(false), ["a", "b", "c", "turned", "table", "e", "f", "spared", "g"]);
        assert_eq!(muon::scratch_len(Algorithm::Muon, &layout, false), 16 << 20);
    }
}
