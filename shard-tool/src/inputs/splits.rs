//! Tells a data set's splits from names, with the keywords of Hugging Face's `datasets`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::{common_folder, first_of, name_of, total_bytes};

/// Files of no split may be left out while they hold less than one part in this many.
const SMALL_SHARE: u64 = 20;
/// The extensions of scripts and pictures, which come with a data set.
const NO_DATA: [&str; 9] = ["py", "sh", "ipynb", "png", "jpg", "jpeg", "gif", "svg", "pdf"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Split {
    Train,
    Validation,
    Test,
}

#[derive(Debug, Default)]
pub struct Splits {
    pub train: Vec<PathBuf>,
    pub validation: Vec<PathBuf>,
    pub test: Vec<PathBuf>,
    /// Of another split, or of none.
    pub other: Vec<PathBuf>,
}

/// A split's keyword in a name.
struct Label {
    split: Split,
    /// The name's other words, which the splits of one data set share.
    rest: String,
}

impl Splits {
    /// `None` if the files are not divided into splits. Names that are known to be a data set's
    /// are believed; `test-results.txt` among a user's own texts is not.
    pub fn by_file_names(files: &[PathBuf], is_data_set: bool) -> Option<Self> {
        if files.iter().any(|file| matches!(numbered(&name_of(file)), Some(("train", _)))) {
            let name = |file: &Path| numbered(&name_of(file)).map(|(split, _)| split.to_owned());
            let named = files.iter().map(|file| (name(file).unwrap_or_default(), file.clone()));
            return Some(Self::by_split_names(named.collect()));
        }
        let labels = labels(files);
        let found: Vec<_> = labels.iter().flatten().collect();
        let kinds: HashSet<_> = found.iter().map(|label| label.split).collect();
        let has_train = kinds.contains(&Split::Train);
        let is_all = found.len() == files.len();
        let are_plain = !found.is_empty() && found.iter().all(|label| label.rest.is_empty());
        let is_divided = match is_data_set {
            true => has_train || is_all || are_plain,
            false if is_all => kinds.len() > 1 && (has_train || are_plain),
            false => are_alike(&found) && prevail(files, &labels),
        };
        is_divided.then(|| {
            let splits = labels.iter().map(|label| label.as_ref().map(|label| label.split));
            Self::of(splits.zip(files.iter().cloned()))
        })
    }

    /// Each file comes with the name that its data set gives its split.
    pub fn by_split_names(files: Vec<(String, PathBuf)>) -> Self {
        let exact: HashSet<_> = files.iter().filter_map(|(name, _)| keyword(name)).collect();
        // `train_sft` stands in for `train` only where there is none.
        let split = |name: &str| {
            keyword(name).or(label(name).map(|it| it.split).filter(|it| !exact.contains(it)))
        };
        Self::of(files.into_iter().map(|(name, file)| (split(&name), file)))
    }

    fn of(files: impl Iterator<Item = (Option<Split>, PathBuf)>) -> Self {
        let mut splits = Self::default();
        for (split, file) in files {
            match split {
                Some(Split::Train) => splits.train.push(file),
                Some(Split::Validation) => splits.validation.push(file),
                Some(Split::Test) => splits.test.push(file),
                None => splits.other.push(file),
            }
        }
        if splits.train.is_empty() {
            splits.train = std::mem::take(&mut splits.other);
        }
        splits
    }

    /// For splits that only names tell: they are too weak a reason to leave out much of `place`.
    pub fn check_others(&self, place: &str) -> Result<()> {
        let may_be_data = |file: &&PathBuf| {
            !file.extension().is_some_and(|end| NO_DATA.iter().any(|it| end == *it))
        };
        let others: Vec<_> = self.other.iter().filter(may_be_data).collect();
        ensure!(
            total_bytes(others.iter().copied()) * SMALL_SHARE <= total_bytes(&self.train),
            "{place} holds {}, and also {}, which may or may not be training data. Name the files to train on, as globs or in a list with commas, and any held-out ones as --eval_file",
            first_of(&self.train),
            first_of(others)
        );
        Ok(())
    }

    pub fn parts(&mut self) -> [&mut Vec<PathBuf>; 4] {
        [&mut self.train, &mut self.validation, &mut self.test, &mut self.other]
    }
}

/// A file that is named as a validation or test split, among others that are not.
pub fn stray_held_out(files: &[PathBuf]) -> Option<&PathBuf> {
    let labels = labels(files);
    let are_alike = are_alike(&labels.iter().flatten().collect::<Vec<_>>());
    let is_held_out = |label: &Option<Label>| {
        label
            .as_ref()
            .is_some_and(|it| it.split != Split::Train && (are_alike || it.rest.is_empty()))
    };
    let first = labels.iter().position(is_held_out)?;
    (!labels.iter().all(is_held_out)).then_some(&files[first])
}

/// How many files the split has by their names, if that is more than `files`.
pub fn larger_total(files: &[PathBuf]) -> Option<usize> {
    let totals = files.iter().filter_map(|file| Some(numbered(&name_of(file))?.1));
    totals.max().filter(|&total| total > files.len())
}

/// A folder's name counts before the file's, but not one that all the files share.
fn labels(files: &[PathBuf]) -> Vec<Option<Label>> {
    let shared = common_folder(files).components().count();
    let of_file = |file: &PathBuf| {
        let name = name_of(file);
        let unpacked = [".gz", ".zst", ".bz2", ".xz"].iter().find_map(|it| name.strip_suffix(it));
        let name = unpacked.unwrap_or(&name);
        // In `corpus.train`, the extension is the keyword.
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        let mut folders = file.parent()?.iter().skip(shared);
        folders.find_map(|it| label(&it.to_string_lossy())).or(label(stem)).or(label(name))
    };
    files.iter().map(of_file).collect()
}

fn label(name: &str) -> Option<Label> {
    let is_separator = |c: char| c.is_ascii_digit() || "-._ ".contains(c);
    let mut words: Vec<_> =
        name.split(is_separator).filter(|it| !["", "of"].contains(it)).collect();
    let split = keyword(words.remove(words.iter().rposition(|word| keyword(word).is_some())?))?;
    Some(Label { split, rest: words.join(" ") })
}

fn keyword(word: &str) -> Option<Split> {
    match &*word.to_lowercase() {
        "train" | "training" => Some(Split::Train),
        "validation" | "valid" | "dev" | "val" => Some(Split::Validation),
        "test" | "testing" | "eval" | "evaluation" => Some(Split::Test),
        _ => None,
    }
}

/// The split and its number of files, in a name such as `train-00000-of-00004.parquet`.
fn numbered(name: &str) -> Option<(&str, usize)> {
    let (split, rest) = name.split_once('-')?;
    let (number, rest) = rest.split_once("-of-")?;
    let is_number = |it: &str| it.len() == 5 && it.bytes().all(|byte| byte.is_ascii_digit());
    let total = rest.get(..5).filter(|total| is_number(number) && is_number(total))?;
    Some((split, total.parse().ok()?))
}

/// Whether a training file and a held-out one differ only in their keywords and numbers.
fn are_alike(labels: &[&Label]) -> bool {
    let (train, held_out): (Vec<&Label>, Vec<_>) =
        labels.iter().partition(|label| label.split == Split::Train);
    let rests: HashSet<_> = train.iter().map(|label| &label.rest).collect();
    held_out.iter().any(|label| rests.contains(&label.rest))
}

/// False for the articles "Train" and "Test" among many others.
fn prevail(files: &[PathBuf], labels: &[Option<Label>]) -> bool {
    let labelled: Vec<_> = files.iter().zip(labels).filter(|(_, it)| it.is_some()).collect();
    let extensions: HashSet<_> = labelled.iter().map(|(file, _)| file.extension()).collect();
    let of_their_kind = files.iter().filter(|file| extensions.contains(&file.extension())).count();
    2 * labelled.len() > of_their_kind && 3 * labelled.len() >= files.len()
}
