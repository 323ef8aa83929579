//! The machine's adapters: each GPU once, through the API that suits it best.

use anyhow::{Context, Result};
use coord_job::{Adapter, AdapterKind};
use wgpu::{Backends, DeviceType, Features, Instance, InstanceDescriptor, Limits};

use crate::native;

const NVIDIA: u32 = 0x10de;
/// Attention keeps a block of scores there. WebGPU promises only half, but desktops have this.
const WORKGROUP_BYTES: u32 = 32 << 10;

/// Needs no device to be opened. wgpu's own variables apply, such as `WGPU_BACKEND`.
pub fn adapters() -> Vec<Adapter> {
    listed().into_iter().map(|(facts, _)| facts).collect()
}

pub(crate) fn find(id: &str) -> Result<(Adapter, wgpu::Adapter)> {
    let found = listed().into_iter().find(|(facts, _)| facts.id == id);
    found.with_context(|| {
        format!("the adapter {id} is gone. `coord doctor` lists those that are left")
    })
}

fn listed() -> Vec<(Adapter, wgpu::Adapter)> {
    let settings = InstanceDescriptor::new_without_display_handle_from_env();
    let mut all = pollster::block_on(Instance::new(settings).enumerate_adapters(Backends::PRIMARY));
    // Windows shows a card through both, and Vulkan needs no compiler beside the program.
    let of_vulkan = all.iter().map(wgpu::Adapter::get_info);
    let of_vulkan: Vec<_> = of_vulkan.filter(|it| it.backend == wgpu::Backend::Vulkan).collect();
    all.retain(|adapter| {
        let own = adapter.get_info();
        own.backend == wgpu::Backend::Vulkan
            || !of_vulkan.iter().any(|it| (it.vendor, it.device) == (own.vendor, own.device))
    });
    let mut listed: Vec<(Adapter, _)> = Vec::new();
    let mut cards = Vec::new();
    for adapter in all {
        let info = adapter.get_info();
        // A card may also have two Vulkan drivers.
        let address = info.device_pci_bus_id;
        if info.backend == wgpu::Backend::Vulkan && !address.is_empty() && cards.contains(&address)
        {
            continue;
        }
        cards.push(address);
        listed.push((describe(&adapter, listed.len()), adapter));
    }
    listed
}

fn describe(adapter: &wgpu::Adapter, index: usize) -> Adapter {
    let info = adapter.get_info();
    let kind = match info.device_type {
        DeviceType::DiscreteGpu => AdapterKind::Discrete,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu => AdapterKind::Integrated,
        DeviceType::Cpu | DeviceType::Other => AdapterKind::Software,
    };
    let api = match info.backend {
        wgpu::Backend::Dx12 => "DirectX 12",
        wgpu::Backend::Metal => "Metal",
        _ => "Vulkan",
    };
    let memory_bytes = match kind {
        AdapterKind::Software => coord_os::memory::limit(),
        _ => native::memory_bytes(adapter),
    };
    let limits = adapter.limits();
    let has_subgroups = adapter.features().contains(Features::SUBGROUP);
    let driver = match info.backend {
        // It is a part of the system.
        wgpu::Backend::Metal => sysinfo::System::long_os_version().unwrap_or_default(),
        _ => format!("{} {}", info.driver, info.driver_info).trim().into(),
    };
    let lacks = match memory_bytes {
        None => Some("its driver does not tell how much memory it has"),
        Some(_) if !least_limits().check_limits(&limits) => {
            Some("its limits are below those that the kernels need")
        }
        // Only that compiler gives subgroups. The old one allows no barrier in a loop whose length is
        // read from a buffer, as attention's are.
        Some(_) if info.backend == wgpu::Backend::Dx12 && !has_subgroups => {
            Some("DirectX 12 needs Microsoft's dxcompiler.dll beside the program")
        }
        Some(_) => None,
    };
    Adapter {
        // Cards of one kind differ only in their place in the list.
        id: format!("wgpu-{index}-{:04x}-{:04x}", info.vendor, info.device),
        name: info.name,
        api: api.into(),
        driver,
        kind,
        is_nvidia: info.vendor == NVIDIA,
        memory_bytes: memory_bytes.unwrap_or(0),
        has_f16: adapter.features().contains(Features::SHADER_F16),
        has_subgroups,
        unusable: lacks.map(String::from),
    }
}

/// What a device is opened with, but for the sizes that it may have more of.
pub(crate) fn least_limits() -> Limits {
    Limits {
        max_storage_buffers_per_shader_stage: crate::kernel::MOST_BUFFERS as u32,
        max_compute_workgroup_storage_size: WORKGROUP_BYTES,
        ..Limits::downlevel_defaults()
    }
}
