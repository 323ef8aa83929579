//! The flags of `coord launch` that say how it meets failures.

use std::time::Duration;

use clap::{Args, value_parser};
use coord_coordinator::{Retention, Tolerance};
use coord_job::Supervision;
use serde::{Serialize, Serializer};

const LONGEST: Duration = Duration::from_secs(30 * 24 * 3600);
const SHORTEST_HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Args, Clone, Serialize)]
pub struct FaultFlags {
    /// The fewest ranks to train with; below it the job saves and waits
    #[arg(long, help_heading = "Failures", value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub min_ranks: u32,
    /// The silence after which a rank or a host counts as lost
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "10s", value_parser = heartbeat_timeout)]
    #[serde(serialize_with = "seconds")]
    pub heartbeat_timeout: Duration,
    /// How long the ranks on --nodes go on without their coordinator
    #[arg(long, help_heading = "Failures", value_name = "TIME", default_value = "10m", value_parser = time)]
    #[serde(serialize_with = "seconds")]
    pub orphan_timeout: Duration,
    /// Steps between comparisons of the ranks' weights
    #[arg(long, help_heading = "Failures", value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(1..))]
    pub checksum_steps: u64,
    /// How many of the newest checkpoints to keep; 0 keeps all that the disk has room for
    #[arg(long, help_heading = "Failures", value_name = "N", default_value_t = 0)]
    pub keep_checkpoint_max: u64,
}

impl FaultFlags {
    pub fn tolerance(&self) -> Tolerance {
        let &Self { min_ranks, heartbeat_timeout, orphan_timeout, checksum_steps, .. } = self;
        Tolerance {
            min_ranks,
            supervision: Supervision {
                heartbeat_timeout,
                orphan_timeout,
                checksum_interval: checksum_steps,
            },
        }
    }

    /// `url` is the `--output_dir`, if that is in a bucket.
    pub fn retention(&self, url: Option<String>) -> Retention {
        Retention::new(Some(self.keep_checkpoint_max as usize).filter(|&count| count > 0), url)
    }
}

fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{}s", time.as_secs_f64()))
}

/// A bare number is seconds.
pub(super) fn time(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds = units.iter().find_map(|(unit, factor)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor)
    });
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|&time| time <= LONGEST)
        .ok_or("expected a time such as 30s, 10m or 2h, of 30 days at most")
}

pub(super) fn heartbeat_timeout(text: &str) -> Result<Duration, &'static str> {
    let timeout = Some(time(text)?).filter(|&time| time >= SHORTEST_HEARTBEAT_TIMEOUT);
    timeout.ok_or("expected 500ms or more, or healthy ranks would be taken for lost")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_take_a_unit_or_mean_seconds() {
        for (text, milliseconds) in [
            ("0", 0),
            ("5", 5000),
            ("1.5s", 1500),
            ("250ms", 250),
            ("10m", 600_000),
            ("2h", 7_200_000),
        ] {
            assert_eq!(time(text), Ok(Duration::from_millis(milliseconds)));
        }
        for text in ["", "s", "-1", "inf", "NaN", "1e9h", "5 days"] {
            assert!(time(text).is_err(), "{text}");
        }
    }
}
