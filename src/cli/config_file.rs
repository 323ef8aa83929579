//! Which `coord.toml` a launch reads.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{ArgMatches, Command};
use coord_config::file::Values;
use coord_config::log_format;
use coord_config::spelling::respell;
use coord_folder::SETTINGS_FILE;

const LAUNCH: &str = "launch";

/// If `args` are a launch, gives `program` the settings of `--config`, or else those of the working
/// folder or of a stored job.
pub fn merge(program: Command, args: &[OsString]) -> Result<Command> {
    // What is missing may be in the file. Mistakes are reported when all is parsed in earnest.
    let glance = |program: &Command| {
        let lenient = program.clone().ignore_errors(true);
        let matches = lenient.try_get_matches_from(respell(program, args.to_vec()));
        matches.ok().inspect(log_format::apply)
    };
    if args.get(1).is_none_or(|word| word != LAUNCH) {
        return Ok(program);
    }
    let given = glance(&program).and_then(|mut matches| matches.remove_subcommand());
    let Some((_, given)) = given else { return Ok(program) };
    let Some(path) = find(&given) else { return Ok(program) };
    let launch = program.find_subcommand(LAUNCH).expect("it has just been parsed");
    let values = Values::read(&path, launch, &given)?;
    let program = program.mut_subcommand(LAUNCH, |launch| values.apply(launch));
    // The file may set the log's format.
    glance(&program);
    tracing::info!("using the settings in {}", path.display());
    Ok(program)
}

fn find(given: &ArgMatches) -> Option<PathBuf> {
    match given.get_one::<PathBuf>("config") {
        Some(path) => Some(path.clone()),
        None if Path::new(SETTINGS_FILE).exists() => Some(SETTINGS_FILE.into()),
        None => of_stored_job(given),
    }
}

/// A command that names a job's folder and no data can only mean to resume that job.
fn of_stored_job(given: &ArgMatches) -> Option<PathBuf> {
    let data = ["input_file", "eval_file", "input_files_dir", "eval_files_dir", "data"];
    let names_data = data.iter().any(|flag| given.try_contains_id(flag).unwrap_or(false));
    let folder = given.try_get_one::<PathBuf>("output_dir").ok()??;
    Some(folder.join(SETTINGS_FILE)).filter(|path| !names_data && path.exists())
}
