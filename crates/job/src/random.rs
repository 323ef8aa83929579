//! Counter-based random numbers. Data order, initial weights and dropout are all derived from
//! these two functions, so they are part of the stored formats and never change.

/// SplitMix64's output function: a bijection in which every input bit affects every output bit.
#[inline]
pub const fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Number `counter` of the SplitMix64 stream that starts at `key`. It serves as a key in turn.
#[inline]
pub const fn derive(key: u64, counter: u64) -> u64 {
    mix(key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn matches_the_published_splitmix64_stream() {
        let stream: Vec<u64> = (0..3).map(|counter| super::derive(1234567, counter)).collect();
        assert_eq!(stream, [6457827717110365317, 3203168211198807973, 9817491932198370423]);
    }
}
