//! How a GPU is doing, by NVML.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a card or a MIG slice does not tell is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuStats {
    /// The share of the time in which a kernel ran.
    pub utilization: Option<f64>,
    /// By all processes.
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    pub temperature_celsius: Option<u32>,
    pub power_watts: Option<f64>,
    pub power_limit_watts: Option<f64>,
    /// Of the multiprocessors.
    pub clock_mhz: Option<u32>,
    /// Why that clock is held down: `temperature`, or `hardware` for an alarm of the board or its
    /// power supply. A busy card is often at its power limit, so that does not count.
    pub throttled_by: Option<String>,
}

/// The name, help and value of one of Prometheus's gauges.
type Gauge = (&'static str, &'static str, fn(&GpuStats) -> Option<f64>);

impl GpuStats {
    pub const GAUGES: [Gauge; 7] = [
        ("gpu_utilization_ratio", "The share of the time in which a kernel ran.", |it| {
            it.utilization
        }),
        ("gpu_memory_used_bytes", "Memory in use by all processes.", |it| {
            Some(it.memory_used_bytes? as f64)
        }),
        ("gpu_temperature_celsius", "The chip's temperature.", |it| {
            it.temperature_celsius.map(f64::from)
        }),
        ("gpu_power_watts", "The power that the card draws.", |it| it.power_watts),
        ("gpu_power_limit_watts", "The most that it may draw.", |it| it.power_limit_watts),
        ("gpu_clock_hertz", "The multiprocessors' clock.", |it| {
            Some(f64::from(it.clock_mhz?) * 1e6)
        }),
        ("gpu_throttled", "1 while heat or a hardware alarm slows it.", |it| {
            it.clock_mhz.map(|_| f64::from(it.throttled_by.is_some()))
        }),
    ];
}

impl fmt::Display for GpuStats {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gibibytes = |bytes: u64| bytes as f64 / f64::from(1 << 30);
        let memory = self.memory_used_bytes.zip(self.memory_total_bytes);
        let power = self.power_watts.zip(self.power_limit_watts);
        let parts = [
            self.utilization.map(|share| format!("{:.0}% load", 100.0 * share)),
            memory.map(|(used, all)| format!("{:.1}/{:.1} GiB", gibibytes(used), gibibytes(all))),
            self.temperature_celsius.map(|degrees| format!("{degrees} °C")),
            power.map(|(watts, limit)| format!("{watts:.0}/{limit:.0} W")),
            self.throttled_by.as_ref().map(|cause| format!("throttled by {cause}")),
        ];
        formatter.write_str(&Vec::from_iter(parts.into_iter().flatten()).join(", "))
    }
}
