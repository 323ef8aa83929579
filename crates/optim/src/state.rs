//! The one description of an optimizer's state. It takes no memory on a device.

use std::collections::BTreeSet;

use coord_job::Algorithm;
use coord_model::{Layout, StoredTensor};

use crate::groups::rule_of;

/// One named kind of state, such as Adam's first moment, in a flat buffer of `f32`. That buffer is
/// laid out as the weights are, with the parameters that have no such state cut out.
pub struct StateLayout {
    pub name: &'static str,
    /// One for each parameter that has this state, as checkpoints store them.
    pub tensors: Vec<StoredTensor>,
    /// Elements in the buffer.
    pub len: usize,
}

/// All the state that `algorithm` keeps for a model, in the order of the names.
pub fn state_layouts(algorithm: Algorithm, model: &Layout) -> Vec<StateLayout> {
    let names_of = |tensor: &StoredTensor| rule_of(algorithm, tensor).state;
    let names: BTreeSet<_> = model.tensors().iter().flat_map(names_of).copied().collect();
    let layout = |name| StateLayout::new(name, model, |tensor| names_of(tensor).contains(&name));
    names.into_iter().map(layout).collect()
}

/// The size of that state in a checkpoint, which has no gaps between its tensors.
pub fn stored_bytes(algorithm: Algorithm, model: &Layout) -> u64 {
    let tensors = state_layouts(algorithm, model).into_iter().flat_map(|state| state.tensors);
    tensors.map(|tensor| (tensor.range.len() * size_of::<f32>()) as u64).sum()
}

impl StateLayout {
    fn new(name: &'static str, model: &Layout, covers: impl Fn(&StoredTensor) -> bool) -> Self {
        let all = model.tensors();
        let mut in_memory: Vec<_> = (0..all.len()).collect();
        in_memory.sort_by_key(|&index| all[index].range.start);
        // A tensor takes along the gap that follows it, so that neighbours stay as far apart.
        let ends = in_memory.iter().skip(1).map(|&next| all[next].range.start);
        let mut tensors = vec![None; all.len()];
        let mut len = 0;
        for (&index, end) in in_memory.iter().zip(ends.chain([model.buffer_len()])) {
            let tensor = &all[index];
            if covers(tensor) {
                let name = format!("{name}.{}", tensor.name);
                let range = len..len + tensor.range.len();
                tensors[index] = Some(StoredTensor { name, range, ..tensor.clone() });
                len += end - tensor.range.start;
            }
        }
        Self { name, tensors: tensors.into_iter().flatten().collect(), len }
    }

    pub fn bytes(&self) -> u64 {
        (self.len * size_of::<f32>()) as u64
    }

    /// Where the state of a parameter starts in the buffer.
    pub(crate) fn start_of(&self, parameter: &StoredTensor) -> Option<usize> {
        let name = format!("{}.{}", self.name, parameter.name);
        self.tensors.iter().find(|tensor| tensor.name == name).map(|tensor| tensor.range.start)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::groups::tests::layout;

    fn ranges(state: &StateLayout) -> Vec<(&str, Range<usize>)> {
        state.tensors.iter().map(|tensor| (&tensor.name[..], tensor.range.clone())).collect()
    }

    #[test]
    fn adams_moments_lie_as_the_weights_do() {
        let states = state_layouts(Algorithm::GoogleAdam, &layout());
        assert!(states.iter().map(|it| (it.name, it.bytes())).eq([("m", 192), ("v", 192)]));
        let expected =
            [("v.table", 16..22), ("v.query", 0..4), ("v.key", 4..8), ("v.gain", 32..35)];
        assert_eq!(ranges(&states[1]), expected);
        assert_eq!(stored_bytes(Algorithm::GoogleAdam, &layout()), 2 * (6 + 4 + 4 + 3) * 4);
    }

    #[test]
    fn state_takes_no_memory_for_the_parameters_that_lack_it() {
        let state = StateLayout::new("s", &layout(), |tensor| tensor.name != "table");
        assert_eq!(ranges(&state), [("s.query", 0..4), ("s.key", 4..8), ("s.gain", 16..19)]);
        assert_eq!(state.len, 32);
    }
}
