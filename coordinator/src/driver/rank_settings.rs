//! What every rank process of a launch is started with. A worker keeps the orphans of an earlier
//! launch only if they were started with the same.

use std::collections::BTreeMap;

use coord_cluster::pool::is_shared_nccl_variable;
use coord_job::Supervision;
use serde::Serialize;
use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub struct RankSettings {
    pub supervision: Supervision,
    pub environment: BTreeMap<String, String>,
    hash: u64,
}

impl RankSettings {
    /// `threads` is what the user has asked for. Of `variables`, NCCL's are passed on.
    pub fn new(
        job: &impl Serialize,
        supervision: Supervision,
        threads: Option<u32>,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let environment = variables.filter(|(name, _)| is_shared_nccl_variable(name)).collect();
        let hash = xxh3_64(canonical_json(job, supervision, threads, &environment).as_bytes());
        Self { supervision, environment, hash }
    }

    /// For a host whose ranks have these GPUs, by UUID and in the order of their slots.
    pub fn hash_on(&self, gpus: &[Option<&str>]) -> u64 {
        xxh3_64_with_seed(json!(gpus).to_string().as_bytes(), self.hash)
    }
}

/// Its keys are sorted, so it depends neither on the order of fields nor on the compiler.
fn canonical_json(
    job: &impl Serialize,
    Supervision { heartbeat_timeout, orphan_timeout, checksum_interval }: Supervision,
    threads: Option<u32>,
    environment: &BTreeMap<String, String>,
) -> String {
    let mut settings = json!({
        "job": job,
        "heartbeat_timeout": heartbeat_timeout.as_secs_f64(),
        "orphan_timeout": orphan_timeout.as_secs_f64(),
        "checksum_interval": checksum_interval,
        "threads": threads,
        "environment": environment,
    });
    settings.sort_all_objects();
    settings.to_string()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::time::Duration;

    use super::*;

    const SUPERVISION: Supervision = Supervision {
        heartbeat_timeout: Duration::from_millis(1500),
        orphan_timeout: Duration::from_secs(600),
        checksum_interval: 200,
    };

    #[test]
    fn the_hashed_text_is_defined() {
        #[derive(Serialize)]
        struct Job {
            train: bool,
            steps: u64,
        }
        let environment = [("NCCL_DEBUG".into(), "INFO".into())].into();
        assert_eq!(
            canonical_json(&Job { train: true, steps: 5 }, SUPERVISION, None, &environment),
            concat!(
                r#"{"checksum_interval":200,"environment":{"NCCL_DEBUG":"INFO"},"heartbeat_timeout":1.5,"#,
                r#""job":{"steps":5,"train":true},"orphan_timeout":600.0,"threads":null}"#
            )
        );
    }

    #[test]
    fn only_what_reaches_a_rank_changes_the_hash() {
        let hash = |steps: u64, supervision, threads, variable: &str, gpus: &[Option<&str>]| {
            let variables = [(variable.to_owned(), "1".to_owned())].into_iter();
            RankSettings::new(&json!({ "steps": steps }), supervision, threads, variables)
                .hash_on(gpus)
        };
        let gpus = [Some("GPU-a"), Some("GPU-b")];
        let usual = hash(5, SUPERVISION, None, "HOME", &gpus);
        assert_eq!(hash(5, SUPERVISION, None, "NCCL_HOSTID", &gpus), usual);
        let all = [
            usual,
            hash(6, SUPERVISION, None, "HOME", &gpus),
            hash(5, Supervision { checksum_interval: 1, ..SUPERVISION }, None, "HOME", &gpus),
            hash(5, SUPERVISION, Some(2), "HOME", &gpus),
            hash(5, SUPERVISION, None, "NCCL_DEBUG", &gpus),
            hash(5, SUPERVISION, None, "HOME", &[gpus[1], gpus[0]]),
            hash(5, SUPERVISION, None, "HOME", &[None]),
            hash(5, SUPERVISION, None, "HOME", &[None, None]),
        ];
        assert_eq!(HashSet::from(all).len(), all.len());
    }
}
