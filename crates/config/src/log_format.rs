//! `--log_format`, which every command of the three programs has.

use clap::{Arg, ArgMatches, ValueEnum, value_parser};
use coord_telemetry::logging::{self, Format};

const NAME: &str = "log_format";

/// The aliases are Uni-Core's names.
#[derive(Clone, Copy, ValueEnum)]
enum Choice {
    #[value(alias = "tqdm")]
    Text,
    #[value(aliases = ["simple", "none"])]
    Plain,
    Json,
}

pub fn argument() -> Arg {
    Arg::new(NAME)
        .long(NAME)
        .value_name("FORMAT")
        .value_parser(value_parser!(Choice))
        .help("Of standard error; text, the default, has progress bars on a terminal")
        .help_heading(None)
        .display_order(900)
}

pub fn apply(matches: &ArgMatches) {
    if let Some((_, inner)) = matches.subcommand() {
        return apply(inner);
    }
    logging::set_format(match matches.try_get_one(NAME).ok().flatten() {
        None | Some(Choice::Text) => Format::Text,
        Some(Choice::Plain) => Format::Plain,
        Some(Choice::Json) => Format::Json,
    });
}
