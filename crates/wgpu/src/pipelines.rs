//! Compiles each variant of a kernel when it is first used.
#![allow(unsafe_code)]

use std::collections::HashMap;

use wgpu::{
    BindGroupLayout, ComputePipeline, ComputePipelineDescriptor, Device,
    PipelineCompilationOptions, PipelineLayout, PipelineLayoutDescriptor, ShaderModuleDescriptor,
    ShaderRuntimeChecks, ShaderSource,
};

use crate::kernel::{Kernel, Variant};

pub struct Pipelines {
    layout: PipelineLayout,
    compiled: HashMap<(&'static str, Variant), ComputePipeline>,
}

impl Pipelines {
    pub fn new(device: &Device, bindings: &BindGroupLayout) -> Self {
        let layout = device.create_pipeline_layout(&PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(bindings)],
            immediate_size: 0,
        });
        Self { layout, compiled: HashMap::new() }
    }

    pub fn get(&mut self, device: &Device, kernel: &Kernel, variant: Variant) -> &ComputePipeline {
        self.compiled.entry((kernel.name, variant)).or_insert_with(|| {
            let label = Some(kernel.name);
            let source = ShaderSource::Wgsl(kernel.program(variant).into());
            // The counter that this would add to every loop keeps drivers from unrolling it.
            let checks = ShaderRuntimeChecks {
                force_loop_bounding: false,
                ..ShaderRuntimeChecks::checked()
            };
            // SAFETY: every loop ends. Each counts up to a bound, but that of `scatter.wgsl`, whose
            // links only lead to later rows.
            let module = unsafe {
                device
                    .create_shader_module_trusted(ShaderModuleDescriptor { label, source }, checks)
            };
            device.create_compute_pipeline(&ComputePipelineDescriptor {
                label,
                layout: Some(&self.layout),
                module: &module,
                entry_point: None,
                compilation_options: PipelineCompilationOptions {
                    zero_initialize_workgroup_memory: false,
                    ..Default::default()
                },
                cache: None,
            })
        })
    }
}
