//! What becomes of a line or row that cannot be read: a refusal, or a place in one report.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use coord_job::counted;

const PLACES_SHOWN: usize = 5;
/// After this many bad lines, a file is judged without waiting for its end.
const ENOUGH_TO_JUDGE: u64 = 10_000;

/// What was skipped in each file, until it is reported. A file may be read more than once.
static SKIPPED: Mutex<BTreeMap<String, Option<BadLines>>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub enum Place {
    Line(u64),
    Row(u64),
    /// An item of a JSON array, and the line on which it starts.
    Item(u64, u64),
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(line) => write!(formatter, "line {line}"),
            Self::Row(row) => write!(formatter, "row {row}"),
            Self::Item(item, line) => write!(formatter, "line {line}, item {item}"),
        }
    }
}

/// A row that is sound, and does not hold its text where that is looked for.
#[derive(Debug)]
pub struct WrongField(pub String);

impl fmt::Display for WrongField {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Default)]
pub struct BadLines {
    skip: bool,
    good: u64,
    bad: u64,
    places: Vec<Place>,
    first_cause: String,
}

impl BadLines {
    pub fn new(skip: bool) -> Self {
        Self { skip, ..Self::default() }
    }

    pub fn are_skipped(&self) -> bool {
        self.skip
    }

    /// Takes the outcome of reading one line or row, and fails unless reading may go on.
    pub fn judge(&mut self, place: Place, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else {
            self.good += 1;
            return Ok(());
        };
        // The other rows are then likely to be the same.
        ensure!(self.skip || self.good > 0 || !error.is::<WrongField>(), "{place}: {error:#}");
        ensure!(self.skip, "{place}: {error:#}. --skip_bad_lines leaves out a few such lines");
        self.bad += 1;
        if self.bad == 1 {
            self.first_cause = format!("{place}: {error:#}");
        }
        self.places.extend((self.places.len() < PLACES_SHOWN).then_some(place));
        if self.bad >= ENOUGH_TO_JUDGE { self.check_share() } else { Ok(()) }
    }

    fn check_share(&self) -> Result<()> {
        let Self { good, bad, first_cause, .. } = self;
        if bad > good {
            let all = good + bad;
            bail!(
                "{first_cause}. {bad} of {all} lines cannot be read, too many for --skip_bad_lines"
            );
        }
        Ok(())
    }

    /// At the end of the file called `name`.
    pub fn finish(&self, name: &str) -> Result<()> {
        self.check_share()?;
        if self.bad > 0 {
            SKIPPED.lock().unwrap().entry(name.into()).or_insert_with(|| Some(self.clone()));
        }
        Ok(())
    }
}

/// Says what has been skipped and was not said before.
pub fn report() {
    let mut skipped = SKIPPED.lock().unwrap();
    let files =
        Vec::from_iter(skipped.iter_mut().filter_map(|(name, it)| Some((name, it.take()?))));
    let count: u64 = files.iter().map(|(_, file)| file.bad).sum();
    let places = files
        .iter()
        .flat_map(|(name, file)| file.places.iter().map(move |place| format!("{name}: {place}")));
    let places = Vec::from_iter(places.take(PLACES_SHOWN)).join("; ");
    if let Some((_, first)) = files.first() {
        let lines = counted(count, "bad line");
        let more = if count > PLACES_SHOWN as u64 { "; and more" } else { "" };
        tracing::warn!("skipped {lines}: {places}{more}\n{}", first.first_cause);
    }
}
