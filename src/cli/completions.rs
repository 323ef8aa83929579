//! Completion scripts for shells, made from a program's own command line.

use std::io::{self, Write};

use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use clap_complete::Shell;

const NAME: &str = "completions";
const HELP: &str = "Print the script that completes this program's flags in a shell";

/// Adds `completions SHELL`, or `--completions SHELL` to a program without subcommands.
pub fn offer(program: Command) -> Command {
    let shell = Arg::new(NAME).value_name("SHELL").value_parser(value_parser!(Shell));
    match program.has_subcommands() {
        true => program.subcommand(Command::new(NAME).about(HELP).arg(shell.required(true))),
        false => program.arg(shell.long(NAME).help(HELP).exclusive(true).help_heading(None)),
    }
}

pub fn asked_for(matches: &ArgMatches) -> Option<Shell> {
    let inner = matches.subcommand().filter(|(name, _)| *name == NAME).map(|(_, inner)| inner);
    inner.unwrap_or(matches).try_get_one(NAME).ok().flatten().copied()
}

pub fn print(program: &Command, shell: Shell) -> io::Result<()> {
    let mut script = Vec::new();
    let mut shown = visible(program).version(env!("CARGO_PKG_VERSION"));
    clap_complete::generate(shell, &mut shown, program.get_name(), &mut script);
    // For bash, the generator spells a hyphen in the program's name in two ways that do not match.
    let spelled = |hyphen| program.get_name().replace('-', hyphen);
    let script = String::from_utf8_lossy(&script);
    let script = match shell {
        Shell::Bash => script.replace(&spelled("__subcmd__"), &spelled("__")),
        _ => script.into(),
    };
    coord_telemetry::output::Stdout.write_all(script.as_bytes())
}

/// The generator would also offer hidden flags, most of which are only there to be refused.
fn visible(command: &Command) -> Command {
    let arguments = command.get_arguments().filter(|arg| !arg.is_hide_set()).map(bare);
    let subcommands = command.get_subcommands().filter(|it| !it.is_hide_set()).map(visible);
    Command::new(command.get_name().to_owned())
        .about(command.get_about().cloned().unwrap_or_default())
        .args(arguments)
        .subcommands(subcommands)
}

/// Without its rules, which may name hidden flags.
fn bare(arg: &Arg) -> Arg {
    let bare = Arg::new(arg.get_id().clone())
        .short(arg.get_short())
        .help(arg.get_help().cloned().unwrap_or_default());
    let bare = arg.get_long().into_iter().fold(bare, |bare, long| bare.long(long.to_owned()));
    if arg.is_require_equals_set() || !arg.get_action().takes_values() {
        return bare.action(clap::ArgAction::SetTrue);
    }
    let hint = match arg.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
        Some("DIR" | "OUTPUT_DIR") => ValueHint::DirPath,
        Some("N" | "NAME" | "ADDR:PORT") => ValueHint::Other,
        _ => ValueHint::AnyPath,
    };
    bare.action(arg.get_action().clone())
        .value_parser(arg.get_value_parser().clone())
        .value_hint(hint)
}
