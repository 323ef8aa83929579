//! The flags of Google's, NVIDIA's and Uni-Core's scripts, translated into our own.
//!
//! Every flag is understood in every dialect; a dialect decides only the defaults.

mod google;
mod nvidia;
#[cfg(test)]
mod tests;
mod unicore;
mod unicore_unused;
mod unused;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use coord_model::Registry;

use super::launch_flags::{LaunchFlags, MAX_BATCH};
use nvidia::NvidiaFlags;
use unicore::UnicoreFlags;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Dialect {
    Google,
    Nvidia,
    Unicore,
}

/// Everything that may follow `coord launch`.
#[derive(Args)]
#[command(
    after_help = "Flags take dashes or underscores. They may also stand as keys in ./coord.toml.\n\
    Every flag of Google's and NVIDIA's run_pretraining.py and of unicore-train is understood: see docs/recipes.md."
)]
pub struct LaunchCommand {
    // First, because parsing the other fields takes their values out of the matches.
    #[command(flatten)]
    given: Given,
    #[command(flatten)]
    flags: LaunchFlags,
    /// Settings to use in place of ./coord.toml, such as those saved in a job's folder
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Whose defaults to use [default: as the flags suggest]
    #[arg(long, value_name = "NAME", value_enum)]
    dialect: Option<Dialect>,
    #[command(flatten)]
    nvidia: NvidiaFlags,
    #[command(flatten)]
    unicore: UnicoreFlags,
}

impl LaunchCommand {
    /// Prints the dialect, and a notice for each flag that has no meaning here.
    pub fn translate(self, registry: &Registry) -> Result<LaunchFlags> {
        let dialect = self.dialect()?;
        let Self { given, mut flags, nvidia, unicore, .. } = self;
        flags.names_dialect = dialect.is_some();
        flags.is_googles_dialect = matches!(dialect, None | Some(Dialect::Google));
        unused::review(&given.0)?;
        nvidia.translate(&mut flags, &given, dialect == Some(Dialect::Nvidia))?;
        unicore.translate(&mut flags, &given, dialect == Some(Dialect::Unicore), registry)?;
        flags.optimizer.check()?;
        Ok(flags)
    }

    /// `None` if nothing speaks for any.
    fn dialect(&self) -> Result<Option<Dialect>> {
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
        tracing::info!("dialect: {name} ({tool}), {sign}");
        Ok(Some(dialect))
    }
}

/// What the user wrote, as against what has its default. It also declares the unused flags.
struct Given(ArgMatches);

impl Given {
    fn has(&self, flag: &str) -> bool {
        self.0.value_source(flag) == Some(ValueSource::CommandLine)
    }

    /// Gives `field`, which holds `flag`, a dialect's default.
    fn default<T>(&self, flag: &str, field: &mut T, value: T) {
        if !self.has(flag) {
            *field = value;
        }
    }
}

impl FromArgMatches for Given {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.clone_from(matches);
        Ok(())
    }
}

impl Args for Given {
    fn augment_args(command: Command) -> Command {
        command.args(unused::arguments())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

pub fn notice(flag: &str, why: &str) {
    tracing::info!("notice: {flag} is ignored: {why}");
}

/// `batch` records, `factor` times over.
pub fn multiplied(batch: u32, factor: u32) -> Result<u32> {
    match batch.checked_mul(factor) {
        Some(product) if i64::from(product) <= MAX_BATCH => Ok(product),
        _ => bail!("a batch of {batch} × {factor} records is over the limit of {MAX_BATCH}"),
    }
}
