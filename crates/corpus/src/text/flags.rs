//! Looks at the files' starts before the work, to refuse a wrong file or a flag that has no use.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::decoded::encoding_by_name;
use super::format::identify;
use super::{
    Chunk, Contents, InputFormat, Text, TextOptions, Texts, is_stream, name_of, open_bytes,
};

/// Later files are judged when their turn comes.
const FILES_CHECKED: usize = 256;

impl TextOptions {
    /// The flags that were given, each with whether it has a use in a file of this format.
    fn uses(&self, format: InputFormat, holds_ids: bool) -> Vec<(&'static str, bool)> {
        let is_meant = |named: InputFormat| {
            named == format
                || named.is_token_file() && format.is_token_file()
                || named.has_fields() && named.name() == format.name()
        };
        let flags = [
            ("--input_format", self.format.map(is_meant)),
            ("--text_field", self.field.as_ref().map(|_| format.has_fields())),
            ("--encoding", self.encoding.as_ref().map(|_| format.has_encoding())),
            (
                "--split_sentences",
                self.split_sentences.then_some(!format.is_token_file() && !holds_ids),
            ),
            ("--skip_bad_lines", self.skip_bad_lines.then_some(!format.is_token_file())),
        ];
        flags.into_iter().filter_map(|(flag, has_use)| Some((flag, has_use?))).collect()
    }
}

impl Texts {
    /// Refuses an unknown encoding, and files that are no corpus.
    pub fn check(&self) -> Result<()> {
        self.options.encoding.as_deref().map(encoding_by_name).transpose()?;
        let mut files = self.paths.iter().filter(|path| !is_stream(path)).take(FILES_CHECKED);
        files.try_for_each(|path| self.format_of(path).map(drop))
    }

    /// Refuses a flag that has a use in none of the files. A pipe is judged when it is opened.
    pub fn check_flags(&self) -> Result<()> {
        match self.paths.iter().any(|path| is_stream(path)) {
            true => Ok(()),
            false => self.check_flags_with(None),
        }
    }

    /// Opens one of the files. Skipped lines are reported once, at the end of the last one.
    pub fn open(&self, path: &Path) -> Result<Text> {
        let mut text = Text::open(path, &self.options)?;
        text.is_last = self.paths.last().is_some_and(|last| last == path);
        if is_stream(path) && self.paths.iter().filter(|path| is_stream(path)).count() == 1 {
            self.check_flags_with(Some(text.format))?;
        }
        Ok(text)
    }

    fn format_of(&self, path: &Path) -> Result<InputFormat> {
        Ok(identify(open_bytes(path)?, path, &self.options).with_context(|| name_of(path))?.0)
    }

    /// A file that cannot be read is refused when its turn comes.
    fn starts_with_ids(&self, path: &Path) -> bool {
        Text::open(path, &self.options).is_ok_and(|mut text| {
            matches!(text.read(), Ok(Some(Chunk { contents: Contents::Ids(_), .. })))
        })
    }

    fn check_flags_with(&self, of_pipe: Option<InputFormat>) -> Result<()> {
        let given = self.options.uses(InputFormat::Text, false);
        let mut unused = Vec::from_iter(given.into_iter().map(|(flag, _)| flag));
        let mut first = None;
        for path in &self.paths {
            if unused.is_empty() {
                break;
            }
            let known = of_pipe.filter(|_| is_stream(path));
            let format = known.map_or_else(|| self.format_of(path), Ok)?;
            let holds_ids = unused.contains(&"--split_sentences")
                && format.has_fields()
                && !is_stream(path)
                && self.starts_with_ids(path);
            unused.retain(|flag| self.options.uses(format, holds_ids).contains(&(flag, false)));
            let kind = if holds_ids { "a column of token ids" } else { format.name() };
            first.get_or_insert((name_of(path), format, kind));
        }
        let (Some(&flag), Some((name, format, kind))) = (unused.first(), first) else {
            return Ok(());
        };
        let others = if self.paths.len() > 1 { ", or to any other input" } else { "" };
        let or_else = match (flag, format) {
            ("--text_field", InputFormat::Text) => {
                ", or add --input_format if the file is a table or JSON"
            }
            _ => "",
        };
        bail!(
            "{flag} does not apply to {name}, which is {kind}{others}; leave the flag out{or_else}"
        )
    }
}
