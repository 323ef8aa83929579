//! What is left out of several files that are named. A shell passes on a glob without quotes as
//! separate words, with the card and the held-out splits among them.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::metadata::{check_finished, tells_of_data};
use super::pattern::Pattern;
use super::rules::{Purpose, Rules};
use super::splits::Splits;
use super::{first_of, folder_of};

#[derive(Default)]
pub struct LeftOut {
    pub splits: Splits,
    pub metadata: Vec<PathBuf>,
    pub held_out: Vec<PathBuf>,
}

impl LeftOut {
    /// Takes them out of `given`, which has each pattern's files.
    pub fn take(given: &mut [(&Pattern, Vec<PathBuf>)], rules: &Rules) -> Result<Self> {
        let mut left_out = Self::default();
        if given.len() < 2 {
            return Ok(left_out);
        }
        let is_held_out = rules.held_out_test();
        let mut folders = BTreeMap::<_, Vec<_>>::new();
        for (pattern, files) in given {
            left_out.held_out.extend(files.extract_if(.., |file| is_held_out(file)));
            if pattern.is_word {
                folders.entry(folder_of(Path::new(&pattern.text))).or_default().push(files);
            }
        }
        for words in folders.values_mut().filter(|words| words.len() > 1) {
            for files in words.iter_mut() {
                files.iter().try_for_each(|file| check_finished(file))?;
                left_out.metadata.extend(files.extract_if(.., |file| tells_of_data(file)));
            }
            left_out.take_splits(words, rules.purpose);
        }
        // Each split may have a folder of its own.
        let mut words: Vec<_> = folders.into_values().flatten().collect();
        left_out.take_splits(&mut words, rules.purpose);
        Ok(left_out)
    }

    /// Files of no split stay, since they were named.
    fn take_splits(&mut self, words: &mut [&mut Vec<PathBuf>], purpose: Purpose) {
        let files: Vec<_> = words.iter().flat_map(|files| files.iter().cloned()).collect();
        let Some(Splits { train, validation, test, .. }) = Splits::by_file_names(&files, false)
        else {
            return;
        };
        match purpose {
            _ if train.is_empty() || validation.is_empty() && test.is_empty() => return,
            Purpose::Listing => return,
            Purpose::Evaluation => self.splits.train.extend(train),
            Purpose::Training => {
                self.splits.validation.extend(validation);
                self.splits.test.extend(test);
            }
        }
        let taken: HashSet<_> = self.splits.parts().into_iter().flat_map(|it| &*it).collect();
        words.iter_mut().for_each(|files| files.retain(|file| !taken.contains(file)));
    }

    pub fn announce(&self, evaluates_validation: bool) {
        let part = |title: &str, files: &[PathBuf]| {
            (!files.is_empty()).then(|| format!("{title} ({})", first_of(files)))
        };
        let validation =
            if evaluates_validation { "validation, to evaluate it" } else { "validation" };
        let guessed = [
            part("train", &self.splits.train),
            part(validation, &self.splits.validation),
            part("test", &self.splits.test),
            part("metadata", &self.metadata),
        ];
        let guessed: Vec<_> = guessed.into_iter().flatten().collect();
        if !guessed.is_empty() {
            let guessed = guessed.join(", ");
            tracing::info!("leaving out {guessed}. To have every file read, join them with commas");
        }
        if let Some(held_out) = part("what --eval_file names", &self.held_out) {
            tracing::info!("leaving out {held_out}");
        }
    }
}
