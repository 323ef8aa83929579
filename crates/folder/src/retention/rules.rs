//! Which checkpoints go, as pure functions. Lists of steps are in rising order.

use coord_checkpoint::ExportPrecision;

/// One to go back to, and one in case that is damaged.
const NEWEST_NEVER_THINNED: usize = 2;
/// One part in this many of the disk is left to everything else on it.
const RESERVE_DIVISOR: u64 = 20;
/// For a checkpoint's configuration, manifest and headers, and the ends of its files' last blocks.
const SMALL_FILES_BYTES: u64 = 32 << 10;

/// The steps whose weights are known to be sound.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SoundSteps {
    pub last: u64,
    /// What `last` was each time that the loss diverged.
    pub before_divergences: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Disk {
    pub free: u64,
    pub total: u64,
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub checkpoint: u64,
    /// That of `final/`.
    pub model: u64,
}

impl Sizes {
    /// A checkpoint has the weights in f32, and the optimizer's state.
    pub fn of(
        parameters: u64,
        optimizer_bytes: u64,
        tokenizer_bytes: u64,
        export: ExportPrecision,
    ) -> Self {
        let others = tokenizer_bytes + SMALL_FILES_BYTES;
        Self {
            checkpoint: 4 * parameters + optimizer_bytes + others,
            model: export.bytes() * parameters + others,
        }
    }

    /// For the next checkpoint, for `final/`, and unless it `is_linked`, for the copy that a worker
    /// on the same disk has of the checkpoint.
    pub fn space_to_go_on(self, is_linked: bool) -> u64 {
        (if is_linked { 1 } else { 2 }) * self.checkpoint + self.model
    }
}

/// How many checkpoints a job writes on its way from step `from` to step `to`.
pub fn count_ahead(from: u64, to: u64, interval: u64) -> u64 {
    if from >= to { 0 } else { to.div_ceil(interval) - from / interval }
}

/// The newest of `steps` that is not after `step`.
pub fn newest_up_to(steps: &[u64], step: u64) -> Option<u64> {
    steps.iter().copied().rfind(|&it| it <= step)
}

/// The last sound one, and the last before each divergence.
pub fn spared(steps: &[u64], sound: &SoundSteps) -> Vec<u64> {
    let lasts = sound.before_divergences.iter().chain([&sound.last]);
    lasts.filter_map(|&last| newest_up_to(steps, last)).collect()
}

/// Those that `--keep_checkpoint_max` removes.
pub fn beyond_max(steps: &[u64], keep_max: usize, spared: &[u64]) -> Vec<u64> {
    let older = steps[..steps.len().saturating_sub(keep_max)].iter().copied();
    older.filter(|step| !spared.contains(step)).collect()
}

/// Whether `needed` bytes and the reserve are free. The reserve is never more than the checkpoints
/// take, since a job that has little of a large disk cannot help it.
pub fn has_space(disk: Disk, needed: u64, stored_bytes: u64) -> bool {
    disk.free >= needed + stored_bytes.min(disk.total / RESERVE_DIVISOR)
}

/// How many of the `stored` checkpoints would have to go for the disk to have space.
pub fn excess(disk: Disk, needed: u64, checkpoint_bytes: u64, stored: usize) -> usize {
    let bytes = |count: usize| checkpoint_bytes * count as u64;
    let is_enough = |&removed: &usize| {
        let free = disk.free.saturating_add(bytes(removed));
        has_space(Disk { free, ..disk }, needed, bytes(stored - removed))
    };
    (0..stored).find(is_enough).unwrap_or(stored)
}

