//! Which failures before step 1 are refusals. Kubernetes never retries a refusal, and there the
//! workers or the store may be away for a while, as during a drain.

use anyhow::Result;
use coord_config::Settings;
use coord_job::OrRefuse;
use coord_store::Unavailable;

#[derive(Debug, thiserror::Error)]
#[error("the workers of --discover are not ready")]
struct WorkersAway;

#[derive(Clone, Copy)]
pub struct Outages {
    are_retried: bool,
}

impl Outages {
    pub fn of(settings: &Settings) -> Self {
        Self { are_retried: settings.placement.workers.discover.is_some() }
    }

    /// For a failure to find or hold the workers.
    pub fn of_workers<T>(self, result: Result<T>) -> Result<T> {
        result.map_err(|error| if self.are_retried { error.context(WorkersAway) } else { error })
    }

    pub fn refuse_the_rest<T>(self, result: Result<T>) -> Result<T> {
        let is_outage =
            |error: &anyhow::Error| error.is::<WorkersAway>() || error.is::<Unavailable>();
        match result {
            Err(error) if self.are_retried && is_outage(&error) => Err(error),
            other => other.or_refuse(),
        }
    }
}
