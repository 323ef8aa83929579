//! How each system writes paths and command lines. A job's files and a worker's messages may come
//! from the other system, so both are known everywhere.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum System {
    Unix,
    Windows,
}

impl System {
    pub const THIS: Self = if cfg!(windows) { Self::Windows } else { Self::Unix };

    /// The one on which `text` begins an absolute path.
    pub fn of_absolute(text: &str) -> Option<Self> {
        match text.as_bytes() {
            [b'/', ..] => Some(Self::Unix),
            [b'\\', b'\\', ..] | [b'A'..=b'Z' | b'a'..=b'z', b':', b'\\', ..] => {
                Some(Self::Windows)
            }
            _ => None,
        }
    }

    /// One word of a command for the user to paste into `sh`, or into `cmd.exe`.
    pub fn quote(self, word: &str) -> String {
        if self == Self::Unix {
            // Only a zero byte is refused, which no path or argument has.
            return shlex::try_quote(word).unwrap_or_default().into_owned();
        }
        if !word.is_empty()
            && word.chars().all(|it| it.is_alphanumeric() || r"\/:.-_=".contains(it))
        {
            return word.into();
        }
        // Backslashes escape only when a quotation mark follows them.
        let closed = |part: &str| format!("{part}{}\"", &part[part.trim_end_matches('\\').len()..]);
        format!("\"{}", word.split('"').map(closed).collect::<Vec<_>>().join("\""))
    }
}

impl fmt::Display for System {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Unix { "Linux" } else { "Windows" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absolute_path_tells_its_system() {
        for path in [r"C:\job", r"\\server\share", r"\\?\d:\job"] {
            assert_eq!(System::of_absolute(path), Some(System::Windows));
        }
        assert_eq!(System::of_absolute("/job"), Some(System::Unix));
        for text in ["", "job", r"out\job", "s3://bucket", "a:1:/corpus"] {
            assert_eq!(System::of_absolute(text), None);
        }
    }

    #[test]
    fn a_word_is_quoted_for_its_shell() {
        let cases = [
            (r"C:\语料\a.txt", r"C:\语料\a.txt"),
            (r"my job\a&b", r#""my job\a&b""#),
            (r"my job\", r#""my job\\""#),
            (r#"{"a": 1}"#, r#""{""a"": 1}""#),
            ("", r#""""#),
        ];
        cases.iter().for_each(|(word, quoted)| assert_eq!(System::Windows.quote(word), *quoted));
        assert_eq!(System::Unix.quote("my job"), "'my job'");
    }
}
