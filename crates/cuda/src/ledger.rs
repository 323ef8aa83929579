//! A backend that lists what a card would be asked to do, and does none of it.

use std::cell::RefCell;

use anyhow::{Context, Result, bail};
use coord_compute::{Backend, Buffer, Checked, LayerShape, Limits, Storage};
use coord_job::Precision;
use coord_nvidia::{Product, Span};

use crate::cards::Card;
use crate::gpu::{Gpu, Hardware, Queue, part_of};
use crate::launch::Launch;
use crate::ops::{self, sum_of_squares};
use crate::paths::{Path, Paths};
use crate::roofline::{Entry, Queued};
use crate::scratch::{Scratch, Sizing, Words};
use crate::slow_layers;

struct Unallocated(Span);

impl Storage for Unallocated {}

/// It takes cuBLASLt to have an algorithm for every product, with any epilogue.
pub struct Ledger {
    hardware: Hardware,
    precision: Precision,
    paths: Paths,
    scratch: Option<Scratch>,
    queued: RefCell<Vec<Queued>>,
    causes: Vec<String>,
}

impl Ledger {
    pub fn new(card: Card, precision: Precision, paths: Paths) -> Self {
        Self::of(card.hardware(), precision, paths, None)
    }

    pub(crate) fn of(
        hardware: Hardware,
        precision: Precision,
        paths: Paths,
        scratch: Option<Scratch>,
    ) -> Self {
        Self { hardware, precision, paths, scratch, queued: RefCell::default(), causes: Vec::new() }
    }

    /// The launches since the last call, in order, with their times on `card`.
    pub fn take_entries(&mut self, card: Card) -> Vec<Entry> {
        self.queued.take().into_iter().map(|queued| queued.on(card, self.precision)).collect()
    }

    /// Why layers take plain paths.
    pub fn causes(&self) -> &[String] {
        &self.causes
    }

    pub(crate) fn products(self) -> Vec<Product> {
        let product = |queued| if let Queued::Product(_, it) = queued { Some(*it) } else { None };
        self.queued.into_inner().into_iter().filter_map(product).collect()
    }

    fn gpu(&self) -> Gpu<'_> {
        let Self { hardware, precision, paths, scratch, .. } = *self;
        Gpu { queue: self, hardware, precision, paths, scratch, fault: Span::unallocated(1) }
    }

    fn scratch_words(&self, limits: &Limits) -> Words {
        ops::scratch(&Sizing::new(self.precision, self.hardware.multiprocessors, limits))
    }

    /// A card is not asked for work that is empty.
    fn note(&self, is_empty: bool, queued: Queued) {
        self.queued.borrow_mut().extend((!is_empty).then_some(queued));
    }
}

impl Queue for Ledger {
    fn locate(&self, buffer: &Buffer) -> Result<Span> {
        let (&Unallocated(span), range) =
            buffer.storage().context("the buffer is not a ledger's")?;
        part_of(span, buffer, range)
    }

    fn launch(&self, launch: Launch<'_>) -> Result<()> {
        self.note(launch.grid.contains(&0), Queued::kernel(launch)?);
        Ok(())
    }

    fn multiply(&self, name: &'static str, product: &Product) -> Result<bool> {
        self.note(product.output.span().is_empty(), Queued::Product(name, Box::new(*product)));
        Ok(true)
    }

    fn zero(&self, span: Span) -> Result<()> {
        self.note(span.is_empty(), Queued::Memset { bytes: span.bytes() });
        Ok(())
    }

    fn read(&self, _: Span, _: &mut [u8]) -> Result<()> {
        bail!("a layer or a loss of this model runs on the host, so its time cannot be estimated")
    }
}

impl Backend for Ledger {
    fn description(&self) -> String {
        format!("a ledger for sm_{}", self.hardware.architecture)
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn batches_products(&self) -> bool {
        self.paths.has(Path::BatchedProducts)
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        self.scratch_words(limits).bytes()
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let Words { partial_sums, values } = self.scratch_words(limits);
        let [partial_sums, values] = [partial_sums, values].map(Span::unallocated);
        self.scratch = Some(Scratch { limits: *limits, partial_sums, values });
        Ok(())
    }

    fn check_layers(&mut self, layers: &[LayerShape]) -> Result<()> {
        for cause in slow_layers::causes(&self.gpu(), layers, false)? {
            if !self.causes.contains(&cause) {
                self.causes.push(cause);
            }
        }
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        Ok(Buffer::new(Unallocated(Span::unallocated(len)), len))
    }

    /// A batch is under a megabyte.
    fn upload(&mut self, _: &[u8], _: &Buffer) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.read(self.locate(from)?, to)
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        ops::run(op.op(), &self.gpu())
    }

    fn start_summary(&mut self, grads: &Buffer, _: &Buffer) -> Result<()> {
        sum_of_squares::start(&self.gpu(), grads).map(drop)
    }
}
