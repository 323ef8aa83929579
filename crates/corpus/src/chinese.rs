//! Finds the words of Chinese text, which no spaces set apart.

use std::ops::Range;
use std::sync::LazyLock;

use jieba_rs::Jieba;

/// Its dictionary takes a moment to load, so that waits for the first Chinese text.
static JIEBA: LazyLock<Jieba> = LazyLock::new(Jieba::new);

/// Segmented text has a space for every two or three characters, and other text for every ten.
const MOST_CHARACTERS_PER_SPACE: usize = 5;

pub fn is_han(c: char) -> bool {
    matches!(c as u32, 0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff
        | 0x20000..=0x2a6df | 0x2a700..=0x2ceaf | 0x2f800..=0x2fa1f)
}

/// Where the runs of Chinese characters lie.
pub fn runs(text: &str) -> impl Iterator<Item = Range<usize>> {
    let mut end = if text.is_ascii() { text.len() } else { 0 };
    std::iter::from_fn(move || {
        let start = end + text[end..].find(is_han)?;
        end = text.len() - text[start..].trim_start_matches(is_han).len();
        Some(start..end)
    })
}

/// Whether a user has put spaces between the words already.
pub fn is_segmented(text: &str) -> bool {
    let (mut characters, mut spaces, mut end) = (0, 0, None);
    for run in runs(text) {
        let gap = end.map(|end| &text[end..run.start]);
        spaces += usize::from(
            gap.is_some_and(|gap| gap.trim_matches([' ', '\t', '\u{3000}']).is_empty()),
        );
        characters += text[run.clone()].chars().count();
        end = Some(run.end);
    }
    characters <= spaces * MOST_CHARACTERS_PER_SPACE
}

/// Where the words of a run start, but for the first.
pub fn later_words(text: &str, run: Range<usize>) -> impl Iterator<Item = usize> {
    let words = JIEBA.cut(&text[run.clone()], true);
    let ends = words.into_iter().scan(run.start, |end, token| {
        *end += token.word.len();
        Some(*end)
    });
    ends.filter(move |&end| end < run.end)
}
