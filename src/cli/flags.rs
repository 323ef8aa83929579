//! Parses the command line of any of the three programs.

use std::ffi::OsString;

use clap::{Command, Parser};
use coord_config::log_format;
use coord_config::spelling::{adapt, respell};

use super::completions;

/// Parses `args`; on a mistake, prints it and exits with status 2. It also answers a request for
/// completions, and sets the log's format.
pub fn parse<T: Parser>(args: impl IntoIterator<Item = OsString>) -> T {
    parse_with(adapt(T::command()), args)
}

/// Likewise, where `program` is the [`adapt`]ed command of `T`, perhaps with other defaults.
pub fn parse_with<T: Parser>(program: Command, args: impl IntoIterator<Item = OsString>) -> T {
    try_parse(program, args).unwrap_or_else(|error| {
        coord_telemetry::output::drain();
        error.exit()
    })
}

fn try_parse<T: Parser>(
    program: Command,
    args: impl IntoIterator<Item = OsString>,
) -> Result<T, clap::Error> {
    let program = completions::offer(program);
    let args = respell(&program, args);
    let matches = program.try_get_matches_from(args)?;
    if let Some(shell) = completions::asked_for(&matches) {
        completions::print(&completions::offer(adapt(T::command())), shell)?;
        std::process::exit(0);
    }
    log_format::apply(&matches);
    T::from_arg_matches(&matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(clap::Parser, Debug, PartialEq)]
    struct Example {
        #[arg(long)]
        input_file: Option<String>,
        #[arg(long, default_value_t = true)]
        do_lower_case: bool,
        #[arg(long)]
        json: bool,
        #[arg(long)]
        do_train: Option<bool>,
        files: Vec<String>,
    }

    fn example(line: &str) -> Example {
        let program = adapt(<Example as clap::CommandFactory>::command());
        try_parse(program, format!("example {line}").split_whitespace().map(OsString::from))
            .unwrap()
    }

    #[test]
    fn flags_take_both_spellings_and_keep_their_values() {
        for line in
            ["--input_file a-b_c", "--input-file=a-b_c", "--input-file x --input_file=a-b_c"]
        {
            assert_eq!(example(line).input_file.as_deref(), Some("a-b_c"), "{line}");
        }
    }

    #[test]
    fn switches_take_googles_forms() {
        let defaults = example("");
        assert_eq!((defaults.do_lower_case, defaults.json, defaults.do_train), (true, false, None));
        for line in [
            "--do_lower_case=False",
            "--nodo_lower_case",
            "--no-do-lower-case",
            "--do-lower-case false",
        ] {
            assert!(!example(line).do_lower_case, "{line}");
        }
        for line in ["--do_train", "--do-train=True", "--do_train True"] {
            assert_eq!(example(line).do_train, Some(true), "{line}");
        }
        let parsed = example("--json a.tfrecord -- --json");
        assert!(parsed.json);
        assert_eq!(parsed.files, ["a.tfrecord", "--json"]);
    }
}
