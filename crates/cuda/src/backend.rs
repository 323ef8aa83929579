//! The backend on a card.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_compute::ops::Summary;
use coord_compute::{Backend, Buffer, Checked, LayerShape, Limits, Transfers};
use coord_job::{Algorithms, Precision};
use coord_nvidia::{
    Argument, Blas, Device, MOST_ARGUMENTS, Mailbox, Memory, Module, Product, Span, Staging, Stream,
};

use crate::cards::Card;
use crate::gpu::{Gpu, Hardware, Queue};
use crate::launch::{self, Launch, flat};
use crate::ops::{self, sum_of_squares};
use crate::paths::{PLAIN_KERNELS_VARIABLE, Path, Paths};
use crate::rounder::Rounder;
use crate::scratch::{Scratch, Sizing, Words};
use crate::storage::{DeviceStorage, locate};
use crate::timer::Timer;
use crate::transfers::StreamTransfers;
use crate::{slow_layers, tuning};

pub struct CudaBackend {
    stream: Arc<Stream>,
    hardware: Hardware,
    precision: Precision,
    paths: Paths,
    /// The job's, also while they are not taken.
    algorithms: Algorithms,
    pub(crate) checked_layers: Vec<LayerShape>,
    /// Why layers take plain paths, as far as the user has been told.
    known_causes: Vec<String>,
    /// Set when cuBLASLt has no algorithm for a product with its epilogue.
    lacks_an_epilogue: Cell<bool>,
    timer: Option<RefCell<Timer>>,
    kernels: Arc<Module>,
    blas: Blas,
    staging: RefCell<Staging>,
    summary: Mailbox,
    scratch: Option<(Scratch, [Memory; 2])>,
    fault: Memory,
}

impl CudaBackend {
    /// As [`Self::with_precision`], in `f32`.
    pub fn new(ordinal: usize) -> Result<Self> {
        Self::with_precision(ordinal, Precision::F32)
    }

    /// Opens the GPU at `ordinal` within CUDA_VISIBLE_DEVICES, and compiles the kernels for it.
    /// The process must have been started with [`coord_nvidia::rank_environment`].
    pub fn with_precision(ordinal: usize, precision: Precision) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let hardware = Hardware {
            architecture: device.gpu().architecture,
            multiprocessors: device.multiprocessors(),
            most_shared_bytes: device.most_shared_bytes(),
        };
        hardware.check_precision(&device.gpu().name, precision)?;
        let stream = Arc::new(Stream::new(&device)?);
        let fault = Memory::allocate(&device, 1)?;
        stream.zero(fault.span())?;
        Ok(Self {
            hardware,
            precision,
            paths: Paths::asked_for(hardware.architecture)?,
            algorithms: Algorithms::default(),
            checked_layers: Vec::new(),
            known_causes: Vec::new(),
            lacks_an_epilogue: Cell::new(false),
            timer: Timer::if_asked_for(&stream).map(RefCell::new),
            kernels: Arc::new(Module::compile(&device, &launch::program(precision, ops::SOURCES))?),
            blas: Blas::new(stream.clone())?,
            staging: RefCell::new(Staging::new(stream.clone())?),
            summary: Mailbox::new(stream.clone(), sum_of_squares::SUMMARY_BYTES)?,
            scratch: None,
            fault,
            stream,
        })
    }

    /// The stream on which every operation runs.
    pub fn stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    /// One whose kernels run on `stream`.
    pub fn rounder(&self, stream: Arc<Stream>) -> Result<Rounder> {
        Rounder::new(self.kernels.clone(), stream)
    }

    pub(crate) fn gpu(&self) -> Gpu<'_> {
        let Self { hardware, precision, paths, .. } = *self;
        let scratch = self.scratch.as_ref().map(|(scratch, _)| *scratch);
        Gpu { queue: self, hardware, precision, paths, scratch, fault: self.fault.span() }
    }

    pub(crate) fn paths(&self) -> Paths {
        self.paths
    }

    pub(crate) fn set_paths(&mut self, paths: Paths) {
        self.paths = paths;
        let none = &Algorithms::default();
        self.blas.use_algorithms(if paths.has(Path::Tuning) { &self.algorithms } else { none });
    }

    fn scratch_words(&self, limits: &Limits) -> Words {
        ops::scratch(&Sizing::new(self.precision, self.hardware.multiprocessors, limits))
    }

    fn timed<T>(&self, name: &'static str, work: impl Fn() -> Result<T>) -> Result<T> {
        match &self.timer {
            Some(timer) => timer.borrow_mut().time(name, work),
            None => work(),
        }
    }

    fn reset_timer(&mut self) {
        if let Some(timer) = &mut self.timer {
            timer.get_mut().reset();
        }
    }

    /// `fault` is the word that was downloaded last.
    fn after_wait(&self, fault: [u8; 4]) -> Result<()> {
        if fault != [0; 4] {
            self.stream.zero(self.fault.span())?;
            anyhow::bail!("an index or label was beyond the rows of its table");
        }
        self.timer.as_ref().map_or(Ok(()), |timer| timer.borrow_mut().report())
    }
}

impl Queue for CudaBackend {
    fn locate(&self, buffer: &Buffer) -> Result<Span> {
        locate(buffer, self.stream.device())
    }

