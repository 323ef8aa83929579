//! What an operation is given: the facts of a card, and a queue that runs its work or only lists it.

use anyhow::{Context, Result, ensure};
use coord_compute::{Buffer, Dropout, Element};
use coord_job::Precision;
use coord_nvidia::{Argument, Matrix, Product, Span};

use crate::launch::{Launch, in_packs, word_pair};
use crate::paths::{Path, Paths};
use crate::scratch::Scratch;

/// All of a card that decides which kernels run, and on what grids.
#[derive(Clone, Copy)]
pub struct Hardware {
    /// The compute capability: 80 for 8.0.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The shared memory that a block may ask for.
    pub most_shared_bytes: usize,
}

impl Hardware {
    pub fn check_precision(self, name: &str, precision: Precision) -> Result<()> {
        let architecture = self.architecture;
        ensure!(
            architecture >= precision.first_architecture(),
            "{name} (sm_{architecture}) is too old for {precision}: use --precision {}",
            Precision::best_for(architecture)
        );
        Ok(())
    }
}

pub(crate) trait Queue {
    fn locate(&self, buffer: &Buffer) -> Result<Span>;

    fn launch(&self, launch: Launch<'_>) -> Result<()>;

    /// Returns `false`, having queued nothing, if cuBLASLt has no algorithm for it.
    fn multiply(&self, name: &'static str, product: &Product) -> Result<bool>;

    fn zero(&self, span: Span) -> Result<()>;

    /// Waits for all earlier work.
    fn read(&self, from: Span, to: &mut [u8]) -> Result<()>;
}

/// The elements `range` of an allocation, as `buffer` sees them.
pub fn part_of(allocation: Span, buffer: &Buffer, range: std::ops::Range<usize>) -> Result<Span> {
    let format = match buffer.element() {
        Element::Word => Precision::F32,
        Element::Bf16 => Precision::Bf16,
        Element::F16 => Precision::Fp16,
    };
    allocation.cast(format).slice(range)
}

pub(crate) struct Gpu<'a> {
    pub queue: &'a dyn Queue,
    pub hardware: Hardware,
    pub precision: Precision,
    pub paths: Paths,
    pub scratch: Option<Scratch>,
    /// One word, which a kernel sets when it meets an index out of range.
    pub fault: Span,
}

impl Gpu<'_> {
    pub fn multiply(&self, name: &'static str, product: Product) -> Result<()> {
        let [left, right] = [product.left, product.right].map(Matrix::shape);
        let done = self.queue.multiply(name, &product)?;
        ensure!(done, "cuBLASLt has no way to multiply {left:?} by {right:?}");
        Ok(())
    }

    pub fn span(&self, buffer: &Buffer) -> Result<Span> {
        self.queue.locate(buffer)
    }

    /// A buffer in the backend's compute type.
    pub fn tensor(&self, buffer: &Buffer) -> Result<Span> {
        self.span_of(self.precision, buffer)
    }

    /// A buffer of `f32` or `u32`.
    pub fn words(&self, buffer: &Buffer) -> Result<Span> {
        self.span_of(Precision::F32, buffer)
    }

    fn span_of(&self, format: Precision, buffer: &Buffer) -> Result<Span> {
        let span = self.span(buffer)?;
        ensure!(span.format() == format, "a buffer holds {}, not {format}", span.format());
        Ok(span)
    }

    pub fn optional_tensor(&self, buffer: Option<&Buffer>) -> Result<Option<Span>> {
        buffer.map(|buffer| self.tensor(buffer)).transpose()
    }

    pub fn optional_words(&self, buffer: Option<&Buffer>) -> Result<Option<Span>> {
        buffer.map(|buffer| self.words(buffer)).transpose()
    }

    pub fn matrix(&self, buffer: &Buffer, [rows, columns]: [usize; 2]) -> Result<Matrix> {
        Matrix::new(self.tensor(buffer)?, rows, columns)
    }

    /// Whether a kernel is to move these rows 16 bytes at a time.
    pub fn wide(&self, width: usize, spans: &[Option<Span>]) -> bool {
        self.paths.has(Path::Packs) && in_packs(width, spans)
    }

    /// `struct Dropout` of common.cu.
    pub fn masks(&self, dropout: Option<Dropout<'_>>) -> Result<Argument> {
        let Some(dropout) = dropout else { return Ok(Argument::default()) };
        let last = word_pair(dropout.threshold() as usize, dropout.scale().to_bits() as usize);
        Ok(Argument([dropout.key, self.words(dropout.origins)?.address(), last]))
    }

    pub fn scratch(&self) -> Result<Scratch> {
        self.scratch.context("no memory has been reserved")
    }
}
