//! What a launch asks for, and which files that means.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coord_coordinator::Launch;
use coord_model::Registry;
use coord_store::Url;

use super::Ranks;
use super::assembly::{Divided, settle_for_ranks};
use super::corpus::Corpus;
use super::dry_run::Outline;
use super::inputs::Inputs;
use super::model::ModelSource;
use super::own_shards::Places;
use super::saved::{Earlier, Saved};
use crate::cli::dialects::notice;
use crate::cli::launch_flags::LaunchFlags;
use crate::workers::Source;

/// What is known before any host is asked or any data read.
pub struct Request {
    pub flags: LaunchFlags,
    pub source: Source,
    pub keys_folder: PathBuf,
    corpus: Corpus,
    model: ModelSource,
}

impl Request {
    pub fn new(flags: LaunchFlags, registry: &Registry) -> Result<Self> {
        ensure!(
            flags.trains() || flags.evaluates(),
            "At least one of --do_train and --do_eval must be True"
        );
        ensure!(
            !flags.tensorboard_logdir.as_ref().is_some_and(Url::is_one),
            "--tensorboard_logdir cannot be in S3. Name a folder of this machine"
        );
        Ok(Self {
            source: flags.workers.source(flags.nodes.as_deref(), flags.ranks)?,
            corpus: Corpus::find(&flags)?,
            model: ModelSource::find(&flags, registry)?,
            keys_folder: flags
                .keys
                .clone()
                .map_or_else(coord_transport::ensure_default_keys, Ok)?,
            flags,
        })
    }

    /// Shards, the vocabulary and the weights all tell of the corpus.
    pub fn keep_private_as_inputs(&self) {
        let output_dir = self.flags.output_dir.clone().unwrap_or_default();
        coord_os::privacy::inherit_from(&self.corpus.paths(), &output_dir);
        // So do those of an earlier job. A name that is no path is the hub's.
        let given = [&self.flags.init_checkpoint, &self.flags.vocab_file].into_iter().flatten();
        let given: Vec<_> = given.filter(|path| path.exists() || Url::is_one(path)).collect();
        coord_os::privacy::inherit_from(&given, &output_dir);
    }

    /// Settles which files are read, and so whether the launch evaluates.
    fn divide(self, earlier: Option<&Earlier>) -> Result<Divided> {
        let Self { mut flags, corpus, model, .. } = self;
        let files = corpus.divide(&mut flags, earlier.map(|earlier| &earlier.files))?;
        let is_text = |inputs: &Inputs| matches!(inputs, Inputs::Text(_));
        if !is_text(&files.inputs) && !files.held_out.as_ref().is_some_and(is_text) {
            flags.text.given().for_each(|flag| notice(flag, "no raw text is read"));
        } else if earlier.is_none() {
            let texts = files.held_out.iter().chain([&files.inputs]).filter(|it| is_text(it));
            flags.text.texts(texts.flat_map(Inputs::paths).cloned().collect()).check_flags()?;
        }
        if !flags.evaluates() && !flags.eval_file.is_empty() {
            notice("--eval_file", "evaluation is turned off");
        }
        if !flags.evaluates() && flags.eval_every_steps.is_some() {
            notice("--eval_every_steps", "evaluation is turned off");
        }
        Ok(Divided { flags, files, model })
    }

    /// The checks of [`Self::into_launch`] that leave nothing behind.
    pub fn into_outline(
        self,
        ranks: &Ranks,
        earlier: Option<&Earlier>,
        places: &Places,
        registry: &Registry,
    ) -> Result<Outline> {
        let mut request = self.divide(earlier)?;
        if let Inputs::Text(files) | Inputs::Lmdb(files) = request.files.inputs {
            settle_for_ranks(&mut request.flags, ranks, earlier)?;
            return Ok(Outline::Unprepared { files, global_batch: request.flags.train_batch_size });
        }
        request.files.held_out.take_if(|inputs| !matches!(inputs, Inputs::Shards(_)));
        request.flags.tensorboard_logdir = None;
        let (launch, _) = request.into_launch(ranks, earlier, places, registry)?;
        Ok(Outline::Checked(Box::new(launch.job), launch.dataset))
    }

    pub fn into_launch(
        self,
        ranks: &Ranks,
        earlier: Option<&Earlier>,
        places: &Places,
        registry: &Registry,
    ) -> Result<(Launch, Saved)> {
        self.divide(earlier)?.into_launch(ranks, earlier, places, registry)
    }
}
