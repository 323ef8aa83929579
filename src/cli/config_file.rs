//! `coord.toml`, whose keys stand in for flags that the command line leaves out.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, Command};
use toml::{Spanned, Value};

use super::flags;
use crate::small_file;

const FILE: &str = "coord.toml";

/// Adds the file's settings to `args`, if they call `subcommand` and the file is in the working folder.
pub fn complete<Cli: clap::Parser>(args: Vec<OsString>, subcommand: &str) -> Result<Vec<OsString>> {
    if args.get(1).is_none_or(|word| word != subcommand) || !Path::new(FILE).exists() {
        return Ok(args);
    }
    merge(flags::adapt(Cli::command()), args, &small_file::read_text(Path::new(FILE))?)
}

fn merge(mut program: Command, mut args: Vec<OsString>, text: &str) -> Result<Vec<OsString>> {
    program.build();
    // A mistake on the command line is reported when it is parsed in earnest.
    let Ok(matches) = program.clone().try_get_matches_from(flags::respell(&program, args.clone()))
    else {
        return Ok(args);
    };
    let (name, given) = matches.subcommand().context("no subcommand")?;
    let command = program.find_subcommand(name).context("no subcommand")?;
    let is_given =
        |arg: &&Arg| given.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let on_command_line: Vec<&Arg> = command
        .get_arguments()
        .filter(|arg| arg.get_action().takes_values())
        .filter(is_given)
        .collect();
    let excludes =
        |first: &Arg, second: &Arg| command.get_arg_conflicts_with(first).contains(&second);

    let settings: BTreeMap<Spanned<String>, Value> =
        toml::from_str(text).with_context(|| format!("cannot read {FILE}"))?;
    let mut seen = HashSet::new();
    for (key, value) in settings {
        let line = text[..key.span().start].matches('\n').count() + 1;
        let flag = key.get_ref().replace('-', "_");
        let mut add = || {
            let arg = command
                .get_arguments()
                .find(|arg| arg.get_long() == Some(&flag) && arg.get_action().takes_values());
            let arg = arg.with_context(|| {
                format!("{flag} is not a flag. `coord {name} --help` lists them")
            })?;
            ensure!(seen.insert(flag.clone()), "{flag} is set twice. Keep one");
            let word = OsString::from(format!("--{flag}={}", spell(&value)?));
            if let Err(error) = command.clone().try_get_matches_from([name.into(), word.clone()]) {
                bail!(
                    "{}",
                    error
                        .to_string()
                        .trim_start_matches("error: ")
                        .split("\n\n")
                        .next()
                        .unwrap_or_default()
                );
            }
            if !on_command_line
                .iter()
                .any(|&other| other == arg || excludes(other, arg) || excludes(arg, other))
            {
                args.insert(2, word);
            }
            Ok(())
        };
        add().with_context(|| format!("{FILE}:{line}"))?;
    }
    tracing::info!("using the settings in {FILE}");
    Ok(args)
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
