//! Which of the files that were found are read, and the line that says so.

use std::collections::BTreeSet;
use std::mem::take;
use std::path::PathBuf;

use anyhow::{Result, bail};
use coord_corpus::text::is_stream;

use super::first_of;
use super::metadata::input_for;
use super::named::LeftOut;
use super::pattern::Pattern;
use super::rules::{Purpose, Rules};
use super::splits::{Splits, larger_total, stray_held_out};
use super::walk::{Found, walk};

#[derive(Default)]
pub struct Selection {
    pub files: Vec<PathBuf>,
    /// The validation splits that go with them.
    pub validation: Vec<PathBuf>,
    purpose: Purpose,
    reports: Vec<Report>,
    left_out: LeftOut,
}

/// What became of one folder or glob.
struct Report {
    pattern: Pattern,
    /// The name of the split that is read, if there are splits.
    split: Option<&'static str>,
    read: Vec<PathBuf>,
    unread: Splits,
    metadata: Vec<PathBuf>,
    held_out: Vec<PathBuf>,
}

impl Selection {
    pub fn of(patterns: &[Pattern], rules: &Rules) -> Result<Self> {
        let mut selection = Self { purpose: rules.purpose, ..Self::default() };
        let mut given = Vec::new();
        for pattern in patterns {
            let first = &pattern.matches[0];
            if pattern.is_literal() && (!first.is_dir() || is_stream(first)) {
                given.push((pattern, vec![input_for(first)]));
                continue;
            }
            let report = Report::of(pattern, walk(pattern, rules)?, rules.purpose)?;
            given.push((pattern, report.read.clone()));
            selection.validation.extend(report.unread.validation.iter().cloned());
            selection.reports.push(report);
        }
        selection.left_out = LeftOut::take(&mut given, rules)?;
        selection.files = given.into_iter().flat_map(|(_, files)| files).collect();
        let LeftOut { splits, metadata, held_out } = &selection.left_out;
        selection.validation.extend(splits.validation.iter().cloned());
        if selection.files.is_empty() && held_out.is_empty() && !metadata.is_empty() {
            bail!(
                "only cards and metadata are named ({}). Name the data, or join these with commas to have them read",
                first_of(metadata)
            );
        } else if selection.files.is_empty() {
            let patterns: Vec<_> = patterns.iter().map(|pattern| &*pattern.text).collect();
            bail!(
                "--eval_file names every file of {}, so none is left to train on. Name fewer there, or give --do_eval in its place to evaluate on the training data",
                patterns.join(",")
            );
        }
        // `data,data/validation.txt` asks to train on it.
        let read: BTreeSet<_> = selection.files.iter().collect();
        selection.validation.retain(|file| !read.contains(file));
        Ok(selection)
    }

    /// Says what is read and what is not, wherever that is less than all.
    pub fn announce(&self, evaluates_validation: bool) {
        self.reports.iter().for_each(|report| report.announce(evaluates_validation));
        self.left_out.announce(evaluates_validation);
        let mut seen = BTreeSet::new();
        if let Some(repeated) = self.files.iter().find(|&file| !seen.insert(file)) {
            tracing::warn!("{} is named more than once, and is read each time", repeated.display());
        }
        let has_splits = self.reports.iter().any(|report| report.split.is_some());
        if self.purpose == Purpose::Training
            && !has_splits
            && let Some(file) = stray_held_out(&self.files)
        {
            tracing::warn!(
                "{} is named like held-out data, and is read for training with the rest",
                file.display()
            );
        }
    }
}

impl Report {
    fn of(pattern: &Pattern, found: Found, purpose: Purpose) -> Result<Self> {
        let Found { mut files, mut data_sets, metadata, held_out } = found;
        if purpose != Purpose::Listing
            && let Some(splits) = Splits::by_file_names(&files, false)
        {
            if purpose == Purpose::Training {
                splits.check_others(&pattern.text)?;
            }
            data_sets.push(splits);
            files.clear();
        }
        let mut unread = Splits::default();
        for splits in &mut data_sets {
            unread.parts().into_iter().zip(splits.parts()).for_each(|(all, own)| all.append(own));
        }
        let (name, split) = match purpose {
            Purpose::Evaluation if !unread.validation.is_empty() => {
                ("validation", &mut unread.validation)
            }
            Purpose::Evaluation if !unread.test.is_empty() => ("test", &mut unread.test),
            _ => ("train", &mut unread.train),
        };
        let name = (!split.is_empty()).then_some(name);
        files.extend(take(split));
        let pattern = pattern.clone();
        let report = Self { pattern, split: name, read: files, unread, metadata, held_out };
        report.check_has_data().map(|()| report)
    }

    fn check_has_data(&self) -> Result<()> {
        let Self { pattern: Pattern { text, .. }, unread, metadata, .. } = self;
        let unread = [&unread.validation[..], &unread.test].concat();
        if !self.read.is_empty() || !self.held_out.is_empty() {
            Ok(())
        } else if !unread.is_empty() {
            bail!(
                "{text} has no train split, but only {}. Download that split, or name these files to train on them",
                self.names(&unread)
            )
        } else if !metadata.is_empty() {
            bail!(
                "{text} holds no data, but only {}. Download a data set's files with `hf download NAME --repo-type dataset --local-dir FOLDER`. \
                 If it has only a loading script, add `--revision refs/convert/parquet`, or run the script with `datasets` 3 and call save_to_disk",
                self.names(metadata)
            )
        } else if self.pattern.is_literal() {
            bail!("the folder {text} holds no shards and no text files")
        } else {
            bail!("`{text}` matches no shards and no text files; check the path")
        }
    }

    fn announce(&self, evaluates_validation: bool) {
        if let Some(total) = larger_total(&self.read)
            && self.pattern.is_literal()
            && self.held_out.is_empty()
        {
            let folder = &self.pattern.text;
            let count = self.read.len();
            tracing::warn!("{folder} has only {count} of the {total} files that their names count");
        }
        let part = |title: &str, files: &[PathBuf]| {
            (!files.is_empty()).then(|| format!("{title} ({})", self.names(files)))
        };
        let Splits { train, validation, test, other } = &self.unread;
        let mut validation = part("validation", validation);
        let evaluated = validation.take_if(|_| evaluates_validation);
        let left_out = [
            part("train", train),
            validation,
            part("test", test),
            part("what --eval_file names", &self.held_out),
            part("other files", other),
            part("metadata", &self.metadata),
        ];
        let left_out: Vec<_> = left_out.into_iter().flatten().collect();
        if left_out.is_empty() && evaluated.is_none() {
            return;
        }
        let read = match self.split {
            Some(split) => part(split, &self.read),
            None => (!self.read.is_empty()).then(|| self.names(&self.read)),
        };
        let clauses = [
            read.map(|read| format!("reading {read}")),
            evaluated.map(|evaluated| format!("evaluating on {evaluated}")),
            (!left_out.is_empty()).then(|| format!("leaving out {}", left_out.join(", "))),
        ];
        let clauses: Vec<_> = clauses.into_iter().flatten().collect();
        tracing::info!("{}: {}", self.pattern.text, clauses.join("; "));
    }

    fn names(&self, files: &[PathBuf]) -> String {
        let base = self.pattern.base();
        first_of(files.iter().map(|file| file.strip_prefix(base).unwrap_or(file)))
    }
}
