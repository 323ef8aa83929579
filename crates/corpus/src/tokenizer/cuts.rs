//! Places in a text, such as the starts of its sentences, and how many tokens start before each.

/// The places that tokenizing has not yet passed. `counts` gets the number of ids so far for each
/// that it passes.
pub struct Cuts<'a> {
    /// Ascending byte offsets, which need not be those of characters.
    pub ahead: &'a [usize],
    pub counts: &'a mut Vec<usize>,
}

impl Cuts<'_> {
    pub fn next(&self) -> usize {
        self.ahead.first().copied().unwrap_or(usize::MAX)
    }

    /// Notes that the token with this index starts at `offset`.
    #[inline]
    pub fn pass(&mut self, offset: usize, index: usize) {
        while self.ahead.first().is_some_and(|&cut| cut <= offset) {
            self.ahead = &self.ahead[1..];
            self.counts.push(index);
        }
    }

    /// Takes the places before `end`, for a caller that changes the text up to there.
    pub fn take_before(&mut self, end: usize) -> &[usize] {
        let taken;
        (taken, self.ahead) = self.ahead.split_at(self.ahead.partition_point(|&cut| cut < end));
        taken
    }
}
