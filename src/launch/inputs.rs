//! Which files a launch reads.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_shard_tool::{expand_inputs, is_shard, without_vocabulary};
use coord_store::Url;

use super::lmdb::is_lmdb;
use crate::cli::launch_flags::LaunchFlags;
use crate::objects::ShardList;

pub enum Inputs {
    Shards(ShardList),
    Text(Vec<PathBuf>),
    Lmdb(Vec<PathBuf>),
}

impl Inputs {
    /// What `patterns`, the values of `flag`, name.
    pub fn find(flag: &str, patterns: &[String], flags: &LaunchFlags) -> Result<Self> {
        ensure!(
            !patterns.is_empty(),
            "{flag} is missing. Name shards or raw text, there or in coord.toml"
        );
        let real = |path: &Path| path.canonicalize().ok();
        let output_dir = flags.output_dir.as_deref().and_then(real);
        ensure!(
            output_dir.is_none()
                || patterns.iter().all(|input| real(Path::new(input)) != output_dir),
            "{flag} and --output_dir are the same folder, so the job's files would become input. Choose another --output_dir"
        );
        let listed = patterns.iter().flat_map(|list| match Path::new(list).exists() {
            true => vec![PathBuf::from(list)],
            false => list.split(',').map(PathBuf::from).collect(),
        });
        let listed: Vec<_> = listed.collect();
        if listed.iter().any(Url::is_one) {
            let patterns = listed.iter().filter_map(|it| it.to_str()).filter(|it| !it.is_empty());
            return ShardList::in_s3(patterns).map(Self::Shards).context(flag.to_owned());
        }
        if listed.iter().all(|path| is_lmdb(path)) {
            return Ok(Self::Lmdb(listed));
        }
        let (mut shards, mut texts) = (Vec::new(), Vec::new());
        for path in without_vocabulary(expand_inputs(patterns)?, flags.vocab_file.as_deref()) {
            if is_shard(&path)? { &mut shards } else { &mut texts }.push(path);
        }
        match (shards.first(), texts.first()) {
            (Some(shard), Some(text)) => bail!(
                "{flag}: {} is a TFRecord file and {} is not. Name only shards, or only raw text",
                shard.display(),
                text.display()
            ),
            (Some(_), None) => Ok(Self::Shards(shards.into())),
            (None, _) => Ok(Self::Text(texts)),
        }
    }

    pub fn paths(&self) -> &[PathBuf] {
        match self {
            Self::Shards(shards) => &shards.paths,
            Self::Text(files) | Self::Lmdb(files) => files,
        }
    }
}
