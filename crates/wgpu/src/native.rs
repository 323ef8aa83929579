//! What wgpu does not tell of an adapter, and its own API does.
#![allow(unsafe_code)]

use wgpu::Adapter;

/// The memory that its buffers lie in, whole.
pub fn memory_bytes(adapter: &Adapter) -> Option<u64> {
    match adapter.get_info().backend {
        #[cfg(not(target_vendor = "apple"))]
        wgpu::Backend::Vulkan => of_vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => of_directx(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => of_metal(adapter),
        _ => None,
    }
}

#[cfg(not(target_vendor = "apple"))]
fn of_vulkan(adapter: &Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the adapter is only asked, and the handle is one of the instance that it is given to.
    let memory = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0).map(|heap| heap.size).max()
}

#[cfg(windows)]
fn of_directx(adapter: &Adapter) -> Option<u64> {
    // SAFETY: the adapter is only asked, and the call has no preconditions.
    let facts = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>()?.raw_adapter().GetDesc1().ok()? };
    let is_integrated = adapter.get_info().device_type == wgpu::DeviceType::IntegratedGpu;
    let shared = if is_integrated { facts.SharedSystemMemory } else { 0 };
    Some((facts.DedicatedVideoMemory + shared) as u64)
}

#[cfg(target_vendor = "apple")]
fn of_metal(adapter: &Adapter) -> Option<u64> {
    use objc2_metal::MTLDevice;
    // SAFETY: the adapter is only asked.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>()? };
    Some(adapter.raw_device().recommendedMaxWorkingSetSize())
}
