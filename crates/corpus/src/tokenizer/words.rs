//! BERT's basic tokenizer: text to words and punctuation marks.

use std::sync::OnceLock;

use unicode_categories::UnicodeCategories;
use unicode_general_category::{GeneralCategory as Category, get_general_category};

use crate::chinese::is_han;

/// How text is cleaned and cut into words.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub lower_case: bool,
    pub strip_accents: bool,
    pub isolates_chinese: bool,
    /// A longer word becomes `[UNK]`.
    pub max_word_chars: usize,
    /// Unlike Hugging Face's they have a final sigma, keep private-use characters, know 256 more
    /// ideographs, and go by a current Unicode.
    are_googles: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dropped,
    Punctuation,
    Accent,
    Other,
}

impl Rules {
    /// Hugging Face's.
    pub fn new(lower_case: bool) -> Self {
        Self {
            lower_case,
            strip_accents: lower_case,
            isolates_chinese: true,
            max_word_chars: 100,
            are_googles: false,
        }
    }

    pub fn googles(self) -> Self {
        Self { max_word_chars: 200, are_googles: true, ..self }
    }

    pub fn is_too_long(&self, word: &str) -> bool {
        word.len() > self.max_word_chars && word.chars().count() > self.max_word_chars
    }

    fn isolates(&self, c: char) -> bool {
        let is_missed = !self.are_googles && matches!(c as u32, 0x2b820..=0x2b91f);
        is_han(c) && self.isolates_chinese && !is_missed
    }

    #[inline]
    fn kind_of(&self, c: char) -> Kind {
        match c {
            '!'..='~' if c.is_ascii_punctuation() => Kind::Punctuation,
            ' '..='~' | '\t' | '\n' | '\r' => Kind::Other,
            '\u{fffd}' => Kind::Dropped,
            _ if self.are_googles => googles_kind(c),
            _ => Facts::of(c).kind,
        }
    }

    /// Whether the character is always a word by itself.
    pub fn stands_alone(&self, c: char) -> bool {
        self.isolates(c) || self.kind_of(c) == Kind::Punctuation
    }

    /// The first place from `offset` on that no word reaches across.
    pub fn next_border(&self, text: &str, offset: usize) -> usize {
        let start = text.ceil_char_boundary(offset);
        let parts =
            |c: char| self.stands_alone(c) || c.is_whitespace() && self.kind_of(c) != Kind::Dropped;
        // Most offsets start a line, which needs no table.
        match text[..start].ends_with('\n') || text[..start].ends_with(parts) {
            true => start,
            false => text[start..].find(parts).map_or(text.len(), |length| start + length),
        }
    }

    /// `run` is an empty buffer for the characters since the last space.
    pub fn split(&self, text: &str, run: &mut String, mut visit: impl FnMut(&str)) {
        for c in text.chars() {
            match c {
                '!'..='~' => run.push(c),
                _ if self.isolates(c) => {
                    self.end_run(run, &mut visit);
                    run.push(c);
                    self.end_run(run, &mut visit);
                }
                _ if self.kind_of(c) == Kind::Dropped => {}
                _ if c.is_whitespace() => self.end_run(run, &mut visit),
                _ => run.push(c),
            }
        }
        self.end_run(run, &mut visit);
    }

    fn end_run(&self, run: &mut String, visit: &mut impl FnMut(&str)) {
        self.fold(run);
        let mut start = 0;
        for (place, c) in run.char_indices() {
            if self.kind_of(c) == Kind::Punctuation {
                if start < place {
                    visit(&run[start..place]);
                }
                start = place + c.len_utf8();
                visit(&run[place..start]);
            }
        }
        if start < run.len() {
            visit(&run[start..]);
        }
        run.clear();
    }

    /// Lower-cases the run and removes its accents, in the order that the rules have.
    fn fold(&self, run: &mut String) {
        if run.is_ascii() {
            if self.lower_case {
                run.make_ascii_lowercase();
            }
            return;
        }
        let is_kept = |c: &char| self.kind_of(*c) != Kind::Accent;
        if self.are_googles {
            if self.lower_case {
                *run = run.to_lowercase();
            }
            if self.strip_accents {
                let parts = unicode_normalization::UnicodeNormalization::nfd(run.as_str());
                *run = parts.filter(is_kept).collect();
            }
            return;
        }
        if self.strip_accents && run.chars().any(|c| Facts::of(c).may_be_stripped) {
            let mut stripped = String::with_capacity(2 * run.len());
            stripped.extend(decomposed(run.chars()).filter(is_kept));
            *run = stripped;
        }
        if self.lower_case && run.chars().any(|c| Facts::of(c).has_lower_case) {
            let mut lower = String::with_capacity(2 * run.len());
            lower.extend(run.chars().flat_map(char::to_lowercase));
            *run = lower;
        }
    }
}

fn decomposed(text: impl Iterator<Item = char>) -> impl Iterator<Item = char> {
    unicode_normalization_alignments::UnicodeNormalization::nfd(text).map(|(c, _)| c)
}

fn googles_kind(c: char) -> Kind {
    match get_general_category(c) {
        Category::Control | Category::Format => Kind::Dropped,
        Category::NonspacingMark => Kind::Accent,
        Category::ConnectorPunctuation
        | Category::DashPunctuation
        | Category::OpenPunctuation
        | Category::ClosePunctuation
        | Category::InitialPunctuation
        | Category::FinalPunctuation
        | Category::OtherPunctuation => Kind::Punctuation,
        _ => Kind::Other,
    }
}

/// What `tokenizers` makes of a character, by the same tables.
#[derive(Clone, Copy)]
struct Facts {
    kind: Kind,
    /// Whether stripping accents may drop, decompose or move it.
    may_be_stripped: bool,
    has_lower_case: bool,
}

impl Facts {
    /// The tables are slow to search, so each page of them is searched once.
    #[inline]
    fn of(c: char) -> Self {
        static PAGES: [OnceLock<Box<[Facts; 256]>>; 0x1100] = [const { OnceLock::new() }; 0x1100];
        let in_page = |place| char::from_u32(c as u32 & !0xff | place as u32).unwrap_or_default();
        let page = || Box::new(std::array::from_fn(|place| Self::search(in_page(place))));
        PAGES[c as usize >> 8].get_or_init(page)[c as usize & 0xff]
    }

    fn search(c: char) -> Self {
        let kind = match c {
            _ if c.is_other() => Kind::Dropped,
            _ if c.is_punctuation() => Kind::Punctuation,
            _ if c.is_mark_nonspacing() => Kind::Accent,
            _ => Kind::Other,
        };
        let may_move = unicode_normalization_alignments::char::canonical_combining_class(c) != 0;
        Self {
            kind,
            may_be_stripped: kind == Kind::Accent
                || may_move
                || decomposed([c].into_iter()).ne([c]),
            has_lower_case: c.to_lowercase().ne([c]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str, lower_case: bool) -> String {
        let mut words = Vec::new();
        let rules = Rules::new(lower_case).googles();
        rules.split(text, &mut String::new(), |word| words.push(word.to_owned()));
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
