//! Which `coord.toml` a launch reads.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgMatches, Command};
use coord_config::file::Values;
use coord_config::flags::job_of;
use coord_config::log_format;
use coord_config::spelling::respell;
use coord_folder::{JOB_FILE, SETTINGS_FILE};

const LAUNCH: &str = "launch";

/// If `args` are a launch, gives `program` the settings of `--config`, or else those of the working
/// folder or of a stored job. Beneath those, a fork has the settings of the job that it comes from.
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
    let launch = program.find_subcommand(LAUNCH).expect("it has just been parsed").clone();
    let with = |values: &Values| program.clone().mut_subcommand(LAUNCH, |it| values.apply(it));
    let own = find(&given);
    let stored = of_stored_job(&given).filter(|_| own.is_none() && !given.contains_id("fork_from"));
    let mut paths = Vec::from_iter(own.or(stored.clone()));
    let read = paths.first().map(|path| Values::read(path, &launch, &given)).transpose()?;
    let mut values = read.unwrap_or_default();
    if stored.is_some() {
        values = values.as_asked(&given);
    }
    // That file may be the one to ask for a fork.
    let so_far = if paths.is_empty() { None } else { glance(&with(&values)) };
    let so_far = so_far.as_ref().and_then(|it| it.subcommand_matches(LAUNCH)).unwrap_or(&given);
    if let Some(path) = of_fork(so_far) {
        values = values.inheriting(&path, &launch, &given)?;
        paths.push(path);
    }
    if paths.is_empty() {
        return Ok(program);
    }
    let program = with(&values);
    // The file may set the log's format.
    glance(&program);
    paths.iter().for_each(|path| tracing::info!("using the settings in {}", path.display()));
    Ok(program)
}

fn find(given: &ArgMatches) -> Option<PathBuf> {
    match given.get_one::<PathBuf>("config") {
        Some(path) => Some(path.clone()),
        // A fork has its job's settings, and not those that happen to lie here.
        None if given.contains_id("fork_from") => None,
        None => Some(PathBuf::from(SETTINGS_FILE)).filter(|path| path.exists()),
    }
}

/// A fork that has begun has settings of its own, and needs the first job no more.
fn of_fork(flags: &ArgMatches) -> Option<PathBuf> {
    let checkpoint = flags.get_one::<PathBuf>("fork_from")?;
    let own = flags.get_one::<PathBuf>("output_dir").filter(|it| it.join(JOB_FILE).exists());
    let folder = own.map_or(job_of(checkpoint), PathBuf::as_path);
    Some(folder.join(SETTINGS_FILE)).filter(|path| path.exists())
}

/// A command that names a job's folder and no data can only mean that job.
fn of_stored_job(given: &ArgMatches) -> Option<PathBuf> {
    let data = ["input_file", "source", "eval_file", "input_files_dir", "eval_files_dir", "data"];
    let names_data = data.iter().any(|flag| given.try_contains_id(flag).unwrap_or(false));
    let folder = given.try_get_one::<PathBuf>("output_dir").ok()??;
    Some(folder.join(SETTINGS_FILE)).filter(|path| !names_data && path.exists())
}
