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
use coord_os::spelling::System;
use toml::{Spanned, Value};

use crate::flags::{Scheduler, SourceFlag, SourceOption};
use crate::small_file;
use crate::spelling::is_named;

pub(crate) const FORMAT_VERSION: i64 = 1;
/// The keys of a saved file that are not flags.
pub(crate) const VERSION_KEY: &str = "format_version";
pub(crate) const FIRST_RANKS_KEY: &str = "first_ranks";

/// What a saved file means by leaving out a flag that is newer than it.
const ONCE_ZERO: [&str; 2] = ["z_loss", "eval_fraction"];
/// A fork takes none of these from the first job. It works out its decay anew, and shards know
/// what was held out of them.
const NOT_INHERITED: [&str; 5] =
    ["output_dir", "tensorboard_logdir", "page_listen", "num_decay_steps", "eval_fraction"];

/// Each of these speaks of training.
const TRAINING_FLAGS: [&str; 7] = [
    "do_train",
    "eval_every_steps",
    "num_train_steps",
    "num_train_epochs",
    "num_train_tokens",
    "max_update",
    "max_epoch",
];

/// Each flag that a file sets, with its values as the flag takes them.
#[derive(Default)]
pub struct Values(BTreeMap<Id, Vec<String>>);

impl Values {
    /// Leaves out what the command line overrides. That is `given`, as parsed by `launch`.
    pub fn read(path: &Path, launch: &Command, given: &ArgMatches) -> Result<Self> {
        let (values, is_saved) = Self::default().over(path, launch, given)?;
        if is_saved {
            values.check_paths(path)?;
        }
        Ok(values)
    }

    /// A saved file's paths are absolute. Another system's would be taken for relative ones here,
    /// and the job would begin again in a folder of that name.
    fn check_paths(&self, file: &Path) -> Result<()> {
        let foreign = |text: &str| System::of_absolute(text).filter(|&it| it != System::THIS);
        let found = self.0.iter().filter_map(|(id, values)| {
            // A source's name and weight come before its files.
            let parts = if id == "source" { 3 } else { 1 };
            let mut texts = values.iter().filter_map(|value| value.splitn(parts, ':').last());
            texts.find_map(foreign).map(|system| (system, format!("--{id}")))
        });
        let (systems, flags): (Vec<_>, Vec<_>) = found.unzip();
        let Some(system) = systems.first() else { return Ok(()) };
        bail!(
            "{0} was written on {system}, and has its paths. Launch with --config {0}, and give this machine's {1}",
            file.display(),
            flags.join(" and ")
        )
    }

    /// These values, and beneath them what a fork takes from the settings of a job at `path`.
    pub fn inheriting(self, path: &Path, launch: &Command, given: &ArgMatches) -> Result<Self> {
        let own: HashSet<_> = self.0.keys().cloned().collect();
        let (mut all, _) = self.over(path, launch, given)?;
        // A job that had nothing to evaluate may be given something now.
        let is_left = |id: &Id, values: &[String]| {
            NOT_INHERITED.contains(&id.as_str()) || id == "do_eval" && values == ["false"]
        };
        all.0.retain(|id, values| own.contains(id) || !is_left(id, values));
        Ok(all)
    }

    /// For a stored job's values. `--do_eval` alone only evaluates, whatever that job was launched to do.
    pub fn as_asked(mut self, given: &ArgMatches) -> Self {
        let trains = TRAINING_FLAGS
            .iter()
            .any(|id| given.value_source(id) == Some(ValueSource::CommandLine));
        if given.get_one::<bool>("do_eval") == Some(&true) && !trains {
            self.0.insert("do_train".into(), vec!["false".into()]);
        }
        self
    }

