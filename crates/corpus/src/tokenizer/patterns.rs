//! The regular expressions that cut text into words for byte-level BPE, written out for speed.

use unicode_general_category::{GeneralCategory as Category, get_general_category};

pub const QWEN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const CONTRACTIONS: [&str; 7] = ["s", "t", "re", "ve", "m", "ll", "d"];
const LINE_ENDS: [char; 2] = ['\r', '\n'];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    Gpt2,
    /// Qwen's and Llama 3's, which differ from GPT-4's in how many digits a word may have.
    Gpt4 {
        digits: usize,
    },
}

impl Pattern {
    pub fn of(expression: &str) -> Option<Self> {
        match expression {
            QWEN => Some(Self::Gpt4 { digits: 1 }),
            LLAMA_3 => Some(Self::Gpt4 { digits: 3 }),
            _ => None,
        }
    }

    /// The length of the first word of a text that is not empty.
    #[inline]
    pub fn first_word(self, text: &str) -> usize {
        match self {
            Self::Gpt2 => first_of_gpt2(text),
            Self::Gpt4 { digits } => first_of_gpt4(text, digits),
        }
    }

    pub fn words(self, mut text: &str) -> impl Iterator<Item = &str> {
        std::iter::from_fn(move || {
            let word;
            (word, text) = (!text.is_empty()).then(|| text.split_at(self.first_word(text)))?;
            Some(word)
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Letter,
    Number,
    Space,
    Other,
}

#[inline]
fn class_of(c: char) -> Class {
    match c {
        'a'..='z' | 'A'..='Z' => Class::Letter,
        _ if c.is_whitespace() => Class::Space,
        _ => match get_general_category(c) {
            Category::UppercaseLetter
            | Category::LowercaseLetter
            | Category::TitlecaseLetter
            | Category::ModifierLetter
            | Category::OtherLetter => Class::Letter,
            Category::DecimalNumber | Category::LetterNumber | Category::OtherNumber => {
                Class::Number
            }
            _ => Class::Other,
        },
    }
}

#[inline]
fn after_run(text: &str, class: Class) -> &str {
    text.trim_start_matches(|c| class_of(c) == class)
}

/// Spaces leave their last to the word that follows them.
fn without_last_space(run: &str, rest: &str) -> usize {
    match run.char_indices().next_back() {
        Some((last, _)) if last > 0 && !rest.is_empty() => last,
        _ => run.len(),
    }
}

/// An English contraction, or a run of one class with the space before it.
#[inline]
fn first_of_gpt2(text: &str) -> usize {
    if let Some(rest) = text.strip_prefix('\'')
        && let Some(end) = CONTRACTIONS.into_iter().find(|end| rest.starts_with(end))
    {
        return 1 + end.len();
    }
    let body = text.strip_prefix(' ').unwrap_or(text);
    let class = body.chars().next().map_or(Class::Space, class_of);
    let rest = after_run(body, class);
    let run = &text[..text.len() - rest.len()];
    if class == Class::Space { without_last_space(run, rest) } else { run.len() }
}

#[inline]
fn first_of_gpt4(text: &str, digits: usize) -> usize {
    let mut chars = text.chars();
    let first = chars.next().unwrap_or_default();
    let (class, tail) = (class_of(first), chars.as_str());
    if first == '\'' {
        let is_it =
            |end: &&str| tail.get(..end.len()).is_some_and(|it| it.eq_ignore_ascii_case(end));
        // Without regard to case, the long s is an s.
        if let Some(end) = CONTRACTIONS.into_iter().chain(["ſ"]).find(is_it) {
            return 1 + end.len();
        }
    }
    let rest = match (class, chars.next().map(class_of)) {
        (Class::Letter, _) => after_run(tail, Class::Letter),
        (Class::Number, _) => {
            let number = text.chars().take(digits).take_while(|&c| class_of(c) == class);
            return number.map(char::len_utf8).sum();
        }
        (_, Some(Class::Letter)) if !LINE_ENDS.contains(&first) => after_run(tail, Class::Letter),
        (_, next) if class == Class::Other || first == ' ' && next == Some(Class::Other) => {
            after_run(tail, Class::Other).trim_start_matches(LINE_ENDS)
        }
        _ => {
            let rest = after_run(tail, Class::Space);
            let run = &text[..text.len() - rest.len()];
            return run.rfind(LINE_ENDS).map_or_else(|| without_last_space(run, rest), |it| it + 1);
        }
    };
    text.len() - rest.len()
}
