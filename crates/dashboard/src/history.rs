//! What is known of a job from its files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_folder::status::{self, Status};
use coord_folder::{EVALUATIONS_FILE, EVENTS_FILE, METRICS_FILE, RUN_EVENTS_FILE};
use serde::{Serialize, Serializer};

use crate::evaluations::Evaluations;
use crate::log_reader::LogReader;
use crate::steps::{Steps, Tile, TileId};
use crate::timeline::Timeline;

/// All that the page and Prometheus are told of a job.
#[derive(Serialize)]
pub struct View<'a> {
    /// The folder's own name, without its path.
    pub name: String,
    pub status: Status,
    pub steps: &'a Steps,
    /// All steps in one tile, which is made only for a page.
    #[serde(serialize_with = "overview_of")]
    overview: &'a Steps,
    whole_run: WholeRun,
    pub evaluations: &'a Evaluations,
    pub events: &'a Timeline,
    /// A sentence for each file with lines that were passed over.
    pub damage: Vec<String>,
    #[serde(skip)]
    metrics_file: &'a Path,
}

fn overview_of<S: Serializer>(steps: &Steps, to: S) -> Result<S::Ok, S::Error> {
    steps.overview().serialize(to)
}

/// Over all launches, without the time between them, and without what a fork began with.
#[derive(Serialize)]
struct WholeRun {
    began_at: Option<f64>,
    /// Or when it was last heard of.
    ended_at: Option<f64>,
    seconds: f64,
    tokens: u64,
    model_flops: f64,
    /// How long that arithmetic would take at the cards' peak.
    seconds_at_peak: f64,
}

impl View<'_> {
    /// Those below the overview.
    pub fn finer_tiles(&self) -> Result<Vec<(TileId, String)>> {
        let pack = |id| Ok((id, self.steps.tile(self.metrics_file, id)?.packed()?));
        self.steps.finer_tiles().map(pack).collect()
    }
}

pub struct History {
    folder: PathBuf,
    steps: LogReader<Steps>,
    evaluations: LogReader<Evaluations>,
    events: LogReader<Timeline>,
}

impl History {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            steps: LogReader::new(folder.join(METRICS_FILE)),
            evaluations: LogReader::new(folder.join(EVALUATIONS_FILE)),
            events: LogReader::new(folder.join(EVENTS_FILE)),
        }
    }

    /// Starts again if the job's folder has moved.
    pub fn follow(&mut self, folder: &Path) {
        if self.folder != folder {
            *self = Self::new(folder);
        }
    }

    /// `None` if the job has gone back since that revision of its steps.
    pub fn tile(&mut self, revision: &str, id: TileId) -> Result<Option<Tile>> {
        self.steps.catch_up()?;
        let steps = &self.steps.summary;
        (steps.revision == revision).then(|| steps.tile(self.steps.path(), id)).transpose()
    }

    pub fn view(&mut self) -> Result<View<'_>> {
        // A report may be read by those who may not know the page's address.
        let status = Status { page: None, ..status::read(&self.folder)? };
        let is_live = status::has_coordinator(&self.folder);
        self.steps.catch_up()?;
        self.evaluations.catch_up()?;
        let events =
            self.folder.join(if status.restarts.is_some() { RUN_EVENTS_FILE } else { EVENTS_FILE });
        if self.events.path() != events {
            self.events = LogReader::new(events);
        }
        self.events.catch_up()?;
        let path = self.folder.canonicalize().unwrap_or_default();
        let damage = [
            self.steps.damage(is_live),
            self.evaluations.damage(is_live),
            self.events.damage(is_live),
        ];
        let steps = &self.steps.summary;
        Ok(View {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            whole_run: self.whole_run(&status)?,
            status,
            steps,
            overview: steps,
            evaluations: &self.evaluations.summary,
            events: &self.events.summary,
            damage: damage.into_iter().flatten().collect(),
            metrics_file: self.steps.path(),
        })
    }

    fn whole_run(&self, status: &Status) -> Result<WholeRun> {
        let (steps, events) = (&self.steps.summary, &self.events.summary);
        let at_fork = events.newest("forked").map(|it| steps.totals_at(self.steps.path(), it.step));
        let (start, end) = (at_fork.transpose()?.unwrap_or_default(), steps.totals());
        // Launches of earlier releases kept no account of their time, but their steps tell most of it.
        let seconds = end.microseconds.saturating_sub(start.microseconds) as f64 / 1e6;
        let stepped_at = status.stepped_at.or(steps.newest.map(|step| step.time));
        // Later launches have trained nothing, and so do not move the end.
        let ends =
            || ["stopped", "finished", "failed"].into_iter().flat_map(|kind| events.times(kind));
        let ended_at = match stepped_at {
            Some(at) => ends().filter(|&end| end >= at).reduce(f64::min).or(stepped_at),
            None => ends().reduce(f64::max),
        };
        Ok(WholeRun {
            began_at: events.began_at,
            ended_at,
            seconds: status.time_spent.map_or(seconds, |spent| spent.total().max(seconds)),
            tokens: end.tokens.saturating_sub(start.tokens),
            model_flops: end.model_flops - start.model_flops,
            seconds_at_peak: end.seconds_at_peak - start.seconds_at_peak,
        })
    }
}
