//! The time of one launch, estimated from what it moves and computes. No figure here was measured
//! on a card by this project; docs/planning.md says where they come from.

use coord_job::Precision;
use coord_nvidia::Product;

use crate::cards::Card;
use crate::launch::{Launch, Work};

/// The shares of their peaks that an H100 sustains: 640 TFLOP/s and 2.7 TB/s.
const OF_PEAK_FLOPS: f64 = 640.0 / 989.4;
const OF_PEAK_BYTES: f64 = 2.7 / 3.35;
/// Slower tensor cores are not held back by the card's power, and come nearer to their peak.
const SLOWER_FLOPS: f64 = 500e12;
const OF_SLOWER_PEAK_FLOPS: f64 = 0.8;
/// The share of cycles in which a kernel that is bound by its instructions issues one.
const OF_PEAK_INSTRUCTIONS: f64 = 0.55;
/// A load that the L2 cache answers.
const ROUND_TRIP_SECONDS: f64 = 0.21e-6;
/// A launch's gap, and the time in which its first and last blocks leave the card part empty.
const LAUNCH_SECONDS: f64 = 3.7e-6;

/// The kernels that have a faster counterpart.
const PLAIN_KERNELS: [&str; 9] = [
    "add_norm",
    "add_norm_backward",
    "add_partial_sums",
    "attention",
    "attention_mean_grad",
    "attention_query_grad",
    "attention_key_value_grad",
    "portable_product",
    "sum_columns",
];

/// One launch in a ledger.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Entry {
    /// As in the file of [`KERNEL_TIMES_VARIABLE`](crate::KERNEL_TIMES_VARIABLE).
    pub kernel: &'static str,
    /// In blocks. cuBLASLt and the driver choose their own.
    pub grid: Option<[usize; 3]>,
    /// A product's rows, columns, and terms in each sum. Its bytes and FLOPs are of its whole batch.
    pub product: Option<[usize; 3]>,
    pub bytes: u64,
    pub flops: u64,
    /// That its warps issue, where they were counted.
    pub instructions: u64,
    pub seconds: f64,
    /// Whether its grid has fewer blocks than the card has multiprocessors.
    pub is_idle: bool,
    pub is_plain: bool,
}

/// A launch before it has a time.
pub(crate) enum Queued {
    Kernel { name: &'static str, grid: [usize; 3], bytes: usize, work: Work, is_plain: bool },
    Product(&'static str, Box<Product>),
    Memset { bytes: usize },
}

impl Queued {
    pub fn kernel(launch: Launch<'_>) -> anyhow::Result<Self> {
        let name = launch.kernel.to_str()?;
        Ok(Self::Kernel {
            name,
            grid: launch.grid,
            bytes: launch.operands.iter().map(|operand| operand.bytes).sum(),
            work: (launch.work)(),
            is_plain: PLAIN_KERNELS.contains(&name) || launch.operands.iter().any(|it| it.is_plain),
        })
    }

    pub fn on(self, card: Card, precision: Precision) -> Entry {
        let peak = card.peak_flops(precision);
        let flops_a_second =
            peak * if peak < SLOWER_FLOPS { OF_SLOWER_PEAK_FLOPS } else { OF_PEAK_FLOPS };
        let moving = |bytes: usize| bytes as f64 / (OF_PEAK_BYTES * card.peak_bytes_a_second());
        let entry = |kernel, bytes: usize, seconds: f64| Entry {
            kernel,
            grid: None,
            product: None,
            bytes: bytes as u64,
            flops: 0,
            instructions: 0,
            seconds: LAUNCH_SECONDS + seconds,
            is_idle: false,
            is_plain: false,
        };
        match self {
            Self::Memset { bytes } => entry("memset", bytes, moving(bytes)),
            Self::Product(name, product) => {
                let Product { left, right, output, add, epilogue, .. } = *product;
                let argument = epilogue.and_then(|it| it.argument()).map_or(0, |it| it.bytes());
                let bytes = left.bytes()
                    + right.bytes()
                    + (1 + usize::from(add)) * output.bytes()
                    + argument;
                let [rows, columns] = output.shape();
                let product = [rows, columns, left.shape()[1]];
                let flops = (2 * output.count() * product.iter().product::<usize>()) as u64;
                let seconds = moving(bytes).max(flops as f64 / flops_a_second);
                Entry { product: Some(product), flops, ..entry(name, bytes, seconds) }
            }
            Self::Kernel { name, grid, bytes, work, is_plain } => {
                let Work { flops, is_on_tensor_cores, instructions, round_trips } = work;
                let blocks = grid.iter().product::<usize>() as f64;
                let busy = (blocks / card.hardware().multiprocessors as f64).min(1.0);
                let issuing = instructions as f64
                    / (OF_PEAK_INSTRUCTIONS * card.peak_instructions_a_second());
                let multiplying =
                    if is_on_tensor_cores { flops as f64 / flops_a_second } else { 0.0 };
                // A block's first loads and last stores overlap none of its own arithmetic.
                let streaming = moving(bytes).hypot(issuing.max(multiplying)) / busy;
                let seconds = streaming.max(round_trips as f64 * ROUND_TRIP_SECONDS);
                let is_idle = busy < 1.0;
                Entry {
                    grid: Some(grid),
                    flops,
                    instructions,
                    is_idle,
                    is_plain,
                    ..entry(name, bytes, seconds)
                }
            }
        }
    }
}
