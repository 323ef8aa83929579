//! Other tools' flags that have no meaning here, or that cannot be honoured.

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, value_parser};

use super::{google, notice, nvidia, unicore_unused};

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Notice,
    Refusal,
}

pub struct Unused {
    pub answer: Answer,
    /// Separated by spaces: `name` for a switch, `name=` for a flag with a value, and `name=value`
    /// for one that is not refused at that value, which is its default.
    pub flags: &'static str,
    pub why: &'static str,
}

pub const fn ignored(flags: &'static str, why: &'static str) -> Unused {
    Unused { answer: Answer::Notice, flags, why }
}

pub const fn refused(flags: &'static str, why: &'static str) -> Unused {
    Unused { answer: Answer::Refusal, flags, why }
}

impl Unused {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        [google::UNUSED, nvidia::UNUSED, unicore_unused::UNUSED].into_iter().flatten()
    }

    /// Each flag's name, and its default unless it is a switch.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
        self.flags.split_whitespace().map(|flag| match flag.split_once('=') {
            Some((name, default)) => (name, Some(default)),
            None => (flag, None),
        })
    }
}

pub fn arguments() -> impl Iterator<Item = Arg> {
    Unused::all().flat_map(Unused::flags).map(|(name, default)| {
        let argument = Arg::new(name).long(name).hide(true);
        if default.is_none() { argument.value_parser(value_parser!(bool)) } else { argument }
    })
}

/// Gives a notice for each such flag that is there, or refuses the first that it must.
pub fn review(matches: &ArgMatches) -> Result<()> {
    for unused in Unused::all() {
        let is_given =
            |(name, _): &(&str, _)| matches.value_source(name) == Some(ValueSource::CommandLine);
        for (name, default) in unused.flags().filter(is_given) {
            let is_harmless = match default {
                None => matches.get_one(name) == Some(&false),
                Some(default) => matches.get_one::<String>(name).is_some_and(|v| same(v, default)),
            };
            match unused.answer {
                Answer::Notice => notice(&format!("--{name}"), unused.why),
                Answer::Refusal if is_harmless => {
                    notice(&format!("--{name}"), "it has its default")
                }
                Answer::Refusal => {
                    bail!("--{name} cannot be honoured: {}. Leave it out", unused.why)
                }
            }
        }
    }
    Ok(())
}

fn same(value: &str, default: &str) -> bool {
    value == default || value.parse::<f64>().is_ok_and(|number| Ok(number) == default.parse())
}
