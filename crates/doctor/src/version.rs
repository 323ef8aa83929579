//! Dotted version numbers.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

/// Compared part by part, and shown as it was written: `450.80.02` keeps its zero.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    parts: Vec<u32>,
    text: String,
}

impl Version {
    /// The number that `text` starts with: 2.5.1 of `2.5.1+cu121`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim_start().split(|it: char| it != '.' && !it.is_ascii_digit());
        let text = numbers.next()?.trim_end_matches('.');
        let parts = text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?;
        Some(Self { parts, text: text.into() })
    }

    /// The number that follows `label` in `text`.
    pub(crate) fn after(label: &str, text: &str) -> Option<Self> {
        text.split(label).skip(1).find_map(Self::parse)
    }

    pub fn of(parts: &[u32]) -> Self {
        let text = parts.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
        Self { parts: parts.into(), text }
    }

    /// The compute capability that NVIDIA also writes as 80.
    pub(crate) fn of_architecture(architecture: u32) -> Self {
        Self::of(&[architecture / 10, architecture % 10])
    }

    pub fn major(&self) -> u32 {
        self.part(0)
    }

    pub fn minor(&self) -> u32 {
        self.part(1)
    }

    /// Its first two parts.
    pub(crate) fn release(&self) -> Self {
        Self::of(&[self.major(), self.minor()])
    }

    pub(crate) fn first_parts(&self, count: usize) -> Self {
        Self::of(&self.parts[..count.min(self.parts.len())])
    }

    fn part(&self, index: usize) -> u32 {
        self.parts.get(index).copied().unwrap_or(0)
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        let places = 0..self.parts.len().max(other.parts.len());
        places.clone().map(|it| self.part(it)).cmp(places.map(|it| other.part(it)))
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Version {}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl TryFrom<String> for Version {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:?} is not a version"))
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.text
    }
}

#[test]
fn versions_are_compared_as_numbers() {
    let rising = ["2.9", "2.10.0+cu126", "2.10.1rc0", "450.80.02", "450.119", "525", "525.60.13"];
    let versions = rising.map(|text| Version::parse(text).unwrap());
    assert!(versions.windows(2).all(|pair| pair[0] < pair[1]));
    assert_eq!(versions[3].to_string(), "450.80.02");
    assert_eq!(Version::parse("12"), Version::parse("12.0.0."));
    for text in ["", "N/A", ".5", "1..2", "99999999999"] {
        assert_eq!(Version::parse(text), None, "{text}");
    }
}