    fn launch(&self, Launch { kernel, grid, block, operands, .. }: Launch<'_>) -> Result<()> {
        let mut arguments = [Argument::default(); MOST_ARGUMENTS];
        let arguments = &mut arguments[..operands.len()];
        arguments.iter_mut().zip(operands).for_each(|(to, from)| *to = from.value);
        self.timed(kernel.to_str()?, || {
            self.kernels.launch(&self.stream, kernel, grid, block, arguments)
        })
    }

    fn multiply(&self, name: &'static str, product: &Product) -> Result<bool> {
        let done = self.timed(name, || self.blas.multiply(product))?;
        self.lacks_an_epilogue.update(|lacked| lacked || (!done && product.epilogue.is_some()));
        Ok(done)
    }

    fn zero(&self, span: Span) -> Result<()> {
        self.timed("memset", || self.stream.zero(span))
    }

    /// It fails if a kernel has met a bad index since the last download.
    fn read(&self, from: Span, to: &mut [u8]) -> Result<()> {
        let mut fault = [0; 4];
        self.staging.borrow_mut().download(&mut [(self.fault.span(), &mut fault), (from, to)])?;
        self.after_wait(fault)
    }
}

impl Backend for CudaBackend {
    fn description(&self) -> String {
        format!("{} (sm_{})", self.stream.device().gpu().name, self.hardware.architecture)
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn product_fingerprint(&self) -> String {
        self.blas.fingerprint()
    }

    fn batches_products(&self) -> bool {
        self.paths.has(Path::BatchedProducts)
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(self.stream.device().gpu().memory_bytes)
    }

    /// A MIG slice has its card's name, and fewer multiprocessors.
    fn peak_flops(&self) -> Option<f64> {
        let card = Card::named(&self.stream.device().gpu().name).ok()?;
        let is_whole = card.hardware().multiprocessors == self.hardware.multiprocessors;
        is_whole.then(|| card.peak_flops(self.precision))
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        self.scratch_words(limits).bytes()
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        // The old memory goes first, so that both need never fit.
        self.scratch = None;
        let words = self.scratch_words(limits);
        let allocate = |len| Memory::allocate(self.stream.device(), len);
        let memory = [allocate(words.partial_sums)?, allocate(words.values)?];
        let [partial_sums, values] = memory.each_ref().map(Memory::span);
        self.scratch = Some((Scratch { limits: *limits, partial_sums, values }, memory));
        self.reset_timer();
        Ok(())
    }

    fn tune(&mut self, layers: &[LayerShape], known: &Algorithms) -> Result<Algorithms> {
        if !self.paths.has(Path::Tuning) {
            return Ok(Algorithms::default());
        }
        let gpu = &self.gpu();
        let timed = self.blas.tune(&tuning::products(gpu, layers)?, known, &|memory| {
            let values = memory.cast(gpu.precision);
            launch!(gpu, c"fill_randomly", flat(values.len()); values, values.len())
        });
        timed.with_context(|| {
            format!("cannot time cuBLASLt's algorithms; set {PLAIN_KERNELS_VARIABLE}=tuning")
        })
    }

    fn use_algorithms(&mut self, algorithms: &Algorithms) {
        if self.algorithms != *algorithms {
            self.algorithms.clone_from(algorithms);
            self.set_paths(self.paths);
            let has_no_products = |layer: &LayerShape| {
                matches!(layer, LayerShape::Norm { .. } | LayerShape::Attention { .. })
            };
            self.checked_layers.retain(has_no_products);
        }
    }

    fn check_layers(&mut self, layers: &[LayerShape]) -> Result<()> {
        self.lacks_an_epilogue.set(false);
        self.check_own_layers(layers)?;
        for cause in slow_layers::causes(&self.gpu(), layers, self.lacks_an_epilogue.get())? {
            if !self.known_causes.contains(&cause) {
                tracing::warn!("on {}, {cause}", self.description());
                self.known_causes.push(cause);
            }
        }
        self.reset_timer();
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        let memory = Memory::allocate(self.stream.device(), len)?;
        self.stream.zero(memory.span())?;
        Ok(Buffer::new(DeviceStorage(memory), len))
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        self.staging.borrow_mut().upload(from, self.locate(to)?)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.read(self.locate(from)?, to)
    }

    fn transfers(&self) -> Result<Option<Box<dyn Transfers>>> {
        Ok(Some(Box::new(StreamTransfers::new(self.stream.clone())?)))
    }

    fn wait(&mut self) -> Result<()> {
        self.stream.wait()
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        ops::run(op.op(), &self.gpu())
    }

    fn start_summary(&mut self, grads: &Buffer, totals: &Buffer) -> Result<()> {
        let gpu = self.gpu();
        let spans = [gpu.fault, gpu.words(totals)?, sum_of_squares::start(&gpu, grads)?];
        self.summary.fetch(&spans)
    }

    fn summary(&mut self, _: &Buffer, totals: &Buffer) -> Result<Summary> {
        let received = self.summary.receive()?.split_first_chunk();
        let (&fault, rest) = received.context("no summary was started")?;
        let (totals, sums) = rest.split_at_checked(totals.bytes()).context("the totals differ")?;
        let totals = totals.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect();
        let summary = Summary { sum_of_squares: sum_of_squares::add_up(sums), totals };
        self.after_wait(fault).map(|()| summary)
    }
}
