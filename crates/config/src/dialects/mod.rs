//! The flags of Google's, NVIDIA's and Uni-Core's scripts, translated into settings.
//!
//! Every flag is understood in every dialect; a dialect decides only the defaults. Nothing here
//! logs, or looks at a file.

mod google;
mod modern;
mod nvidia;
#[cfg(test)]
mod tests;
mod unicore;
mod unused;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

use crate::family::ModelSummary;
use crate::flags::{LaunchFlags, Optimizer};
use crate::notices::Notices;
use crate::settings::{Settings, Stored};
use nvidia::NvidiaFlags;
use unicore::UnicoreFlags;
use unused::UnusedFlags;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dialect {
    Google,
    Nvidia,
    Unicore,
    /// No flag names it. A model of a [`Family`](crate::Family) has it by default.
    #[value(skip)]
    Modern,
}

impl Dialect {
    fn description(self) -> &'static str {
        match self {
            Self::Google => "google (Google's BERT)",
            Self::Nvidia => "nvidia (NVIDIA's BERT)",
            Self::Unicore => "unicore (Uni-Core)",
            Self::Modern => "coord's own for this model",
        }
    }
}

/// That of a launch that names neither an optimizer nor a dialect.
pub fn default_optimizer(model: Option<ModelSummary>) -> Optimizer {
    model.map_or(google::DEFAULTS.optimizer, |_| modern::OPTIMIZER)
}

/// What a registry has under a name.
#[derive(Clone, Copy)]
pub enum Part {
    Task,
    Model,
    Loss,
}

/// Everything that may follow `coord launch`.
#[derive(Args)]
#[command(
    after_help = "Flags take dashes or underscores. They may also stand as keys in ./coord.toml.\n\
    The defaults shown are those of Google's BERT. Llama, Mistral, Qwen, ModernBERT and XLM-RoBERTa have their own, with adamw and wsd.\n\
    Every flag of Google's and NVIDIA's run_pretraining.py and of unicore-train is understood: see docs/recipes.md."
)]
pub struct LaunchCommand {
    #[command(flatten)]
    unused: UnusedFlags,
    #[command(flatten)]
    flags: LaunchFlags,
    /// Settings to use in place of ./coord.toml, such as those saved in a job's folder
    #[arg(long, help_heading = None, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Whose defaults to use [default: as the flags and the model suggest]
    #[arg(long, help_heading = None, value_name = "NAME", value_enum)]
    dialect: Option<Dialect>,
    #[command(flatten)]
    nvidia: NvidiaFlags,
    #[command(flatten)]
    unicore: UnicoreFlags,
}

impl LaunchCommand {
    /// The settings before the model is known, which serve to find it, the data and the hosts. The
    /// notices name the dialect, and each flag that has no meaning here.
    pub fn translate(
        &self,
        is_registered: &dyn Fn(Part, &str) -> bool,
        notices: &mut Notices,
    ) -> Result<Settings> {
        let named = self.dialect(notices)?;
        self.unused.review(notices)?;
        let settings = self.settings(named, None, None, notices)?;
        self.unicore.check_user_dir(&settings.model, is_registered, notices)?;
        settings.check()?;
        Ok(settings)
    }

    /// The job's settings. They differ from those of [`Self::translate`], which has given every
    /// notice, only in the defaults that follow the `model` or a `stored` job.
    pub fn translate_for(
        &self,
        model: Option<ModelSummary>,
        stored: Option<&Stored>,
    ) -> Result<Settings> {
        let unheard = &mut Notices::default();
        let settings = self.settings(self.dialect(unheard)?, model, stored, unheard)?;
        settings.check_optimizer()?;
        Ok(settings.keeping(stored))
    }

    fn settings(
        &self,
        named: Option<Dialect>,
        model: Option<ModelSummary>,
        stored: Option<&Stored>,
        notices: &mut Notices,
    ) -> Result<Settings> {
        let Self { flags, nvidia, unicore, .. } = self;
        let dialect = named.or(model.and(Some(Dialect::Modern))).unwrap_or(Dialect::Google);
        let mut settings = match (dialect, model) {
            (Dialect::Modern, Some(model)) => {
                Settings::new(flags, modern::defaults(model, stored.map(|it| &it.optimizer)))
            }
            (Dialect::Google | Dialect::Modern, _) => Settings::new(flags, google::DEFAULTS),
            (Dialect::Nvidia, _) => Settings::new(flags, nvidia::DEFAULTS),
            (Dialect::Unicore, _) => unicore::settings(flags),
        };
        settings.unnamed_dialect = named.is_none().then(|| dialect.description());
        let settings = nvidia.translate(settings, flags, dialect, notices)?;
        unicore.translate(settings, flags, dialect, notices)
    }

    /// `None` if nothing speaks for any.
    fn dialect(&self, notices: &mut Notices) -> Result<Option<Dialect>> {
        let (dialect, sign) = match (self.dialect, self.nvidia.sign(), self.unicore.sign()) {
            (Some(dialect), ..) => (dialect, "by --dialect".into()),
            (None, Some(nvidia), Some(unicore)) => bail!(
                "{nvidia} is NVIDIA's and {unicore} is Uni-Core's. Say whose defaults to use with --dialect"
            ),
            (None, Some(sign), None) => (Dialect::Nvidia, format!("because of {sign}")),
            (None, None, Some(sign)) => (Dialect::Unicore, format!("because of {sign}")),
            (None, None, None) => return Ok(None),
        };
        notices.info(format!("dialect: {}, {sign}", dialect.description()));
        Ok(Some(dialect))
    }
}
