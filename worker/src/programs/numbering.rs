//! The numbers by which CUDA knows a host's GPUs. Some programs, such as DeepSpeed, take nothing
//! else in CUDA_VISIBLE_DEVICES.

use anyhow::Result;

use crate::devices;

/// More than a host has. CUDA reads a list up to its first number that names no device.
const MAX_DEVICES: u32 = 64;

/// In the order of the bus, whatever the worker's own CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER
/// say. Empty if one of them has no number, as is so for most MIG slices.
pub async fn numbers_of(uuids: &[String]) -> Result<Vec<u32>> {
    if uuids.is_empty() {
        return Ok(vec![]);
    }
    let all: Vec<_> = (0..MAX_DEVICES).map(|number| number.to_string()).collect();
    let mut by_number = named_by(&all.join(",")).await?;
    // A slice hides the other devices in a list, so each number is then tried alone.
    if by_number.iter().any(|uuid| uuid.starts_with("MIG-")) {
        by_number.clear();
        for number in &all {
            let Some(uuid) = named_by(number).await?.pop() else { break };
            by_number.push(uuid);
        }
    }
    let number = |uuid| Some(by_number.iter().position(|it| it == uuid)? as u32);
    Ok(uuids.iter().map(number).collect::<Option<_>>().unwrap_or_default())
}

async fn named_by(list: &str) -> Result<Vec<String>> {
    let variables = [("CUDA_VISIBLE_DEVICES", list), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID")];
    let only_cuda = devices::Offer::Any { takes_adapters: false, cpu_slots: 0 };
    Ok(devices::probe(only_cuda, &variables).await?.gpus.into_iter().map(|gpu| gpu.uuid).collect())
}
