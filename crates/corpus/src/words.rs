//! Google's basic tokenizer: text to words and punctuation marks.

use unicode_general_category::{GeneralCategory as Category, get_general_category};
use unicode_normalization::UnicodeNormalization;

/// A longer word becomes `[UNK]`.
const MAX_WORD_CHARS: usize = 200;

pub fn is_too_long(word: &str) -> bool {
    word.len() > MAX_WORD_CHARS && word.chars().count() > MAX_WORD_CHARS
}

/// Whether the character is always a word by itself.
pub fn stands_alone(c: char) -> bool {
    is_cjk(c) || is_punctuation(c)
}

fn is_cjk(c: char) -> bool {
    matches!(c as u32, 0x3400..=0x4dbf | 0x4e00..=0x9fff | 0xf900..=0xfaff
        | 0x20000..=0x2a6df | 0x2a700..=0x2ceaf | 0x2f800..=0x2fa1f)
}

#[inline]
fn is_punctuation(c: char) -> bool {
    if c.is_ascii() {
        return c.is_ascii_punctuation();
    }
    matches!(
        get_general_category(c),
        Category::ConnectorPunctuation
            | Category::DashPunctuation
            | Category::OpenPunctuation
            | Category::ClosePunctuation
            | Category::InitialPunctuation
            | Category::FinalPunctuation
            | Category::OtherPunctuation
    )
}

fn is_dropped(c: char) -> bool {
    c == '\u{fffd}' || matches!(get_general_category(c), Category::Control | Category::Format)
}

pub struct WordSplitter {
    lower_case: bool,
    /// The characters since the last space.
    run: String,
}

impl WordSplitter {
    pub fn new(lower_case: bool) -> Self {
        Self { lower_case, run: String::new() }
    }

    pub fn split(&mut self, text: &str, mut visit: impl FnMut(&str)) {
        for c in text.chars() {
            match c {
                '!'..='~' => self.run.push(c),
                ' ' | '\t' | '\n' | '\r' => self.end_run(&mut visit),
                _ if is_cjk(c) => {
                    self.end_run(&mut visit);
                    self.run.push(c);
                    self.end_run(&mut visit);
                }
                _ if is_dropped(c) => {}
                _ if c.is_whitespace() => self.end_run(&mut visit),
                _ => self.run.push(c),
            }
        }
        self.end_run(&mut visit);
    }

    fn end_run(&mut self, visit: &mut impl FnMut(&str)) {
        if self.lower_case {
            self.fold_run();
        }
        let mut start = 0;
        for (place, c) in self.run.char_indices() {
            if is_punctuation(c) {
                if start < place {
                    visit(&self.run[start..place]);
                }
                start = place + c.len_utf8();
                visit(&self.run[place..start]);
            }
        }
        if start < self.run.len() {
            visit(&self.run[start..]);
        }
        self.run.clear();
    }

    /// Lower-cases the run as a whole, since a final sigma depends on it, and removes accents.
    fn fold_run(&mut self) {
        if self.run.is_ascii() {
            return self.run.make_ascii_lowercase();
        }
        let lower = self.run.to_lowercase();
        self.run.clear();
        let is_accent = |c: char| get_general_category(c) == Category::NonspacingMark;
        self.run.extend(lower.nfd().filter(|&c| !is_accent(c)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str, lower_case: bool) -> String {
        let mut words = Vec::new();
        WordSplitter::new(lower_case).split(text, |word| words.push(word.to_owned()));
        words.join(" ")
    }

    #[test]
    fn follows_googles_rules() {
        for (text, expected) in [
            ("Héllo,\tWORLD!", "hello , world !"),
            ("[MASK] a$b", "[ mask ] a $ b"),
            ("ΟΔΟΣ", "οδος"),
            ("ab中文かな\u{2b820}c", "ab 中 文 かな \u{2b820} c"),
            ("a\u{c}b\u{200b}c\u{fffd}d\u{85}e", "abcde"),
            ("a\u{2028}b\u{a0}c\u{3000}d", "a b c d"),
            ("a\u{e000}b\u{2e43}c", "a\u{e000}b \u{2e43} c"),
            ("\u{301}", ""),
        ] {
            assert_eq!(words(text, true), expected, "{text:?}");
        }
    }

    #[test]
    fn keeps_case_and_accents_together() {
        assert_eq!(words("Héllo, E\u{301}", false), "Héllo , E\u{301}");
    }
}
