//! Each card's load, memory, temperature and power.

use anyhow::Result;
use coord_job::GpuStats;
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};

/// NVML hangs with the driver, so a process that lives long leaves this to a child.
pub struct Sensors(Nvml);

impl Sensors {
    pub fn open() -> Result<Self> {
        Ok(Self(Nvml::init()?))
    }

    /// `None` for a card that has been lost.
    pub fn read(&self, uuid: &str) -> Option<GpuStats> {
        let device = self.0.device_by_uuid(uuid).ok()?;
        let memory = device.memory_info().ok();
        let watts = |milliwatts| f64::from(milliwatts) / 1e3;
        Some(GpuStats {
            utilization: device.utilization_rates().ok().map(|it| f64::from(it.gpu) / 100.0),
            memory_used_bytes: memory.as_ref().map(|it| it.used),
            memory_total_bytes: memory.map(|it| it.total),
            temperature_celsius: device.temperature(TemperatureSensor::Gpu).ok(),
            power_watts: device.power_usage().ok().map(watts),
            power_limit_watts: device.enforced_power_limit().ok().map(watts),
            clock_mhz: device.clock_info(Clock::SM).ok(),
            throttled_by: device.current_throttle_reasons().ok().and_then(cause).map(String::from),
        })
    }
}

fn cause(reasons: ThrottleReasons) -> Option<&'static str> {
    let heat = ThrottleReasons::SW_THERMAL_SLOWDOWN | ThrottleReasons::HW_THERMAL_SLOWDOWN;
    let alarm = ThrottleReasons::HW_SLOWDOWN | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN;
    // Heat raises the general alarm too, so it comes first.
    let causes = [(heat, "temperature"), (alarm, "hardware")];
    causes.into_iter().find(|&(bits, _)| reasons.intersects(bits)).map(|(_, name)| name)
}
