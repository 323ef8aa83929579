//! Random draws made as Python's `random` module makes them, since Google's records depend on it.

pub trait Random {
    fn word(&mut self) -> u32;

    /// `random()`: uniform in [0, 1).
    fn unit(&mut self) -> f64 {
        let (high, low) = (u64::from(self.word() >> 5), u64::from(self.word() >> 6));
        (high << 26 | low) as f64 / (1u64 << 53) as f64
    }

    /// `random() < 0.5`.
    fn coin(&mut self) -> bool;

    /// A number from 0 up to `count`.
    fn below(&mut self, count: usize) -> usize;

    /// `randint(low, high)`: both ends included.
    fn between(&mut self, low: usize, high: usize) -> usize {
        low + self.below(high - low + 1)
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }

    /// Prepares `items` to be taken in random order by [`draw`](Self::draw), of which there may be
    /// few: a stream that need not be Python's shuffles only as far as they go.
    fn begin_shuffle<T>(&mut self, items: &mut [T]);

    /// The item for `turn`, which counts up from 0.
    fn draw<T: Copy>(&mut self, items: &mut [T], turn: usize) -> T;
}

/// A stream that costs nothing to start, so that each document can have its own.
pub struct Keyed {
    key: u64,
    counter: u64,
}

impl Keyed {
    pub fn new(key: u64) -> Self {
        Self { key, counter: 0 }
    }
}

impl Random for Keyed {
    fn word(&mut self) -> u32 {
        self.counter += 1;
        coord_job::random::derive(self.key, self.counter) as u32
    }

    fn unit(&mut self) -> f64 {
        f64::from(self.word()) / (1u64 << 32) as f64
    }

    fn coin(&mut self) -> bool {
        self.word() < 1 << 31
    }

    fn below(&mut self, count: usize) -> usize {
        self.counter += 1;
        ((u128::from(coord_job::random::derive(self.key, self.counter)) * count as u128) >> 64)
            as usize
    }

    fn begin_shuffle<T>(&mut self, _: &mut [T]) {}

    fn draw<T: Copy>(&mut self, items: &mut [T], turn: usize) -> T {
        items.swap(turn, turn + self.below(items.len() - turn));
        items[turn]
    }
}

const WORDS: usize = 624;

/// MT19937, seeded as `random.Random(seed)` seeds it.
pub struct MersenneTwister {
    state: [u32; WORDS],
    /// The words of `state` as they are handed out.
    tempered: [u32; WORDS],
    used: usize,
}

impl MersenneTwister {
    pub fn new(seed: u64) -> Self {
        let halves = [seed as u32, (seed >> 32) as u32];
        let key = if halves[1] == 0 { &halves[..1] } else { &halves[..] };
        let spread = |word: u32, factor: u32| (word ^ word >> 30).wrapping_mul(factor);
        let mut state = [19_650_218; WORDS];
        for place in 1..WORDS {
            state[place] = spread(state[place - 1], 1_812_433_253).wrapping_add(place as u32);
        }
        for (round, place) in (1..WORDS).cycle().take(2 * WORDS - 1).enumerate() {
            state[place] = if round < WORDS {
                let part = round % key.len();
                (state[place] ^ spread(state[place - 1], 1_664_525))
                    .wrapping_add(key[part])
                    .wrapping_add(part as u32)
            } else {
                (state[place] ^ spread(state[place - 1], 1_566_083_941)).wrapping_sub(place as u32)
            };
            if place == WORDS - 1 {
                state[0] = state[place];
            }
        }
        state[0] = 1 << 31;
        Self { state, tempered: [0; WORDS], used: WORDS }
    }

    /// In three parts without wrapping indices, so that it vectorizes.
    #[inline(never)]
    fn twist(&mut self) {
        const REACH: usize = 397;
        let next = |own: u32, neighbour: u32, far: u32| {
            let joined = own & 1 << 31 | neighbour & !(1 << 31);
            far ^ joined >> 1 ^ (joined & 1).wrapping_neg() & 0x9908_b0df
        };
        let state = &mut self.state;
        for place in 0..WORDS - REACH {
            state[place] = next(state[place], state[place + 1], state[place + REACH]);
        }
        for place in WORDS - REACH..WORDS - 1 {
            state[place] = next(state[place], state[place + 1], state[place + REACH - WORDS]);
        }
        state[WORDS - 1] = next(state[WORDS - 1], state[0], state[REACH - 1]);
        for (tempered, &(mut word)) in self.tempered.iter_mut().zip(&self.state) {
            word ^= word >> 11;
            word ^= word << 7 & 0x9d2c_5680;
            word ^= word << 15 & 0xefc6_0000;
            *tempered = word ^ word >> 18;
        }
        self.used = 0;
    }
}

/// How far a word is shifted to give a candidate below `count`.
fn spare_bits(count: usize) -> u32 {
    u32::try_from(count).expect("memory runs out before 2^32 items").leading_zeros()
}

impl Random for MersenneTwister {
    #[inline]
    fn word(&mut self) -> u32 {
        if self.used >= WORDS {
            self.twist();
        }
        self.used += 1;
        self.tempered[self.used - 1]
    }

    #[inline]
    fn coin(&mut self) -> bool {
        let (high, _) = (self.word(), self.word());
        high < 1 << 31
    }

    /// `randrange(count)`. It draws even when `count` is 1.
    fn below(&mut self, count: usize) -> usize {
        loop {
            let candidate = (self.word() >> spare_bits(count)) as usize;
            if candidate < count {
                return candidate;
            }
        }
    }

    /// The same draws as by `below`, but a rejected one swaps an item with itself: a branch on it
    /// would be mispredicted every fourth time, and this is where Google's order spends most.
    fn shuffle<T>(&mut self, items: &mut [T]) {
        let mut count = items.len();
        while count > 1 {
            let shift = spare_bits(count);
            let least = 1 << (31 - shift);
            let mut step = |word: u32, count: &mut usize| {
                let candidate = (word >> shift) as usize;
                items.swap(*count - 1, candidate.min(*count - 1));
                *count -= usize::from(candidate < *count);
            };
            // Four words are read at once, ahead of the writes whose places depend on them.
            while count >= least + 3
                && let Some(&words) = self.tempered[self.used..].first_chunk::<4>()
            {
                self.used += 4;
                words.into_iter().for_each(|word| step(word, &mut count));
            }
            while count >= least && (count < least + 3 || self.used + 4 > WORDS) {
                step(self.word(), &mut count);
            }
        }
    }

    fn begin_shuffle<T>(&mut self, items: &mut [T]) {
        self.shuffle(items);
    }

    fn draw<T: Copy>(&mut self, items: &mut [T], turn: usize) -> T {
        items[turn]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_what_python_draws() {
        let mut random = MersenneTwister::new(12345);
        assert_eq!(random.unit(), 0.41661987254534116);
        assert_eq!((random.between(0, 0), random.between(2, 125)), (0, 106));
        let mut items = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9];
        random.shuffle(&mut items);
        assert_eq!(items, [6, 0, 8, 1, 7, 9, 2, 3, 5, 4]);
    }
}
