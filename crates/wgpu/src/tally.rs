//! Counts the compute passes that the adapter has finished. Under Metal, wgpu reports one that has
//! failed or timed out as done, and only this count shows it.

use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BufferDescriptor, BufferUsages, ComputePass,
    ComputePipeline, ComputePipelineDescriptor, Device,
};

#[derive(Clone)]
pub struct Tally {
    /// One word.
    pub count: wgpu::Buffer,
    pipeline: ComputePipeline,
    bindings: BindGroup,
}

impl Tally {
    pub fn new(device: &Device) -> Self {
        let count = device.create_buffer(&BufferDescriptor {
            label: None,
            size: 4,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC,
            mapped_at_creation: false,
        });
        let pipeline = device.create_compute_pipeline(&ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("shaders/tally.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bindings = device.create_bind_group(&BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[BindGroupEntry { binding: 0, resource: count.as_entire_binding() }],
        });
        Self { count, pipeline, bindings }
    }

    pub fn end(&self, mut pass: ComputePass<'_>) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }
}
