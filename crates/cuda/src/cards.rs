//! The cards whose speed is known here, by their makers' data sheets.

use anyhow::{Context, Result};
use coord_job::Precision;

use crate::gpu::Hardware;

#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// The words that tell it from the others, in a driver's name for it or in a user's.
    pub name: &'static str,
    pub architecture: u32,
    multiprocessors: usize,
    /// As `nvidia-smi` shows it.
    memory_mib: u64,
    /// Dense products of 16-bit factors with sums in `f32`, and those of `f32`.
    teraflops: [f64; 2],
    gigabytes_a_second: f64,
}

const fn card(
    name: &'static str,
    architecture: u32,
    multiprocessors: usize,
    memory_mib: u64,
    teraflops: [f64; 2],
    gigabytes_a_second: f64,
) -> Card {
    Card { name, architecture, multiprocessors, memory_mib, teraflops, gigabytes_a_second }
}

/// A name that says no more, such as H100, is that of the SXM module with the most memory.
const CARDS: [Card; 24] = [
    card("B200", 100, 148, 183_359, [2250.0, 75.0], 7700.0),
    card("H200", 90, 132, 143_771, [989.4, 66.9], 4800.0),
    card("H200 NVL", 90, 132, 143_771, [835.5, 60.0], 4800.0),
    card("H100", 90, 132, 81_559, [989.4, 66.9], 3350.0),
    card("H100 PCIe", 90, 114, 81_559, [756.0, 51.2], 2000.0),
    card("H100 NVL", 90, 132, 95_830, [835.5, 60.0], 3900.0),
    card("H800", 90, 132, 81_559, [989.4, 66.9], 3350.0),
    card("H800 PCIe", 90, 114, 81_559, [756.0, 51.2], 2000.0),
    card("H20", 90, 78, 97_871, [148.0, 44.0], 4000.0),
    card("A100", 80, 108, 81_920, [312.0, 19.5], 2039.0),
    card("A100 40GB", 80, 108, 40_960, [312.0, 19.5], 1555.0),
    card("A800", 80, 108, 81_920, [312.0, 19.5], 2039.0),
    card("A800 40GB", 80, 108, 40_960, [312.0, 19.5], 1555.0),
    card("L40S", 89, 142, 46_068, [362.0, 91.6], 864.0),
    card("L4", 89, 58, 23_034, [121.0, 30.3], 300.0),
    card("A40", 86, 84, 46_068, [149.7, 37.4], 696.0),
    card("A10", 86, 72, 23_028, [125.0, 31.2], 600.0),
    card("RTX A6000", 86, 84, 49_140, [154.8, 38.7], 768.0),
    card("RTX 5090", 120, 170, 32_607, [209.5, 104.8], 1792.0),
    card("RTX 4090", 89, 128, 24_564, [165.2, 82.6], 1008.0),
    card("RTX 3090", 86, 82, 24_576, [71.0, 35.6], 936.0),
    card("V100", 70, 80, 32_768, [125.0, 15.7], 900.0),
    card("V100 PCIe", 70, 80, 32_768, [112.0, 14.0], 900.0),
    card("T4", 75, 40, 15_360, [65.0, 8.1], 320.0),
];

/// A size such as `40G` becomes `40gb`.
fn words(name: &str) -> Vec<String> {
    let lower = name.to_lowercase().replace("rtx", " ");
    let words = lower.split(|letter: char| !letter.is_alphanumeric());
    let word = |word: &str| gibibytes(word).map_or(word.into(), |size| format!("{size}gb"));
    words.filter(|word| !word.is_empty()).map(word).collect()
}

fn gibibytes(word: &str) -> Option<u16> {
    word.trim_end_matches('b').strip_suffix('g')?.parse().ok().filter(|&size| size > 0)
}

impl Card {
    /// The one with the most words that are all in `name`, as in `NVIDIA A100-SXM4-40GB`. It has
    /// the memory that the name states, if that is not the usual.
    pub fn named(name: &str) -> Result<Self> {
        let given = words(name);
        // These make another card of it, such as an RTX 3090 Ti.
        let others = ["ti", "d", "3e", "laptop", "mig"];
        let is_other = given.iter().any(|word| others.contains(&word.as_str()));
        let fits = |card: &Self| !is_other && words(card.name).iter().all(|it| given.contains(it));
        let found = CARDS.into_iter().filter(fits).max_by_key(|card| words(card.name).len());
        let card = found.with_context(|| {
            let known = CARDS.map(|card| card.name).join(", ");
            format!("the speed of {name:?} is not known. These cards are: {known}")
        })?;
        let stated = given.iter().find_map(|word| gibibytes(word)).map(|it| u64::from(it) << 10);
        let unusual = stated.filter(|mib| mib.abs_diff(card.memory_mib) > card.memory_mib / 10);
        Ok(Self { memory_mib: unusual.unwrap_or(card.memory_mib), ..card })
    }

    pub fn check_precision(self, precision: Precision) -> Result<()> {
        self.hardware().check_precision(self.name, precision)
    }

    pub fn memory_bytes(self) -> u64 {
        self.memory_mib << 20
    }

    pub fn peak_flops(self, precision: Precision) -> f64 {
        1e12 * self.teraflops[usize::from(precision == Precision::F32)]
    }

    pub(crate) fn peak_bytes_a_second(self) -> f64 {
        1e9 * self.gigabytes_a_second
    }

    /// Each quarter of a multiprocessor issues one a cycle, and has 16 or 32 lanes for an FMA.
    pub(crate) fn peak_instructions_a_second(self) -> f64 {
        let lanes = if self.architecture <= 80 { 16.0 } else { 32.0 };
        self.peak_flops(Precision::F32) / (2.0 * lanes)
    }

    pub(crate) fn hardware(self) -> Hardware {
        let shared_kib = match self.architecture {
            70 => 96,
            75 => 64,
            80 => 163,
            90 | 100 => 227,
            _ => 99,
        };
        let Self { architecture, multiprocessors, .. } = self;
        Hardware { architecture, multiprocessors, most_shared_bytes: shared_kib << 10 }
    }
}
