//! The job's shards and vocabulary, and whether they fit its ranks, flags and model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::ModelSpec;
use coord_model::Task;
use coord_records::{Dataset, VOCAB_FILE};
use coord_shard_tool::{expand_inputs, is_shard, read_vocabulary};

use super::model::{ModelSource, dimension};
use super::raw_text::{self, Places};
use super::{Ranks, counted};
use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";

pub enum Inputs {
    Shards(Vec<PathBuf>),
    Text(Vec<PathBuf>),
}

impl Inputs {
    pub fn find(flags: &LaunchFlags) -> Result<Self> {
        ensure!(
            !flags.input_file.is_empty(),
            "--input_file is missing. Name shards or raw text, there or in coord.toml"
        );
        let real = |path: &Path| path.canonicalize().ok();
        let output_dir = flags.output_dir.as_deref().and_then(real);
        ensure!(
            output_dir.is_none()
                || flags.input_file.iter().all(|input| real(Path::new(input)) != output_dir),
            "--input_file and --output_dir are the same folder, so the job's files would become input. Choose another --output_dir"
        );
        let (mut shards, mut texts) = (Vec::new(), Vec::new());
        for path in expand_inputs(&flags.input_file)? {
            if is_shard(&path)? { &mut shards } else { &mut texts }.push(path);
        }
        match (shards.first(), texts.first()) {
            (Some(shard), Some(text)) => bail!(
                "--input_file: {} is a TFRecord file and {} is not. Name only shards, or only raw text",
                shard.display(),
                text.display()
            ),
            (Some(_), None) => Ok(Self::Shards(shards)),
            (None, _) => Ok(Self::Text(texts)),
        }
    }
}

pub struct Data {
    pub dataset: Dataset,
    vocabulary: Option<Vocabulary>,
    lower_case: bool,
}

struct Vocabulary {
    path: PathBuf,
    tokens: Vec<String>,
}

impl Vocabulary {
    fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), tokens: read_vocabulary(path)? })
    }
}

impl Data {
    pub(super) fn open(
        inputs: Inputs,
        flags: &LaunchFlags,
        model: &ModelSource,
        places: &Places,
        ranks: Ranks,
    ) -> Result<Self> {
        let vocab_file = flags.vocab_file.clone().or_else(|| model.beside_weights(VOCAB_FILE));
        let lower_case =
            flags.do_lower_case.or_else(|| lower_case_of_weights(model)).unwrap_or(true);
        let shards = match inputs {
            Inputs::Shards(_) if flags.dupe_factor.is_some() => bail!(
                "--dupe_factor applies to raw text, and --input_file names shards. Leave it out"
            ),
            Inputs::Shards(shards) => shards,
            Inputs::Text(texts) => raw_text::shards(
                texts,
                flags,
                vocab_file.clone(),
                lower_case,
                &model.spec(None)?,
                places,
            )?,
        };
        check_shard_count(&shards, ranks, &places.output_dir)?;
        let dataset = Dataset::open(&shards)?;
        check_length_flags(&dataset, flags)?;

        let named = vocab_file.as_deref().map(Vocabulary::read).transpose()?;
        let Some(tokenizer) = dataset.tokenizer() else {
            return Ok(Self { dataset, vocabulary: named, lower_case });
        };
        let (own, lower_case) = (Vocabulary::read(&tokenizer.vocab_file)?, tokenizer.lower_case);
        if let Some(named) = named.filter(|named| named.tokens != own.tokens) {
            bail!(
                "the shards were made with {}, which differs from {}. Make them again with that vocabulary, or pass theirs as --vocab_file",
                own.path.display(),
                named.path.display()
            );
        }
        ensure!(
            flags.do_lower_case.is_none_or(|flag| flag == lower_case),
            "the shards were made with --do_lower_case={lower_case}. Leave that flag out, or make them again"
        );
        Ok(Self { dataset, vocabulary: Some(own), lower_case })
    }

    pub fn vocabulary_size(&self) -> Option<usize> {
        self.vocabulary.as_ref().map(|vocabulary| vocabulary.tokens.len())
    }

    pub fn check_fits(&self, task: &dyn Task, spec: &ModelSpec) -> Result<()> {
        for (shard, path) in self.dataset.paths().into_iter().enumerate() {
            task.check_data(self.dataset.shard_features(shard))
                .with_context(|| path.display().to_string())?;
        }
        let rows = dimension(spec, "vocab_size")?;
        match &self.vocabulary {
            Some(Vocabulary { path, tokens }) => ensure!(
                tokens.len() <= rows,
                "{} has {1} tokens, more than the model's vocab_size of {rows}. Set vocab_size to {1}",
                path.display(),
                tokens.len()
            ),
            None => tracing::warn!(
                "the shards name no vocabulary, so the model (vocab_size {rows}) is saved without a tokenizer. Give --vocab_file"
            ),
        }
        Ok(())
    }

    /// What Hugging Face needs beside a model in order to load its tokenizer.
    pub fn tokenizer_files(&self, spec: &ModelSpec) -> Result<Vec<(String, Vec<u8>)>> {
        let Some(vocabulary) = &self.vocabulary else { return Ok(vec![]) };
        let config = serde_json::json!({
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": self.lower_case,
            "model_max_length": dimension(spec, "max_position_embeddings")?,
        });
        Ok(vec![
            (VOCAB_FILE.into(), (vocabulary.tokens.join("\n") + "\n").into()),
            (TOKENIZER_CONFIG_FILE.into(), serde_json::to_vec_pretty(&config)?),
        ])
    }
}

fn lower_case_of_weights(model: &ModelSource) -> Option<bool> {
    let text = small_file::read_text(&model.beside_weights(TOKENIZER_CONFIG_FILE)?).ok()?;
    serde_json::from_str::<serde_json::Value>(&text).ok()?["do_lower_case"].as_bool()
}

fn check_shard_count(shards: &[PathBuf], ranks: Ranks, output_dir: &Path) -> Result<()> {
    if shards.len() >= ranks.count {
        return Ok(());
    }
    let quoted = |path: &Path| Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
    let files = shards.iter().map(|path| quoted(path)).collect::<Result<Vec<_>>>()?.join(" ");
    let mut target = output_dir.components().as_path().as_os_str().to_owned();
    target.push("-shards");
    let target = quoted(Path::new(&target))?;
    bail!(
        "Input Files must be sharded: {} for {ranks}, and each needs at least one. Split them, then launch with --input_file {target}:\n  \
         shard-tool split {files} --shards {} --output_dir {target}",
        counted(shards.len(), "shard"),
        ranks.count,
    )
}

fn check_length_flags(dataset: &Dataset, flags: &LaunchFlags) -> Result<()> {
    let lengths = [
        ("--max_seq_length", flags.max_seq_length, "input_ids"),
        ("--max_predictions_per_seq", flags.max_predictions_per_seq, "masked_lm_positions"),
    ];
    let features = dataset.spec().features;
    for (flag, given, feature) in lengths {
        if let (Some(given), Some(stored)) = (given, features.get(feature)) {
            let stored = stored.max_length;
            ensure!(
                given as u64 == stored,
                "{flag} is {given}, but the shards were made with {stored}. Leave the flag out, or make them again"
            );
        }
    }
    Ok(())
}
