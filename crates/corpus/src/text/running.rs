//! Cuts running text into sentences, by punctuation and a few rules.

use super::strip;

/// A line this long that ends in mid-sentence was wrapped; a shorter one may be a heading.
const WRAPPED_BYTES: usize = 50;
/// Text without sentence ends is not joined beyond this.
const MAX_JOINED_BYTES: usize = 4096;
/// These are usually followed by a name or a number, not by a new sentence.
const ABBREVIATIONS: &str = "Mr Mrs Ms Dr Prof St Mt Jr Sr Gen Col Capt Lt Sgt Rev Hon Gov Sen Rep \
    Mme Mlle Messrs Fig Figs Eq Vol No Nos Ch Sec Jan Feb Aug Sept Oct Nov Dec vs cf pp ca al approx";

#[derive(Default)]
pub struct SentenceSplitter {
    /// The start of a sentence that may go on in the next line.
    open: String,
    /// The length of the line that left it open.
    last_line: usize,
    output: String,
}

impl SentenceSplitter {
    /// Whole lines in, whole lines out. Blank lines stay.
    pub fn split(&mut self, text: &str) -> &str {
        self.output.clear();
        for line in text.lines().map(strip) {
            self.add(line);
        }
        &self.output
    }

    /// The sentence that was left open, if any.
    pub fn finish(&mut self) -> Option<&str> {
        self.output.clear();
        self.close();
        (!self.output.is_empty()).then_some(&self.output)
    }

    fn add(&mut self, line: &str) {
        let Some(first) = line.chars().next() else {
            self.close();
            return self.output.push('\n');
        };
        let goes_on = first.is_lowercase() || self.last_line >= WRAPPED_BYTES;
        if !goes_on || self.open.len() > MAX_JOINED_BYTES {
            self.close();
        }
        if self.open.ends_with(|last| !(is_unspaced(last) && is_unspaced(first))) {
            self.open.push(' ');
        }
        self.open.push_str(line);
        self.last_line = line.len();
        let mut rest = self.open.as_str();
        while let Some(end) = end_of_sentence(rest) {
            self.output.extend([&rest[..end], "\n"]);
            rest = strip(&rest[end..]);
        }
        self.open = rest.to_owned();
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            self.output.extend([&self.open, "\n"]);
            self.open.clear();
        }
    }
}

/// Where the splitter starts each sentence of `text` but the first, for those who must not change
/// the text. Line breaks go with the sentence before them, and spaces with the one after.
pub fn sentence_starts(text: &str) -> Vec<usize> {
    let mut splitter = SentenceSplitter::default();
    let sentences = splitter.split(&text.replace('\r', " ")).to_owned();
    let is_visible = |c: char| !strip(c.encode_utf8(&mut [0; 4])).is_empty();
    let mut visible = text.char_indices().filter(|&(_, c)| is_visible(c)).peekable();
    let starts = sentences.lines().filter_map(|sentence| {
        let count = sentence.chars().filter(|&c| is_visible(c)).count();
        let end = visible.nth(count.checked_sub(1)?).map(|(place, c)| place + c.len_utf8())?;
        let gap = &text[end..visible.peek()?.0];
        Some(end + gap.rfind('\n').map_or(0, |place| place + 1))
    });
    starts.collect()
}

/// Chinese and Japanese characters and their punctuation, which no spaces separate.
fn is_unspaced(c: char) -> bool {
    matches!(c as u32, 0x3000..=0x30ff | 0x3400..=0x9fff | 0xf900..=0xfaff | 0xff00..=0xffef | 0x20000..=0x3ffff)
}

fn is_stop(c: char) -> bool {
    matches!(c, '.' | '!' | '?' | '…' | '।' | '؟' | '۔' | '።' | '։') || is_wide_stop(c)
}

fn is_wide_stop(c: char) -> bool {
    matches!(c, '。' | '！' | '？' | '｡')
}

fn is_closer(c: char) -> bool {
    matches!(c, '"' | '\'' | ')' | ']' | '”' | '’' | '»' | '」' | '』' | '）' | '》' | '】')
}

/// Where the first sentence ends, if more text follows it.
fn end_of_sentence(text: &str) -> Option<usize> {
    let mut start = 0;
    loop {
        let stop = start + text[start..].find(is_stop)?;
        let rest = text[stop..].trim_start_matches(|c| is_stop(c) || is_closer(c));
        start = text.len() - rest.len();
        if is_end(&text[..stop], &text[stop..start], rest) {
            return Some(start);
        }
    }
}

fn is_end(before: &str, marks: &str, after: &str) -> bool {
    let Some(next) = after.trim_start().chars().next() else { return false };
    if marks.contains(is_wide_stop) || marks.starts_with(['!', '?']) && is_unspaced(next) {
        // Japanese goes on after a quotation with a particle: 「…。」と言った。
        return !(marks.ends_with(is_closer) && matches!(next, 'と' | 'っ' | '、' | '，'));
    }
    after.starts_with(char::is_whitespace)
        && !next.is_lowercase()
        && !(marks == "." && ends_in_abbreviation(before))
}

fn ends_in_abbreviation(text: &str) -> bool {
    let stem = text.trim_end_matches(char::is_alphanumeric);
    let word = &text[stem.len()..];
    let is_one_letter = word.chars().count() == 1 && word.starts_with(char::is_alphabetic);
    // An initial, or the end of `e.g.` or `U.S.`
    is_one_letter && (stem.ends_with('.') || word != "I" && word.starts_with(char::is_uppercase))
        || stem.is_empty() && word.len() <= 2 && word.bytes().all(|byte| byte.is_ascii_digit())
        || word.len() <= 6 && ABBREVIATIONS.split(' ').any(|known| known == word)
}
