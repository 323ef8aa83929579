//! How a model on the hub is named, and how that differs from a mistyped path.

use std::path::Path;

const FILE_ENDINGS: [&str; 9] =
    [".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".json", ".txt", ".model"];

/// `name` or `owner/name`, perhaps with `@revision`.
pub struct ModelName {
    pub repository: String,
    /// A branch, a tag, a commit, or a reference such as `refs/pr/1`.
    pub revision: String,
}

pub fn is_plain(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl ModelName {
    /// `None` for what is meant as a path, which is never sent to the hub.
    pub fn parse(name: &Path) -> Option<Self> {
        let name = name.to_str()?;
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_name = repository.splitn(2, '/').all(is_plain) && revision.split('/').all(is_plain);
        (is_name && !is_meant_as_a_path(repository))
            .then(|| Self { repository: repository.into(), revision: revision.into() })
    }

    /// The revision as one segment of a URL.
    pub fn quoted_revision(&self) -> String {
        self.revision.replace('/', "%2F")
    }
}

fn is_meant_as_a_path(name: &str) -> bool {
    Path::new(name).parent().is_some_and(Path::is_dir)
        || ["ckpt", "checkpoint-"].iter().any(|part| name.contains(part))
        || FILE_ENDINGS.iter().chain(&["/final"]).any(|ending| name.ends_with(ending))
}
