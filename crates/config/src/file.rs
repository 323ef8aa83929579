//! `coord.toml`, whose keys stand in for flags that the command line leaves out.
//!
//! Each value becomes its flag's default, as with `set_defaults` of Python's argparse. So the flag's
//! own declaration checks it, and the command line wins.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, Id};
use toml::{Spanned, Value};

use crate::flags::Scheduler;
use crate::small_file;
use crate::spelling::is_named;

pub(crate) const FORMAT_VERSION: i64 = 1;
/// The keys of a saved file that are not flags.
pub(crate) const VERSION_KEY: &str = "format_version";
pub(crate) const FIRST_RANKS_KEY: &str = "first_ranks";

/// Each flag that a file sets, with its value as the flag takes it.
pub struct Values(BTreeMap<Id, String>);

impl Values {
    /// Leaves out what the command line overrides. That is `given`, as parsed by `launch`.
    pub fn read(path: &Path, launch: &Command, given: &ArgMatches) -> Result<Self> {
        let text = small_file::read_text(path)?;
        let mut table: BTreeMap<Spanned<String>, Value> =
            toml::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
        if let Some(version) = table.remove(VERSION_KEY) {
            check_version(path, &version)?;
        }
        table.remove(FIRST_RANKS_KEY);

        let is_given = |flag: &&Arg| {
            given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let schedule = given.get_one::<Scheduler>("lr_scheduler");
        let given: Vec<_> = launch.get_arguments().filter(is_given).collect();
        let mut seen = HashSet::new();
        let mut kept: Vec<(&Arg, String)> = Vec::new();
        let mut add = |key: &str, value: &Value| {
            let (flag, value) = check_entry(launch, &key.replace('-', "_"), value)?;
            let id = flag.get_id();
            ensure!(seen.insert(id), "{id} is set twice. Keep one");
            // A saved job's file has it, though the user never gave it.
            let is_of_another_schedule =
                id == "num_decay_steps" && schedule.is_some_and(|&it| it != Scheduler::Wsd);
            if is_of_another_schedule
                || given.iter().any(|&other| other == flag || exclude(launch, flag, other))
            {
                return Ok(());
            }
            if let Some((rival, _)) = kept.iter().find(|(other, _)| exclude(launch, flag, other)) {
                bail!("{id} cannot be used with {}. Keep one", rival.get_id());
            }
            kept.push((flag, value));
            Ok(())
        };
        for (key, value) in &table {
            let line = text[..key.span().start].matches('\n').count() + 1;
            add(key.get_ref(), value).with_context(|| format!("{}:{line}", path.display()))?;
        }
        Ok(Self(kept.into_iter().map(|(flag, value)| (flag.get_id().clone(), value)).collect()))
    }

    /// `launch`, with these as its defaults.
    pub fn apply(&self, launch: Command) -> Command {
        launch.mut_args(|flag| {
            // What a flag requires may be in the file, where clap would not see it. So a dialect
            // must check that itself.
            let flag = flag.requires(Resettable::Reset);
            match self.0.get(flag.get_id()) {
                Some(value) => flag.default_value(value),
                None => flag,
            }
        })
    }
}

fn exclude(launch: &Command, first: &Arg, second: &Arg) -> bool {
    launch.get_arg_conflicts_with(first).contains(&second)
        || launch.get_arg_conflicts_with(second).contains(&first)
}

pub(crate) fn check_version(path: &Path, version: &Value) -> Result<()> {
    ensure!(
        version.as_integer().is_some_and(|version| version <= FORMAT_VERSION),
        "{} has format version {version}, from a newer release. Upgrade coord",
        path.display()
    );
    Ok(())
}

/// The flag that `key` names, and a value that it accepts.
fn check_entry<'a>(launch: &'a Command, key: &str, value: &Value) -> Result<(&'a Arg, String)> {
    let is_meant = |arg: &&Arg| is_named(arg, key) || arg.is_positional() && arg.get_id() == key;
    let flag = (launch.get_arguments().find(is_meant))
        .with_context(|| format!("{key} is not a flag. `coord launch --help` lists them"))?;
    ensure!(key != "config", "one settings file cannot name another");
    let value = as_text(value)?;
    // The flag is tried alone, since building the whole command for each key would slow the start.
    let alone = flag.clone().requires(Resettable::Reset).conflicts_with(Resettable::Reset);
    let trial = Command::new("launch").arg(alone.default_value(&value));
    trial.try_get_matches_from(["launch"]).map_err(|error| {
        let message = error.to_string();
        let first = message.trim_start_matches("error: ").split("\n\n").next();
        anyhow!("{}", first.unwrap_or_default())
    })?;
    Ok((flag, value))
}

fn as_text(value: &Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(switch) => switch.to_string(),
        Value::Array(items) => items.iter().map(as_text).collect::<Result<Vec<_>>>()?.join(","),
        Value::Datetime(_) | Value::Table(_) => {
            bail!("expected a number, a switch or text in quotes")
        }
    })
}