    /// Also says whether a launch has saved the file.
    fn over(mut self, path: &Path, launch: &Command, given: &ArgMatches) -> Result<(Self, bool)> {
        let text = small_file::read_text(path)?;
        let mut table: BTreeMap<Spanned<String>, Value> =
            toml::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
        if let Some(version) = table.remove(VERSION_KEY) {
            check_version(path, &version)?;
        }
        let is_saved = table.remove(FIRST_RANKS_KEY).is_some();
        if is_saved {
            for key in ONCE_ZERO {
                table.entry(Spanned::new(0..0, key.into())).or_insert(0.into());
            }
        }

        let is_given = |flag: &&Arg| {
            given.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
                || self.0.contains_key(flag.get_id())
        };
        let overriding: Vec<_> = launch.get_arguments().filter(is_given).collect();
        let mut seen = HashSet::new();
        let mut kept: Vec<(&Arg, Vec<String>)> = Vec::new();
        let mut add = |key: &str, value: &Value| {
            let (flag, mut values) = check_entry(launch, &key.replace('-', "_"), value)?;
            let id = flag.get_id();
            ensure!(seen.insert(id), "{id} is set twice. Keep one");
            values.retain(|value| !is_outdated(id, value, given));
            if values.is_empty()
                || overriding.iter().any(|&other| other == flag || exclude(launch, flag, other))
            {
                return Ok(());
            }
            if let Some((rival, _)) = kept.iter().find(|(other, _)| exclude(launch, flag, other)) {
                bail!("{id} cannot be used with {}. Keep one", rival.get_id());
            }
            kept.push((flag, values));
            Ok(())
        };
        for (key, value) in &table {
            let line = text[..key.span().start].matches('\n').count() + 1;
            add(key.get_ref(), value).with_context(|| format!("{}:{line}", path.display()))?;
        }
        self.0.extend(kept.into_iter().map(|(flag, values)| (flag.get_id().clone(), values)));
        Ok((self, is_saved))
    }

    /// `launch`, with these as its defaults.
    pub fn apply(&self, launch: Command) -> Command {
        launch.mut_args(|flag| {
            // What a flag requires may be in the file, where clap would not see it. So a dialect
            // must check that itself.
            let flag = flag.requires(Resettable::Reset);
            match self.0.get(flag.get_id()) {
                Some(values) => flag.default_values(values),
                None => flag,
            }
        })
    }
}

/// Whether a value is about a schedule or a source that the `given` flags have replaced.
fn is_outdated(id: &Id, value: &str, given: &ArgMatches) -> bool {
    let schedule = given.get_one::<Scheduler>("lr_scheduler");
    let is_not = |shaped: &[Scheduler]| schedule.is_some_and(|it| !shaped.contains(it));
    match id.as_str() {
        "num_decay_steps" => is_not(&[Scheduler::Wsd]),
        "min_lr_ratio" => is_not(&[Scheduler::Wsd, Scheduler::Cosine]),
        "total_num_update" | "end_learning_rate" | "power" => is_not(&[Scheduler::PolynomialDecay]),
        "source_option" => (given.get_many::<SourceFlag>("source"))
            .is_some_and(|mut all| all.all(|it| it.name != SourceOption::source_in(value))),
        _ => false,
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

/// The flag that `key` names, and values that it accepts.
fn check_entry<'a>(
    launch: &'a Command,
    key: &str,
    value: &Value,
) -> Result<(&'a Arg, Vec<String>)> {
    let is_meant = |arg: &&Arg| is_named(arg, key) || arg.is_positional() && arg.get_id() == key;
    let flag = (launch.get_arguments().find(is_meant))
        .with_context(|| format!("{key} is not a flag. `coord launch --help` lists them"))?;
    ensure!(key != "config", "one settings file cannot name another");
    // Lists of files are joined with commas, which the values of these may hold themselves.
    let is_repeated = key.starts_with("source");
    let values = match value {
        Value::Array(items) if is_repeated => items.iter().map(as_text).collect::<Result<_>>()?,
        value => vec![as_text(value)?],
    };
    // The flag is tried alone, since building the whole command for each key would slow the start.
    let alone = flag.clone().requires(Resettable::Reset).conflicts_with(Resettable::Reset);
    let trial = Command::new("launch").arg(alone.default_values(&values));
    trial.try_get_matches_from(["launch"]).map_err(|error| {
        let message = error.to_string();
        let first = message.trim_start_matches("error: ").split("\n\n").next();
        anyhow!("{}", first.unwrap_or_default())
    })?;
    Ok((flag, values))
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
