//! What an operation is given: an open device that allocates, and launches kernels.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use coord_compute::{Buffer, Element};
use coord_job::AdapterKind;
use wgpu::{Device, Features};

use crate::allocation;
use crate::bindings::Bindings;
use crate::kernel::{ABSENT, Call, MOST_BUFFERS, Variant, Words};
use crate::pipelines::Pipelines;
use crate::queue::Queue;
use crate::scratch::Scratch;

/// About how many instructions an element of an update takes in `softfloat.wgsl`.
const UPDATE_COST: u64 = 1024;

/// The workgroups of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub groups: usize,
    /// See [`Variant::is_large`].
    pub is_large: bool,
    /// In multiply-adds, for a kernel that does more than pass over its buffers.
    pub work: u64,
}

pub struct Gpu {
    pub device: Device,
    pub queue: Queue,
    pub bindings: Bindings,
    pipelines: Pipelines,
    pub compute_type: Element,
    /// A product takes large tiles if it has at least so many.
    pub fewest_large_tiles: usize,
    pub scratch: Option<Scratch>,
    has_subgroups: bool,
    most_groups_across: usize,
    has_released: Arc<AtomicBool>,
}

impl Gpu {
    pub fn new(
        device: Device,
        queue: wgpu::Queue,
        kind: AdapterKind,
        compute_type: Element,
    ) -> Self {
        // No API tells a GPU's size. It wants about two tiles for each compute unit. A system resets one
        // that stays busy with a batch for two seconds, and a slow one of its kind takes a quarter of that.
        let (fewest_large_tiles, most_work) = match kind {
            AdapterKind::Discrete => (192, 1 << 37),
            AdapterKind::Integrated => (32, 1 << 34),
            AdapterKind::Software => (8, 1 << 34),
        };
        let queue = Queue::new(&device, queue, most_work);
        let bindings = Bindings::new(&device, queue.arguments());
        Self {
            pipelines: Pipelines::new(&device, &bindings.layout),
            queue,
            bindings,
            compute_type,
            fewest_large_tiles,
            scratch: None,
            has_subgroups: device.features().contains(Features::SUBGROUP),
            most_groups_across: device.limits().max_compute_workgroups_per_dimension as usize,
            has_released: Arc::default(),
            device,
        }
    }

    pub fn allocate(
        &mut self,
        element: Element,
        len: usize,
        whole: &[Range<usize>],
    ) -> Result<Buffer> {
        // What has been dropped goes first, so that both need never fit.
        if self.has_released.swap(false, Ordering::Relaxed) {
            self.bindings.forget_groups();
            self.queue.wait()?;
        }
        let size = element.bytes() as u64;
        let whole: Vec<_> =
            whole.iter().map(|it| it.start as u64 * size..it.end as u64 * size).collect();
        let words = len.div_ceil(4 / element.bytes());
        let buffer = allocation::allocate(&self.device, words, &whole, &self.has_released)?;
        self.queue.check().map(|()| buffer.cast(element).prefix(len))
    }

    pub fn scratch(&self) -> Result<Scratch> {
        self.scratch.clone().context("no memory has been reserved")
    }

    /// With a thread for each of `len` items.
    pub fn launch_threads<C: Call>(&mut self, len: usize, call: C) -> Result<()> {
        self.launch_groups(len.div_ceil(C::KERNEL.threads), call)
    }

    /// Likewise for a part of an optimizer's update.
    pub fn launch_update<C: Call>(&mut self, len: usize, call: C) -> Result<()> {
        let groups = len.div_ceil(C::KERNEL.threads);
        self.launch(Grid { groups, is_large: false, work: len as u64 * UPDATE_COST }, call)
    }

    pub fn launch_groups(&mut self, groups: usize, call: impl Call) -> Result<()> {
        self.launch(Grid { groups, is_large: false, work: 0 }, call)
    }

    pub fn launch<C: Call>(&mut self, grid: Grid, call: C) -> Result<()> {
        if grid.groups == 0 {
            return Ok(());
        }
        let kernel = C::KERNEL;
        let down = grid.groups.div_ceil(self.most_groups_across);
        let across = grid.groups.div_ceil(down);
        let mut words = Words::default();
        words.push([grid.groups as u32, across as u32]);
        let mut bound = [None; MOST_BUFFERS];
        let mut either = Element::Word;
        let mut bytes = 0;
        for ((buffer, slot), &(name, kind)) in
            call.buffers().into_iter().zip(&mut bound).zip(kernel.buffers)
        {
            if let Some(buffer) = buffer {
                let element = buffer.element();
                let is_value = element == self.compute_type;
                let fits = match kind {
                    "Value" => is_value,
                    "Either" => is_value || element == Element::Word,
                    _ => element == Element::Word,
                };
                ensure!(fits, "{}: {name} cannot hold {element:?}", kernel.name);
                either = if kind == "Either" { element } else { either };
                bytes += buffer.bytes() as u64;
                *slot = Some(self.bindings.locate(buffer)?);
            }
            words.push([slot.map_or(ABSENT, |it| it.start)]);
        }
        call.write_scalars(&mut words);
        let variant = Variant {
            has_subgroups: self.has_subgroups,
            value_is_half: self.compute_type == Element::F16,
            either_is_half: either == Element::F16,
            is_large: grid.is_large,
        };
        let pipeline = self.pipelines.get(&self.device, kernel, variant);
        let group = self.bindings.group(&self.device, bound);
        // A byte takes about as long to move as ten multiply-adds take.
        let work = grid.work.max(10 * bytes);
        self.queue.dispatch((pipeline, group), words.bytes(), [across as u32, down as u32], work)
    }

    /// Cuts buffers of one length into ranges of whole `unit`s that can each be bound, and calls `body`
    /// with each.
    pub fn in_windows(
        &mut self,
        buffers: &[Option<&Buffer>],
        unit: usize,
        mut body: impl FnMut(&mut Self, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let len = buffers.iter().flatten().next().map_or(0, |buffer| buffer.len());
        let mut start = 0;
        while start < len {
            // Single elements may be those of an update.
            let most = if unit == 1 { (self.queue.most_work / UPDATE_COST) as usize } else { len };
            let mut room = most.min(len - start);
            for buffer in buffers.iter().flatten() {
                room = room.min(self.bindings.room(&buffer.slice(start..len))? / unit * unit);
            }
            ensure!(room > 0, "a row of {unit} elements is more than this adapter can bind");
            body(self, start..start + room)?;
            start += room;
        }
        Ok(())
    }
}
