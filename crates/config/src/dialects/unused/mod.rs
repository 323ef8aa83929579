//! Other tools' flags that have no meaning here, or that cannot be honoured.

mod unicore;

use anyhow::{Result, bail};
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};

use crate::notices::Notices;

const GOOGLE: &[Unused] = &[
    ignored(
        "use_tpu tpu_name= tpu_zone= gcp_project= master= num_tpu_cores=",
        "coord trains on GPUs and CPUs, not TPUs",
    ),
    ignored("iterations_per_loop=", "every step is reported as it ends"),
];

const NVIDIA: &[Unused] = &[
    ignored("use_xla", "the kernels are fused already"),
    ignored(
        "allreduce_post_accumulation",
        "gradients are always summed over the whole batch first, and then clipped",
    ),
    ignored("report_loss dllog_path=", "every step's losses are in metrics.jsonl"),
    ignored("verbose_logging", "weights that are not found or not used are always reported"),
];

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

const fn ignored(flags: &'static str, why: &'static str) -> Unused {
    Unused { answer: Answer::Notice, flags, why }
}

const fn refused(flags: &'static str, why: &'static str) -> Unused {
    Unused { answer: Answer::Refusal, flags, why }
}

impl Unused {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        [GOOGLE, NVIDIA, unicore::UNUSED].into_iter().flatten()
    }

    /// Each flag's name, and its default unless it is a switch.
    pub fn flags(&self) -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
        self.flags.split_whitespace().map(|flag| match flag.split_once('=') {
            Some((name, default)) => (name, Some(default)),
            None => (flag, None),
        })
    }
}

/// Declares all of these flags, and holds those that are given.
pub struct UnusedFlags(Vec<Given>);

struct Given {
    name: &'static str,
    kind: &'static Unused,
    has_default: bool,
}

impl UnusedFlags {
    /// Gives a notice for each, or refuses the first that it must.
    pub fn review(&self, notices: &mut Notices) -> Result<()> {
        for Given { name, kind, has_default } in &self.0 {
            let why = match kind.answer {
                Answer::Notice => kind.why,
                Answer::Refusal if *has_default => "it has its default",
                Answer::Refusal => bail!("--{name} cannot be honoured: {}. Leave it out", kind.why),
            };
            notices.ignored(&format!("--{name}"), why);
        }
        Ok(())
    }
}

impl Args for UnusedFlags {
    fn augment_args(command: Command) -> Command {
        command.args(Unused::all().flat_map(Unused::flags).map(|(name, default)| {
            let argument = Arg::new(name).long(name).hide(true);
            if default.is_none() { argument.value_parser(value_parser!(bool)) } else { argument }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for UnusedFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for kind in Unused::all() {
            for (name, default) in kind.flags() {
                let has_default = match default {
                    None => matches.get_one::<bool>(name).map(|is_on| !is_on),
                    Some(default) => matches.get_one::<String>(name).map(|it| same(it, default)),
                };
                given.extend(has_default.map(|has_default| Given { name, kind, has_default }));
            }
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

fn same(value: &str, default: &str) -> bool {
    value == default || value.parse::<f64>().is_ok_and(|number| Ok(number) == default.parse())
}
