//! Fills whole slots in the faster of two ways, which write the same bytes. Ordinary stores win if
//! the two ranks' cores share a cache. If not, each line must first be taken from the reader's
//! cache, and stores that go straight to memory win. Ranks move between cores, so it keeps trying.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

/// One copy in this many is made in the way that was slower.
const TRIAL_INTERVAL: u32 = 16;
const WAYS: [Way; 2] = [|from, to| to.copy_from_slice(from), copy_past_caches];

type Way = fn(&[u8], &mut [u8]);

#[derive(Default)]
pub struct Copier {
    /// What each way took when it was last used.
    took: [Duration; 2],
    since_trial: u32,
}

impl Copier {
    /// Every call is for the same length.
    pub fn copy(&mut self, from: &[u8], to: &mut [u8]) {
        self.since_trial = (self.since_trial + 1) % TRIAL_INTERVAL;
        // Reading from memory costs the other rank more, so a narrow win is none.
        let is_far = self.took[1] * 3 < self.took[0] * 2;
        let way = usize::from(is_far != (self.since_trial == 0));
        let started = Instant::now();
        WAYS[way](from, to);
        self.took[way] = started.elapsed();
    }
}

#[cfg(target_arch = "x86_64")]
fn copy_past_caches(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    let Ok(vectors) = bytemuck::try_cast_slice_mut::<_, __m128i>(to) else {
        return to.copy_from_slice(from);
    };
    // SAFETY: every x86-64 processor has SSE2, each store goes through a reference, and the fence
    // follows them before anything else touches that memory.
    unsafe {
        for (vector, &bytes) in vectors.iter_mut().zip(from.as_chunks::<16>().0) {
            _mm_stream_si128(vector, bytemuck::cast(bytes));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn copy_past_caches(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}
