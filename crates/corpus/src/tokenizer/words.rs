//! BERT's basic tokenizer: text to words and punctuation marks.

use unicode_general_category::{GeneralCategory as Category, get_general_category};
use unicode_normalization::UnicodeNormalization;

/// How text is cleaned and cut into words.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub lower_case: bool,
    pub strip_accents: bool,
    /// A longer word becomes `[UNK]`.
    pub max_word_chars: usize,
    /// It has no final sigma, drops private-use characters, and misses 256 ideographs.
    is_hugging_faces: bool,
}

impl Rules {
    pub fn google(lower_case: bool) -> Self {
        Self { lower_case, strip_accents: lower_case, max_word_chars: 200, is_hugging_faces: false }
    }

    pub fn hugging_face(lower_case: bool) -> Self {
        Self { max_word_chars: 100, is_hugging_faces: true, ..Self::google(lower_case) }
    }

    pub fn is_too_long(&self, word: &str) -> bool {
        word.len() > self.max_word_chars && word.chars().count() > self.max_word_chars
    }

    fn isolates(&self, c: char) -> bool {
        is_cjk(c) && !(self.is_hugging_faces && matches!(c as u32, 0x2b820..=0x2b91f))
    }

    fn drops(&self, c: char) -> bool {
        match get_general_category(c) {
            Category::Control | Category::Format => true,
            Category::PrivateUse => self.is_hugging_faces,
            _ => c == '\u{fffd}',
        }
    }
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

pub struct WordSplitter {
    rules: Rules,
    /// The characters since the last space.
    run: String,
}

impl WordSplitter {
    pub fn new(rules: Rules) -> Self {
        Self { rules, run: String::new() }
    }

    pub fn split(&mut self, text: &str, mut visit: impl FnMut(&str)) {
        for c in text.chars() {
            match c {
                '!'..='~' => self.run.push(c),
                ' ' | '\t' | '\n' | '\r' => self.end_run(&mut visit),
                _ if self.rules.isolates(c) => {
                    self.end_run(&mut visit);
                    self.run.push(c);
                    self.end_run(&mut visit);
                }
                _ if self.rules.drops(c) => {}
                _ if c.is_whitespace() => self.end_run(&mut visit),
                _ => self.run.push(c),
            }
        }
        self.end_run(&mut visit);
    }

    fn end_run(&mut self, visit: &mut impl FnMut(&str)) {
        self.fold_run();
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
            if self.rules.lower_case {
                self.run.make_ascii_lowercase();
            }
            return;
        }
        if self.rules.lower_case {
            self.run = match self.rules.is_hugging_faces {
                true => self.run.chars().flat_map(char::to_lowercase).collect(),
                false => self.run.to_lowercase(),
            };
        }
        if self.rules.strip_accents {
            let is_accent = |c: char| get_general_category(c) == Category::NonspacingMark;
            self.run = self.run.nfd().filter(|&c| !is_accent(c)).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str, lower_case: bool) -> String {
        let mut words = Vec::new();
        WordSplitter::new(Rules::google(lower_case))
            .split(text, |word| words.push(word.to_owned()));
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
