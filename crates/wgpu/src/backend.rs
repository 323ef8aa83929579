//! The backend on an adapter.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use coord_compute::conformance::layers;
use coord_compute::ops::Summary;
use coord_compute::ops::linear::Dense;
use coord_compute::{Backend, Buffer, Checked, Element, LayerShape, Limits, Transfers};
use coord_cpu::ORACLE;
use coord_job::{Adapter, Precision};
use wgpu::{DeviceDescriptor, Features, MemoryHints};

use crate::gpu::Gpu;
use crate::scratch::{self, Scratch};
use crate::{adapters, ops, transfers};

pub struct WgpuBackend {
    adapter: Adapter,
    precision: Precision,
    gpu: SharedGpu,
    limits: Option<Limits>,
    checked_layers: Vec<LayerShape>,
}

/// A collective copies through it too.
#[derive(Clone)]
struct SharedGpu(Arc<Mutex<Gpu>>);

impl SharedGpu {
    fn lock(&self) -> MutexGuard<'_, Gpu> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Transfers for SharedGpu {
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        transfers::upload(&mut self.lock(), from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        transfers::download(&mut self.lock(), from, to)
    }

    fn flush(&mut self) -> Result<()> {
        self.lock().queue.submit()
    }
}

impl WgpuBackend {
    /// `id` is that of one of [`adapters`](crate::adapters()).
    pub fn open(id: &str, precision: Precision) -> Result<Self> {
        Self::open_with(id, precision, |_| {})
    }

    /// `restrict` may ask for less than the adapter has.
    pub(crate) fn open_with(
        id: &str,
        precision: Precision,
        restrict: impl FnOnce(&mut DeviceDescriptor<'_>),
    ) -> Result<Self> {
        let (facts, adapter) = adapters::find(id)?;
        let has_precision =
            precision == Precision::F32 || (precision == Precision::Fp16 && facts.has_f16);
        ensure!(
            has_precision,
            "{} does not compute in {precision}: give --precision f32",
            facts.name
        );
        let mut required_features = adapter.features() & Features::SUBGROUP;
        required_features.set(Features::SHADER_F16, precision == Precision::Fp16);
        let own = adapter.limits();
        let mut wanted = DeviceDescriptor {
            required_features,
            required_limits: wgpu::Limits {
                max_buffer_size: own.max_buffer_size,
                // Kernels count elements in 32 bits.
                max_storage_buffer_binding_size: (own.max_storage_buffer_binding_size)
                    .min(own.max_buffer_size)
                    .min(1 << 31),
                ..adapters::least_limits()
            },
            memory_hints: MemoryHints::MemoryUsage,
            ..DeviceDescriptor::default()
        };
        restrict(&mut wanted);
        let (device, queue) = pollster::block_on(adapter.request_device(&wanted))
            .with_context(|| format!("cannot open {}", facts.name))?;
        let gpu = Gpu::new(device, queue, facts.kind, precision.into());
        gpu.queue.check()?;
        let gpu = SharedGpu(Arc::new(Mutex::new(gpu)));
        Ok(Self { adapter: facts, precision, gpu, limits: None, checked_layers: Vec::new() })
    }

    pub(crate) fn gpu(&self) -> MutexGuard<'_, Gpu> {
        self.gpu.lock()
    }

    fn scratch_lens(&self, limits: &Limits) -> [usize; 3] {
        scratch::lens(limits, self.compute_type(), self.gpu().bindings.largest_span())
    }

    /// Unless it has passed before.
    fn check_layer(&mut self, layer: LayerShape) -> Result<()> {
        let limits = self.limits.context("no memory has been reserved")?;
        if self.checked_layers.contains(&layer) {
            return Ok(());
        }
        if let LayerShape::Classifier(shape) = layer {
            let shape = ops::classify::at_once(&self.gpu(), shape)?;
            self.check_layer(LayerShape::Linear(Dense::from(shape).unbiased()))?;
        }
        layers::check(ORACLE, self, &limits, layer)?;
        self.checked_layers.push(layer);
        Ok(())
    }
}

impl Backend for WgpuBackend {
    fn description(&self) -> String {
        self.adapter.to_string()
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn product_fingerprint(&self) -> String {
        format!("{}, {}", self.adapter, self.adapter.driver)
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(self.adapter.memory_bytes)
    }

    fn largest_activation(&self) -> usize {
        // Some of those that go by the row are `f32` in every precision.
        self.gpu().bindings.largest_span() / size_of::<f32>()
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        let [partial_sums, words, logits] = self.scratch_lens(limits);
        (4 * (partial_sums + words) + self.compute_type().bytes() * logits) as u64
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        let [partial_sums, words, logits] = self.scratch_lens(limits);
        let gpu = &mut *self.gpu.lock();
        gpu.scratch = None;
        gpu.scratch = Some(Scratch {
            partial_sums: gpu.allocate(Element::Word, partial_sums, &[])?,
            words: gpu.allocate(Element::Word, words, &[])?,
            logits: gpu.allocate(gpu.compute_type, logits, &[])?,
        });
        self.limits = Some(*limits);
        Ok(())
    }

    fn check_layers(&mut self, layers: &[LayerShape]) -> Result<()> {
        layers.iter().try_for_each(|&layer| self.check_layer(layer))
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.allocate_matrices(Element::Word, len, &[])
    }

    fn allocate_matrices(
        &mut self,
        element: Element,
        len: usize,
        matrices: &[Range<usize>],
    ) -> Result<Buffer> {
        self.gpu().allocate(element, len, matrices)
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        self.gpu.upload(from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.gpu.download(from, to)
    }

    fn transfers(&self) -> Result<Option<Box<dyn Transfers>>> {
        Ok(Some(Box::new(self.gpu.clone())))
    }

    fn wait(&mut self) -> Result<()> {
        self.gpu().queue.wait()
    }

    fn flush(&mut self) -> Result<()> {
        self.gpu.flush()
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        ops::run(op.op(), &mut self.gpu())
    }

    fn summary(&mut self, grads: &Buffer, totals: &Buffer) -> Result<Summary> {
        ops::sum_of_squares::summary(&mut self.gpu(), grads, totals)
    }
}
