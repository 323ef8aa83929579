//! A job's numbers as TensorBoard's event files: the runs `train` and `valid`, with scalars only.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coord_job::StepMetrics;
use coord_os::folder::OpenFolder;
use coord_records::Writer;
use coord_telemetry::unix_time;
use prost::Message;

/// The status of a session that starts.
const START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, tag = "3")]
    file_version: String,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session: Option<Session>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

#[derive(Message)]
struct Session {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// A failure to write is a warning, once: charts are not worth a job.
pub struct TensorBoard {
    train: Run,
    valid: Run,
}

impl TensorBoard {
    /// Makes the folder, so that one which cannot be written is known before step 1.
    pub fn create(folder: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(folder)?;
            tempfile::tempfile_in(folder)?;
            OpenFolder::open(folder).map(Arc::new)
        };
        let logdir = open().with_context(|| {
            format!(
                "cannot use {} as --tensorboard_logdir. Name a folder that you may write",
                folder.display()
            )
        })?;
        let run = |name| Run { logdir: logdir.clone(), name, file: None, has_failed: false };
        Ok(Self { train: run("train"), valid: run("valid") })
    }

    pub fn record_step(&mut self, metrics: &StepMetrics) {
        let own = [
            ("loss", metrics.loss),
            ("learning_rate", Some(metrics.learning_rate)),
            ("grad_norm", metrics.grad_norm),
            ("tokens", Some(metrics.tokens as f64)),
            ("world_size", Some(metrics.world_size.into())),
        ];
        let parts = metrics.loss_parts.iter().map(|(name, value)| (name.as_str(), *value));
        let finite = own.into_iter().chain(parts).filter_map(|(name, value)| Some((name, value?)));
        self.train.record(metrics.step, metrics.time, finite);
    }

    pub fn record_evaluation(&mut self, step: u64, results: &BTreeMap<String, f64>) {
        let values = results.iter().map(|(name, value)| (name.as_str(), *value));
        self.valid.record(step, unix_time(), values.filter(|(name, _)| *name != "global_step"));
    }
}

struct Run {
    /// It may lie in the job's folder, and move with it.
    logdir: Arc<OpenFolder>,
    name: &'static str,
    /// With the last step in it.
    file: Option<(File, u64)>,
    has_failed: bool,
}

impl Run {
    fn record<'a>(&mut self, step: u64, time: f64, values: impl Iterator<Item = (&'a str, f64)>) {
        let values =
            values.map(|(tag, value)| Scalar { tag: tag.into(), value: Some(value as f32) });
        let summary = Some(Summary { values: values.collect() });
        if !self.has_failed
            && let Err(error) =
                self.append(Event { wall_time: time, step, summary, ..Event::default() })
        {
            tracing::warn!(
                "no more `{}` charts are written to --tensorboard_logdir: {error:#}",
                self.name
            );
            self.has_failed = true;
        }
    }

    fn append(&mut self, event: Event) -> Result<()> {
        let mut records = Writer::new(Vec::new());
        let Event { wall_time, step, .. } = event;
        let (file, last_step) = match &mut self.file {
            Some(open) => open,
            None => {
                let file_version = "brain.Event:2".into();
                records.write(
                    &Event { wall_time, file_version, ..Event::default() }.encode_to_vec(),
                )?;
                let folder = self.logdir.path().context("it has been deleted")?.join(self.name);
                fs::create_dir_all(&folder)?;
                // TensorBoard reads a run's files in the order of their names.
                let name = format!("events.out.tfevents.{:.6}.coord", unix_time());
                self.file.insert((File::create_new(folder.join(name))?, u64::MAX))
            }
        };
        if step <= std::mem::replace(last_step, step) {
            // This makes TensorBoard forget what an earlier attempt wrote from this step on.
            let session = Some(Session { status: START });
            records
                .write(&Event { wall_time, step, session, ..Event::default() }.encode_to_vec())?;
        }
        records.write(&event.encode_to_vec())?;
        Ok(file.write_all(&records.into_inner())?)
    }
}
