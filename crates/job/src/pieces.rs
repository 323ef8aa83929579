//! Sharded state is cut into pieces, whose borders depend on the model and its optimizer alone.

use serde::{Deserialize, Serialize};

/// What is sharded, by the stages of ZeRO.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub enum ZeroStage {
    /// Stage 0.
    #[default]
    Unsharded,
    /// Stage 1: the master weights and the optimizer's state.
    Optimizer,
    /// Stage 3: the working weights and the gradients too.
    Full,
}

impl ZeroStage {
    /// From the least sharding to the most.
    pub const ALL: [Self; 3] = [Self::Unsharded, Self::Optimizer, Self::Full];

    pub fn is_unsharded(&self) -> bool {
        *self == Self::Unsharded
    }
}

impl From<ZeroStage> for u8 {
    fn from(stage: ZeroStage) -> Self {
        match stage {
            ZeroStage::Unsharded => 0,
            ZeroStage::Optimizer => 1,
            ZeroStage::Full => 3,
        }
    }
}

impl TryFrom<u8> for ZeroStage {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        let stage = Self::ALL.into_iter().find(|&stage| u8::from(stage) == number);
        stage.ok_or(format!("there is no stage {number}"))
    }
}

/// Some of a state's pieces. State that is not sharded counts as one piece.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PieceSet {
    /// How many pieces the whole state has.
    count: usize,
    /// A bit for each. Words that are missing count as zero.
    words: Vec<u64>,
}

impl PieceSet {
    pub fn from_words(count: usize, words: Vec<u64>) -> Self {
        Self { count, words }
    }

    pub fn from_fn(count: usize, mut has: impl FnMut(usize) -> bool) -> Self {
        let mut words = vec![0; count.div_ceil(64)];
        (0..count).filter(|&piece| has(piece)).for_each(|it| words[it / 64] |= 1 << (it % 64));
        Self { count, words }
    }

    pub fn none(count: usize) -> Self {
        Self::from_fn(count, |_| false)
    }

    /// The state of a job that is not sharded.
    pub fn whole() -> Self {
        Self::from_fn(1, |_| true)
    }

    pub fn is_sharded(&self) -> bool {
        self.count > 1
    }

    /// `None` if there are no `sets`.
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut sets = sets.into_iter();
        let mut all = sets.next()?.clone();
        sets.for_each(|set| all.add(set));
        Some(all)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn contains(&self, piece: usize) -> bool {
        piece < self.count
            && self.words.get(piece / 64).is_some_and(|it| it >> (piece % 64) & 1 == 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        (0..self.count.min(64 * self.words.len())).filter(|&piece| self.contains(piece))
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    pub fn is_all(&self) -> bool {
        (0..self.count).all(|piece| self.contains(piece))
    }

    /// Pieces of a state that was cut in another way are other pieces, and are left out.
    pub fn add(&mut self, other: &Self) {
        if self.count == other.count {
            self.words.resize(self.words.len().max(other.words.len()), 0);
            self.words.iter_mut().zip(&other.words).for_each(|(own, theirs)| *own |= theirs);
        }
    }
}

/// Shares out the pieces that are not `done` among those who have them, each piece to one and about
/// equally many to each. Those who get none are left out.
pub fn divide_pieces<T: Copy>(
    holders: &[(T, PieceSet)],
    done: Option<&PieceSet>,
) -> Vec<(T, PieceSet)> {
    let count = holders.first().map_or(0, |(_, pieces)| pieces.count);
    let mut shares = vec![Vec::new(); holders.len()];
    for piece in (0..count).filter(|&piece| done.is_none_or(|done| !done.contains(piece))) {
        let able = (0..holders.len()).filter(|&at| holders[at].1.contains(piece));
        if let Some(at) = able.min_by_key(|&at| shares[at].len()) {
            shares[at].push(piece);
        }
    }
    let given = holders.iter().zip(shares).filter(|(_, share)| !share.is_empty());
    given
        .map(|((id, _), share)| {
            (*id, PieceSet::from_fn(count, |piece| share.binary_search(&piece).is_ok()))
        })
        .collect()
}

#[test]
fn each_missing_piece_goes_to_one_that_has_it() {
    let set = |pieces: &[usize]| PieceSet::from_fn(70, |piece| pieces.contains(&piece));
    let holders = [('a', set(&[0, 1, 2, 69])), ('b', set(&[1, 2, 5])), ('c', set(&[5]))];
    let shares = divide_pieces(&holders, Some(&set(&[5])));
    assert_eq!(shares, [('a', set(&[0, 2, 69])), ('b', set(&[1]))]);
    let mut all = PieceSet::from_fn(70, |piece| piece != 69);
    all.add(&PieceSet::from_fn(71, |_| true));
    assert!(!all.is_all());
    all.add(&holders[0].1);
    assert!(all.is_all());
}
