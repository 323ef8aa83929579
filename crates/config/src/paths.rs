//! Patterns of files that mean the same from any working folder.

use std::path::{Path, absolute};

use anyhow::Result;
use coord_store::Url;

/// The words of `--input_file` or `--eval_file`, from the root. A list stays one word, since its
/// files are then read whatever they are called.
pub fn absolute_patterns(words: &[String]) -> Result<Vec<String>> {
    let anchor = |pattern: &str| match pattern {
        _ if pattern == "-" || Url::is_one(pattern) => Ok(pattern.into()),
        // The working folder's name is no part of the glob.
        _ if pattern.contains(['*', '?', '[']) && !Path::new(pattern).exists() => {
            let here = glob::Pattern::escape(&std::env::current_dir()?.to_string_lossy());
            Ok(absolute(Path::new(&here).join(pattern))?.to_string_lossy().into_owned())
        }
        _ => Ok(absolute(pattern)?.to_string_lossy().into_owned()),
    };
    let mut anchored = Vec::new();
    for word in words {
        let list = match Path::new(word).exists() {
            true => vec![word.as_str()],
            false => word.split(',').map(str::trim).filter(|it| !it.is_empty()).collect(),
        };
        let list = list.into_iter().map(anchor).collect::<Result<Vec<String>>>()?;
        match list.iter().any(|pattern| pattern.contains(',')) {
            true => anchored.extend(list),
            false => anchored.push(list.join(",")),
        }
    }
    Ok(anchored)
}
