//! Keeps up with a job's files, reading each line once unless the job goes back.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_folder::status::{self, Status};
use coord_folder::{EVALUATIONS_FILE, EVENTS_FILE, METRICS_FILE, Tail};
use serde::Serialize;

use crate::series::{Series, Speed};
use crate::timeline::Timeline;

/// All that the page and Prometheus are told.
#[derive(Serialize)]
pub struct View<'a> {
    /// The folder's own name, without its path.
    pub name: String,
    pub time: f64,
    pub status: Status,
    pub speed: Option<Speed>,
    pub steps: &'a Series,
    pub evaluations: &'a Series,
    pub events: &'a Timeline,
    /// A sentence for each file with lines that were passed over.
    pub damage: Vec<String>,
}

pub struct History {
    folder: PathBuf,
    steps: Digest<Series>,
    evaluations: Digest<Series>,
    events: Digest<Timeline>,
}

impl History {
    pub fn new(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            steps: Digest::new(folder.join(METRICS_FILE)),
            evaluations: Digest::new(folder.join(EVALUATIONS_FILE)),
            events: Digest::new(folder.join(EVENTS_FILE)),
        }
    }

    /// Starts again if the job's folder has moved.
    pub fn follow(&mut self, folder: &Path) {
        if self.folder != folder {
            *self = Self::new(folder);
        }
    }

    pub fn view(&mut self) -> Result<View<'_>> {
        // A report may be read by those who may not know the page's address.
        let status = Status { page: None, ..status::read(&self.folder)? };
        let is_live = status::has_coordinator(&self.folder);
        self.steps.catch_up(Series::push)?;
        self.evaluations.catch_up(Series::push)?;
        self.events.catch_up(Timeline::push)?;
        let joined = self.events.summary.newest("join").map_or(0.0, |mark| mark.time);
        let path = self.folder.canonicalize().unwrap_or_default();
        let damage = [
            self.steps.damage(is_live),
            self.evaluations.damage(is_live),
            self.events.damage(is_live),
        ];
        Ok(View {
            name: path.file_name().unwrap_or_default().to_string_lossy().into(),
            time: coord_telemetry::unix_time(),
            status,
            speed: self.steps.summary.speed(joined),
            steps: &self.steps.summary,
            evaluations: &self.evaluations.summary,
            events: &self.events.summary,
            damage: damage.into_iter().flatten().collect(),
        })
    }
}

/// A file of JSON Lines, and what has been made of it so far.
struct Digest<T> {
    tail: Tail,
    summary: T,
    lines: u64,
    /// The first line that was passed over, and how many were.
    passed_over: Option<(u64, u64)>,
}

impl<T: Default> Digest<T> {
    fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), summary: T::default(), lines: 0, passed_over: None }
    }

    fn catch_up<Line: serde::de::DeserializeOwned>(
        &mut self,
        take: impl Fn(&mut T, Line) -> bool,
    ) -> Result<()> {
        if self.tail.restart_if_rewritten() {
            self.summary = T::default();
            self.lines = 0;
            self.passed_over = None;
        }
        self.tail.read(u64::MAX, |line| {
            self.lines += 1;
            if !serde_json::from_slice(line).is_ok_and(|line| take(&mut self.summary, line)) {
                self.passed_over.get_or_insert((self.lines, 0)).1 += 1;
            }
        })
    }

    /// While the job is live, a last line without its end is only being written.
    fn damage(&self, is_live: bool) -> Option<String> {
        let is_torn = !is_live && self.tail.has_unread_bytes();
        let (first, count) = self.passed_over.or(is_torn.then_some((self.lines + 1, 0)))?;
        let count = count + u64::from(is_torn);
        let file = self.tail.path().file_name()?.display();
        let others = if count > 1 { format!(", with {} more", count - 1) } else { String::new() };
        Some(format!("{file}:{first} is damaged or out of order, and is left out{others}"))
    }
}
