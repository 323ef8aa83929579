//! The kernels' source, their grids, and their arguments.

use std::ffi::CStr;

use coord_job::Precision;
use coord_nvidia::{Argument, Block, Span};

/// The text of files in `kernels/`, with their names for the compiler's messages.
macro_rules! source {
    ($($file:literal),*) => {
        concat!($(
            "#line 1 \"", $file, "\"\n",
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/kernels/", $file))
        ),*)
    };
}

/// What any operation's kernels may use.
const SHARED: &str = source!("ptx.cuh", "common.cu", "numbers.cu", "sums.cu", "runs.cu", "wire.cu");

/// All the kernels, as one file.
pub(crate) fn program(precision: Precision, operations: &[&str]) -> String {
    let name = match precision {
        Precision::F32 => "F32",
        Precision::Bf16 => "BF16",
        Precision::Fp16 => "F16",
    };
    format!("#define PRECISION {name}\n{SHARED}{}", operations.concat())
}

/// As in common.cu.
pub(crate) const THREADS: usize = 128;
pub(crate) const WARP: usize = 32;
pub(crate) const WARPS: usize = THREADS / WARP;
pub(crate) const MOST_WARPS: usize = 8;
/// As in numbers.cu: the elements of a pack.
pub(crate) const WIDE: usize = 8;

/// The most blocks over a flat array. It is the same on every card, as the order of a sum must be.
pub(crate) const FLAT_BLOCKS: usize = 2048;

/// A kernel's argument, and what it tells the ledger. A span counts as read or written once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Operand {
    pub value: Argument,
    /// That the kernel moves to or from the card's memory through it.
    pub bytes: usize,
    /// Whether it keeps the kernel off a fast path.
    pub is_plain: bool,
}

macro_rules! operands {
    ($($kind:ty => $bytes:expr),*) => {$(
        impl From<$kind> for Operand {
            fn from(value: $kind) -> Self {
                moving($bytes(value), value)
            }
        }
    )*};
}
operands! {
    usize => |_| 0,
    bool => |_| 0,
    f32 => |_| 0,
    Argument => |_| 0,
    Span => Span::bytes,
    Option<Span> => |span: Option<Span>| span.map_or(0, Span::bytes)
}

pub(crate) fn moving(bytes: usize, value: impl Into<Argument>) -> Operand {
    Operand { value: value.into(), bytes, is_plain: false }
}

/// A span that the kernel reads, and writes again.
pub(crate) fn updated(span: Span) -> Operand {
    moving(2 * span.bytes(), span)
}

/// A kernel's `wide`.
pub(crate) fn packs(wide: bool) -> Operand {
    Operand { is_plain: !wide, ..wide.into() }
}

/// What a kernel does besides moving its operands, where that may take longer.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub flops: u64,
    pub is_on_tensor_cores: bool,
    /// That warps issue.
    pub instructions: u64,
    /// The loads that a warp waits for one after another.
    pub round_trips: usize,
}

impl Work {
    /// Products of tiles in shared memory, which take about as many other instructions as FMAs.
    pub fn without_tensor_cores(flops: u64) -> Self {
        Self { flops, instructions: flops / WARP as u64, ..Self::default() }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub kernel: &'static CStr,
    pub grid: [usize; 3],
    pub block: Block,
    pub operands: &'a [Operand],
    /// Only the ledger asks.
    pub work: &'a dyn Fn() -> Work,
}

/// `launch!(gpu, name, grid; operands…)`, in blocks of [`THREADS`] unless another count follows the
/// grid. Its [`Work`] may follow the operands, after a semicolon.
macro_rules! launch {
    ($gpu:expr, $kernel:expr, $grid:expr; $($rest:tt)*) => {
        launch!($gpu, $kernel, $grid, $crate::launch::THREADS; $($rest)*)
    };
    ($gpu:expr, $kernel:expr, $grid:expr, $threads:expr; $($operand:expr),*) => {
        launch!($gpu, $kernel, $grid, $threads; $($operand),*; Default::default())
    };
    ($gpu:expr, $kernel:expr, $grid:expr, $threads:expr; $($operand:expr),*; $work:expr) => {
        $gpu.queue.launch($crate::launch::Launch {
            kernel: $kernel,
            grid: $grid,
            block: coord_nvidia::Block { threads: $threads, shared_bytes: 0 },
            operands: &[$($operand.into()),*],
            work: &|| $work,
        })
    };
}

pub(crate) fn warp_per_row(rows: usize) -> [usize; 3] {
    [rows.div_ceil(WARPS), 1, 1]
}

pub(crate) fn flat(len: usize) -> [usize; 3] {
    [len.div_ceil(4 * THREADS).min(FLAT_BLOCKS), 1, 1]
}

/// The grid of `each_run` in runs.cu.
pub(crate) fn in_runs(len: usize, most_blocks: usize) -> [usize; 3] {
    [len.div_ceil(WIDE * THREADS).min(most_blocks), 1, 1]
}

/// The columns that a warp covers with one pack in each lane.
pub(crate) fn warp_columns(wide: bool) -> usize {
    if wide { WARP * WIDE } else { WARP }
}

/// Two 32-bit fields of a kernel's struct, in their order there.
pub(crate) fn word_pair(first: usize, second: usize) -> u64 {
    u64::from(first as u32) | (second as u64) << 32
}

/// Whether every row of `width` elements in these spans starts on 16 bytes.
pub(crate) fn in_packs(width: usize, spans: &[Option<Span>]) -> bool {
    width.is_multiple_of(WIDE) && spans.iter().flatten().all(|span| span.alignment() >= 16)
}