/// Up to `count` checkpoints, each the one whose removal leaves the smallest gap.
pub fn thin(steps: &[u64], count: usize, spared: &[u64]) -> Vec<u64> {
    let mut left = steps.to_vec();
    let mut removed = Vec::new();
    while removed.len() < count {
        let cost = |&index: &usize| {
            let before = index.checked_sub(1).map_or(0, |before| left[before]);
            left[index + 1] - before
        };
        let older = 0..left.len().saturating_sub(NEWEST_NEVER_THINNED);
        let cheapest = older.filter(|&index| !spared.contains(&left[index])).min_by_key(cost);
        let Some(index) = cheapest else { break };
        removed.push(left.remove(index));
    }
    removed.sort_unstable();
    removed
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    fn sound(last: u64, before_divergences: &[u64]) -> SoundSteps {
        SoundSteps { last, before_divergences: before_divergences.into() }
    }

    fn beyond_max(steps: &[u64], keep_max: usize, sound: &SoundSteps) -> Vec<u64> {
        super::beyond_max(steps, keep_max, &spared(steps, sound))
    }

    fn thin(steps: &[u64], count: usize, sound: &SoundSteps) -> Vec<u64> {
        super::thin(steps, count, &spared(steps, sound))
    }

    #[test]
    fn the_readmes_job_would_take_1_3_terabytes() {
        let sizes = Sizes::of(110_106_428, 880_851_424, 0, ExportPrecision::Bf16);
        assert_eq!(sizes.model / 1_000_000, 220);
        let total = count_ahead(0, 1_000_000, 1000) * sizes.checkpoint;
        assert_eq!(total / (100 * GB), 13);
        assert_eq!([(0, 5), (3, 5), (4, 4)].map(|(from, to)| count_ahead(from, to, 2)), [3, 2, 0]);
    }

    #[test]
    fn the_maximum_spares_the_last_sound_one_and_those_before_divergences() {
        let steps = [10, 20, 30, 40, 50];
        assert_eq!(beyond_max(&steps, 2, &sound(49, &[])), [10, 20, 30]);
        assert_eq!(beyond_max(&steps, 1, &sound(49, &[])), [10, 20, 30]);
        assert_eq!(beyond_max(&steps, 1, &sound(50, &[])), [10, 20, 30, 40]);
        assert_eq!(beyond_max(&steps, 1, &sound(39, &[19, 39])), [20, 40]);
        assert!(beyond_max(&steps, 9, &sound(0, &[])).is_empty());
    }

    #[test]
    fn a_job_that_fills_its_disk_keeps_checkpoints_from_its_whole_length() {
        let sizes = Sizes { checkpoint: 3 * GB, model: GB };
        let total = 100 * GB;
        let mut steps = Vec::new();
        for step in 1..=1000 {
            steps.push(step);
            let disk = Disk { free: total - steps.len() as u64 * sizes.checkpoint, total };
            let count = excess(disk, sizes.space_to_go_on(false), sizes.checkpoint, steps.len());
            let removed = thin(&steps, count, &sound(step - 1, &[]));
            steps.retain(|it| !removed.contains(it));
            // 100 GB less 7 for what is to come and 5 for others.
            assert_eq!(steps.len() as u64, step.min(29));
            let widest = steps.windows(2).map(|pair| pair[1] - pair[0]).fold(steps[0], u64::max);
            assert!(widest <= 2 * step.div_ceil(27), "{steps:?}");
        }
    }

    #[test]
    fn thinning_never_takes_the_newest_two_or_the_last_sound_one() {
        let steps = [10, 20, 30, 40, 50, 60];
        assert_eq!(thin(&steps, 99, &sound(35, &[])), [10, 20, 40]);
        assert_eq!(thin(&steps, 99, &sound(35, &[15, 35])), [20, 40]);
        assert!(thin(&steps[..1], 99, &sound(0, &[])).is_empty());
    }

    #[test]
    fn a_small_job_gives_up_nothing_to_a_large_disk_that_others_have_nearly_filled() {
        let disk = Disk { free: 1000 * GB, total: 100_000 * GB };
        assert_eq!(excess(disk, 3 * GB, GB, 100), 0);
        assert_eq!(excess(Disk { free: 0, ..disk }, 3 * GB, GB, 2), 2);
    }
}
