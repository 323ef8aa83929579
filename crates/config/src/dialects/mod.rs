//! The flags of Google's, NVIDIA's and Uni-Core's scripts, translated into settings.
//!
//! Every flag is understood in every dialect; a dialect decides only the defaults. Nothing here
//! logs, or looks at a file.

mod google;
mod nvidia;
#[cfg(test)]
mod tests;
mod unicore;
mod unused;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};

use crate::flags::LaunchFlags;
use crate::notices::Notices;
use crate::settings::Settings;
use nvidia::NvidiaFlags;
use unicore::UnicoreFlags;
use unused::UnusedFlags;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dialect {
    Google,
    Nvidia,
    Unicore,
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
    /// Whose defaults to use [default: as the flags suggest]
    #[arg(long, help_heading = None, value_name = "NAME", value_enum)]
    dialect: Option<Dialect>,
    #[command(flatten)]
    nvidia: NvidiaFlags,
    #[command(flatten)]
    unicore: UnicoreFlags,
}

impl LaunchCommand {
    /// The notices name the dialect, and each flag that has no meaning here.
    pub fn translate(
        &self,
        is_registered: &dyn Fn(Part, &str) -> bool,
        notices: &mut Notices,
    ) -> Result<Settings> {
        let Self { flags, nvidia, unicore, .. } = self;
        let named = self.dialect(notices)?;
        let dialect = named.unwrap_or(Dialect::Google);
        self.unused.review(notices)?;
        let mut settings = match dialect {
            Dialect::Google => Settings::new(flags, google::DEFAULTS),
            Dialect::Nvidia => Settings::new(flags, nvidia::DEFAULTS),
            Dialect::Unicore => unicore::settings(flags),
        };
        settings.names_dialect = named.is_some();
        let settings = nvidia.translate(settings, flags, dialect, notices)?;
        unicore.check_user_dir(&settings.model, is_registered, notices)?;
        let settings = unicore.translate(settings, flags, dialect, notices)?;
        settings.check()?;
        Ok(settings)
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
        let (name, tool) = match dialect {
            Dialect::Google => ("google", "Google's BERT"),
            Dialect::Nvidia => ("nvidia", "NVIDIA's BERT"),
            Dialect::Unicore => ("unicore", "Uni-Core"),
        };
        notices.info(format!("dialect: {name} ({tool}), {sign}"));
        Ok(Some(dialect))
    }
}
