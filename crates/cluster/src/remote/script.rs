//! Our shell scripts, which ask for what they need. Their text is fixed: names, keys and programs
//! reach them only as data on their standard input.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};

use super::Session;

const PRELUDE: &str = include_str!("prelude.sh");
const PREFIX: &str = "@coord ";

#[derive(Clone)]
pub struct Item {
    /// The answer to `ask`: a value, or a file's SHA-256 and size.
    line: String,
    contents: Arc<[u8]>,
}

impl Item {
    pub fn value(line: impl Into<String>) -> Self {
        Self { line: line.into(), contents: Arc::default() }
    }

    pub fn file(contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        let sum: String =
            digest(&SHA256, contents).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Self { line: format!("{sum} {}", contents.len()), contents: contents.into() }
    }

    pub fn checksum(&self) -> &str {
        self.line.split(' ').next().unwrap_or_default()
    }

    pub fn read(path: &Path) -> Result<Self> {
        ensure!(path.is_file(), "{} is not a file", path.display());
        let contents = std::fs::read(path);
        contents.map(Self::file).with_context(|| format!("cannot read {}", path.display()))
    }
}

#[derive(Clone)]
pub struct Script {
    text: Arc<str>,
    items: Vec<(String, Item)>,
}

impl Script {
    pub fn new(text: &str) -> Self {
        Self { text: text.into(), items: vec![] }
    }

    pub fn with(mut self, name: impl Into<String>, item: Item) -> Self {
        self.items.push((name.into(), item));
        self
    }

    /// Runs it in `shell`, and returns what it says when it is done.
    pub(super) async fn run(&self, shell: &mut Session) -> Result<String> {
        // A shell reads ahead. The braces make it read all of the script before it asks for data.
        shell.send(format!("{{\n{PRELUDE}{}exit\n}}\n", self.text).as_bytes()).await;
        loop {
            let request = shell.expect(PREFIX).await?;
            let (verb, rest) = request.split_once(' ').unwrap_or((&request, ""));
            match (verb, self.items.iter().find(|(name, _)| name == rest)) {
                ("done", _) => return Ok(rest.into()),
                ("ask", Some((_, item))) => shell.send(format!("{}\n", item.line).as_bytes()).await,
                ("send", Some((_, item))) => shell.send(&item.contents).await,
                _ => bail!("its shell asked for something unknown: {request:?}"),
            }
        }
    }
}
