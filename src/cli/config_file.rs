//! `coord.toml`, whose keys stand in for flags that the command line leaves out.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command};
use coord_coordinator::folder::SETTINGS_FILE;
use toml::{Spanned, Value};

use super::{flags, log_format};
use crate::small_file;

pub const FORMAT_VERSION: i64 = 1;
/// The keys of a saved file that are not flags.
pub const VERSION_KEY: &str = "format_version";
pub const FIRST_RANKS_KEY: &str = "first_ranks";

/// Adds the settings of `--config`, or else of the working folder or of a stored job, if `args`
/// call `subcommand`.
pub fn complete<Cli: clap::Parser>(
    mut args: Vec<OsString>,
    subcommand: &str,
) -> Result<Vec<OsString>> {
    if args.get(1).is_none_or(|word| word != subcommand) {
        return Ok(args);
    }
    let mut program = flags::adapt(Cli::command());
    program.build();
    // What is missing may be in the file. Mistakes are reported when all is parsed in earnest.
    let glance = |args: &[OsString]| {
        let lenient = program.clone().ignore_errors(true);
        let matches = lenient.try_get_matches_from(flags::respell(&program, args.to_vec()));
        matches.ok().inspect(log_format::apply)
    };
    let Some(matches) = glance(&args) else { return Ok(args) };
    let Some(given) = matches.subcommand_matches(subcommand) else { return Ok(args) };
    let path = match given.get_one::<PathBuf>("config") {
        Some(path) => Some(path.clone()),
        None if Path::new(SETTINGS_FILE).exists() => Some(SETTINGS_FILE.into()),
        None => of_stored_job(given),
    };
    let Some(path) = &path else { return Ok(args) };
    let command = program.find_subcommand(subcommand).context("no subcommand")?;
    let settings = read(path, command)?.into_iter();
    let wanted = settings.filter(|(arg, _)| !is_overridden(arg, command, given));
    args.splice(2..2, wanted.map(|(_, word)| word));
    glance(&args);
    tracing::info!("using the settings in {}", path.display());
    Ok(args)
}

/// A command that names a job's folder and no data can only mean to resume that job.
fn of_stored_job(given: &ArgMatches) -> Option<PathBuf> {
    let data = ["input_file", "eval_file", "input_files_dir", "eval_files_dir", "data"];
    let names_data = data.iter().any(|flag| given.try_contains_id(flag).unwrap_or(false));
    let folder = given.try_get_one::<PathBuf>("output_dir").ok()??;
    Some(folder.join(SETTINGS_FILE)).filter(|path| !names_data && path.exists())
}

/// Whether the command line has this flag, or one that excludes it.
fn is_overridden(arg: &Arg, command: &Command, given: &ArgMatches) -> bool {
    let excludes =
        |first: &Arg, second: &Arg| command.get_arg_conflicts_with(first).contains(&second);
    let is_given = |other: &&Arg| {
        other.get_action().takes_values()
            && given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    let mut on_command_line = command.get_arguments().filter(is_given);
    on_command_line.any(|other| other == arg || excludes(other, arg) || excludes(arg, other))
}

/// Each setting's flag, and the word that says it on a command line.
fn read<'a>(path: &Path, command: &'a Command) -> Result<Vec<(&'a Arg, OsString)>> {
    let text = small_file::read_text(path)?;
    let mut settings: BTreeMap<Spanned<String>, Value> =
        toml::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
    if let Some(version) = settings.remove(VERSION_KEY) {
        check_version(path, &version)?;
    }
    settings.remove(FIRST_RANKS_KEY);
    let mut seen = HashSet::new();
    let mut translate = |key: &str, value: &Value| {
        let (arg, word) = setting(command, &key.replace('-', "_"), value)?;
        ensure!(seen.insert(arg.get_id()), "{} is set twice. Keep one", arg.get_id());
        Ok((arg, word))
    };
    let words = settings.iter().map(|(key, value)| {
        let line = text[..key.span().start].matches('\n').count() + 1;
        translate(key.get_ref(), value).with_context(|| format!("{}:{line}", path.display()))
    });
    words.collect()
}

pub fn check_version(path: &Path, version: &Value) -> Result<()> {
    ensure!(
        version.as_integer().is_some_and(|version| version <= FORMAT_VERSION),
        "{} has format version {version}, from a newer release. Upgrade coord",
        path.display()
    );
    Ok(())
}

fn setting<'a>(command: &'a Command, key: &str, value: &Value) -> Result<(&'a Arg, OsString)> {
    let is_meant =
        |arg: &&Arg| flags::is_named(arg, key) || arg.is_positional() && arg.get_id() == key;
    let arg = command.get_arguments().find(is_meant).filter(|arg| arg.get_action().takes_values());
    let name = command.get_name();
    let arg =
        arg.with_context(|| format!("{key} is not a flag. `coord {name} --help` lists them"))?;
    ensure!(key != "config", "one settings file cannot name another");
    let value = spell(value)?;
    let word = OsString::from(if arg.is_positional() { value } else { format!("--{key}={value}") });
    match command.clone().try_get_matches_from([name.into(), word.clone()]) {
        Err(error) if error.kind() != clap::error::ErrorKind::MissingRequiredArgument => {
            let message = error.to_string();
            let first = message.trim_start_matches("error: ").split("\n\n").next();
            Err(anyhow!("{}", first.unwrap_or_default()))
        }
        _ => Ok((arg, word)),
    }
}

fn spell(value: &Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(switch) => switch.to_string(),
        Value::Array(items) => items.iter().map(spell).collect::<Result<Vec<_>>>()?.join(","),
        Value::Datetime(_) | Value::Table(_) => {
            bail!("expected a number, a switch or text in quotes")
        }
    })
}
