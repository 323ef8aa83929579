//! Binds a kernel's buffers within the adapter's limits. A binding starts at or before its buffer and
//! goes on as far as it may, so a bind group serves any count of rows and is made once.

use std::collections::HashMap;
use std::num::NonZeroU64;

use anyhow::{Context, Result, ensure};
use coord_compute::Buffer;
use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BindGroupLayout, BindGroupLayoutDescriptor,
    BindGroupLayoutEntry, BindingResource, BindingType, BufferBinding, BufferBindingType,
    BufferDescriptor, BufferUsages, Device, ShaderStages,
};

use crate::allocation::{Chunk, spans};
use crate::kernel::{MOST_BUFFERS, MOST_WORDS};

/// A binding, and the element of it at which a buffer starts.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    chunk: &'a Chunk,
    offset: u64,
    pub start: u32,
}

pub struct Bindings {
    pub layout: BindGroupLayout,
    most_bytes: u64,
    /// Bindings start on multiples of this, which is far coarser than need be, so that there are few.
    pitch: u64,
    arguments: wgpu::Buffer,
    /// For the slots that a kernel leaves empty.
    unused: wgpu::Buffer,
    groups: HashMap<[Option<(u64, u64)>; MOST_BUFFERS], BindGroup>,
}

impl Bindings {
    pub fn new(device: &Device, arguments: &wgpu::Buffer) -> Self {
        let entry = |index| {
            let is_arguments = index == MOST_BUFFERS;
            let storage = BufferBindingType::Storage { read_only: false };
            BindGroupLayoutEntry {
                binding: index as u32,
                visibility: ShaderStages::COMPUTE,
                ty: BindingType::Buffer {
                    ty: if is_arguments { BufferBindingType::Uniform } else { storage },
                    has_dynamic_offset: is_arguments,
                    min_binding_size: None,
                },
                count: None,
            }
        };
        let entries = &std::array::from_fn::<_, { MOST_BUFFERS + 1 }, _>(entry);
        let limits = device.limits();
        let alignment = u64::from(limits.min_storage_buffer_offset_alignment);
        let most_bytes = limits.max_storage_buffer_binding_size / alignment * alignment;
        Self {
            layout: device
                .create_bind_group_layout(&BindGroupLayoutDescriptor { label: None, entries }),
            most_bytes,
            pitch: (most_bytes / 64).next_multiple_of(alignment),
            arguments: arguments.clone(),
            unused: device.create_buffer(&BufferDescriptor {
                label: None,
                size: 4,
                usage: BufferUsages::STORAGE,
                mapped_at_creation: false,
            }),
            groups: HashMap::new(),
        }
    }

    /// So many bytes of a chunk can be bound, wherever they start.
    pub fn largest_span(&self) -> usize {
        (self.most_bytes - self.pitch) as usize
    }

    /// How many of the first elements of `buffer` can be bound at once.
    pub fn room(&self, buffer: &Buffer) -> Result<usize> {
        let bytes = spans(buffer)?.next().map_or(0, |span| span.len().min(self.largest_span()));
        Ok(bytes / buffer.element().bytes())
    }

    pub fn locate<'a>(&self, buffer: &'a Buffer) -> Result<Bound<'a>> {
        ensure!(
            self.room(buffer)? == buffer.len(),
            "a matrix of {} MiB is more than this adapter can bind. Give a smaller --micro_batch_size",
            buffer.bytes().div_ceil(1 << 20)
        );
        let span = spans(buffer)?.next().context("an empty buffer cannot be bound")?;
        let last_needed = span.chunk.buffer.size().saturating_sub(self.most_bytes);
        let offset =
            (span.bytes.start / self.pitch).min(last_needed.div_ceil(self.pitch)) * self.pitch;
        let start = (span.bytes.start - offset) / buffer.element().bytes() as u64;
        Ok(Bound { chunk: span.chunk, offset, start: start as u32 })
    }

    pub fn group(
        &mut self,
        device: &Device,
        bound: [Option<Bound<'_>>; MOST_BUFFERS],
    ) -> &BindGroup {
        let key = bound.map(|bound| bound.map(|it| (it.chunk.id, it.offset)));
        self.groups.entry(key).or_insert_with(|| {
            let entry = |index| {
                let (buffer, offset, size) = match bound.get(index) {
                    None => (&self.arguments, 0, 4 * MOST_WORDS as u64),
                    Some(None) => (&self.unused, 0, 4),
                    Some(&Some(Bound { chunk: Chunk { buffer, .. }, offset, .. })) => {
                        (buffer, offset, self.most_bytes.min(buffer.size() - offset))
                    }
                };
                let binding = BufferBinding { buffer, offset, size: NonZeroU64::new(size) };
                BindGroupEntry { binding: index as u32, resource: BindingResource::Buffer(binding) }
            };
            let entries = &std::array::from_fn::<_, { MOST_BUFFERS + 1 }, _>(entry);
            device.create_bind_group(&BindGroupDescriptor {
                label: None,
                layout: &self.layout,
                entries,
            })
        })
    }

    /// A bind group keeps its buffers alive.
    pub fn forget_groups(&mut self) {
        self.groups.clear();
    }

    #[cfg(test)]
    pub fn group_count(&self) -> usize {
        self.groups.len()
    }
}
