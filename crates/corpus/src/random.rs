//! Random draws made as Python's `random` module makes them, since Google's records depend on it.

pub trait Random {
    fn word(&mut self) -> u32;

    /// `random()`: uniform in [0, 1).
    fn unit(&mut self) -> f64 {
        let (high, low) = (u64::from(self.word() >> 5), u64::from(self.word() >> 6));
        (high << 26 | low) as f64 / (1u64 << 53) as f64
    }

    /// `randrange(count)`. It draws even when `count` is 1.
    fn below(&mut self, count: usize) -> usize {
        let count = u32::try_from(count).expect("memory runs out before 2^32 items");
        loop {
            let candidate = self.word() >> count.leading_zeros();
            if candidate < count {
                return candidate as usize;
            }
        }
    }

    /// `randint(low, high)`: both ends included.
    fn between(&mut self, low: usize, high: usize) -> usize {
        low + self.below(high - low + 1)
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.below(last + 1));
        }
    }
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
}

const WORDS: usize = 624;

/// MT19937, seeded as `random.Random(seed)` seeds it.
pub struct MersenneTwister {
    state: [u32; WORDS],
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
        Self { state, used: WORDS }
    }

    fn twist(&mut self) {
        for place in 0..WORDS {
            let joined = self.state[place] & 1 << 31 | self.state[(place + 1) % WORDS] & !(1 << 31);
            let odd = if joined & 1 == 1 { 0x9908_b0df } else { 0 };
            self.state[place] = self.state[(place + 397) % WORDS] ^ joined >> 1 ^ odd;
        }
        self.used = 0;
    }
}

impl Random for MersenneTwister {
    fn word(&mut self) -> u32 {
        if self.used == WORDS {
            self.twist();
        }
        let mut word = self.state[self.used];
        self.used += 1;
        word ^= word >> 11;
        word ^= word << 7 & 0x9d2c_5680;
        word ^= word << 15 & 0xefc6_0000;
        word ^ word >> 18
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
