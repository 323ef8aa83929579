//! Completes a command line as torchrun would: with the flags that its variables stand for, and
//! with no `--` before the user's command.

use std::error::Error;
use std::ffi::OsString;

use anyhow::{Context, Result, anyhow};
use clap::{Command, Id};
use coord_config::spelling::{adapt, is_named};

/// `PET_` and one of these in capitals stands for that flag.
const FLAGS: &str = "nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf standalone \
    max_restarts monitor_interval start_method event_log_handler role module no_python run_path \
    log_dir redirects tee log_line_prefix_template local_ranks_filter duplicate_stdout_filters \
    duplicate_stderr_filters node_rank master_addr master_port local_addr signals_to_handle \
    shutdown_timeout exit_barrier_timeout virtual_local_rank";
/// These give way to a `PET_` variable.
const FALLBACKS: [(&str, &str); 2] = [
    ("shutdown_timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
    ("log_line_prefix_template", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
];

/// Puts `--` before the user's command, which torchrun does not ask for, so that its arguments are
/// not respelled as our flags are. Adds the flags that torchrun's variables stand for.
pub fn complete<Cli: clap::Parser>(mut args: Vec<OsString>) -> Result<Vec<OsString>> {
    if !args.iter().any(|word| word == "run") {
        return Ok(args);
    }
    let mut program = adapt(Cli::command());
    program.build();
    let mut command = &program;
    let mut at = 1;
    let mut first_flag = 1;
    let mut given = vec![];
    let word = |at: usize| args.get(at).map(|word| word.to_string_lossy());
    while let Some(current) = word(at).filter(|word| word != "--") {
        at += 1;
        let (name, has_value) =
            current.split_once('=').map_or((&*current, false), |it| (it.0, true));
        let flag = command.get_arguments().find(|arg| match name.strip_prefix("--") {
            Some(name) => is_named(arg, &name.replace('-', "_")),
            None => arg.get_short().is_some_and(|short| name == format!("-{short}")),
        });
        given.extend(flag.map(clap::Arg::get_id));
        match flag.filter(|_| !has_value) {
            Some(flag) if flag.is_require_equals_set() => {
                let is_spelled_out = word(at).is_some_and(|next| next == "True" || next == "False");
                at += usize::from(is_spelled_out);
            }
            Some(flag) if flag.get_action().takes_values() => {
                let takes_many = flag.get_num_args().is_some_and(|count| count.max_values() > 1);
                let is_value = |next: &str| !next.starts_with('-') && !next.ends_with(".py");
                at += 1;
                while takes_many && word(at).is_some_and(|next| is_value(&next)) {
                    at += 1;
                }
            }
            _ if current.starts_with('-') => {}
            _ if command.get_name() == "run" => {
                args.insert(at - 1, "--".into());
                break;
            }
            _ => match command.find_subcommand(&*current) {
                Some(subcommand) => (command, first_flag) = (subcommand, at),
                None => break,
            },
        }
    }
    if command.get_name() == "run" {
        args.splice(first_flag..first_flag, flags_of_variables(command, &given)?);
    }
    Ok(args)
}

/// The flags of `run` that variables set, less those that were `given`.
fn flags_of_variables(run: &Command, given: &[&Id]) -> Result<Vec<OsString>> {
    let mut words = vec![];
    for name in FLAGS.split(' ') {
        let flag = run.get_arguments().find(|it| is_named(it, name)).expect("it is a flag of run");
        let fallback = FALLBACKS.iter().filter(|it| it.0 == name).map(|it| it.1.to_owned());
        let variables = [format!("PET_{}", name.to_uppercase())].into_iter().chain(fallback);
        let mut set = variables.filter_map(|it| Some((std::env::var_os(&it)?, it)));
        let found = set.find(|(value, _)| !value.is_empty());
        let Some((value, variable)) = found.filter(|_| !given.contains(&flag.get_id())) else {
            continue;
        };
        let setting = format!("{variable}={}, which stands for --{name}", value.display());
        let mut word = OsString::from(format!("--{name}="));
        if flag.is_require_equals_set() {
            let number = value.to_string_lossy().trim().parse::<i64>().ok();
            if number.with_context(|| format!("{setting}: expected 0 or 1"))? == 0 {
                continue;
            }
            word.push("true");
        } else {
            word.push(value);
        }
        // By itself first, so that a mistake is reported under the variable's name.
        let alone = ["run".into(), word.clone(), "true".into()];
        run.clone().try_get_matches_from(alone).map_err(|error| match error.source() {
            Some(why) => anyhow!("{setting}: {why}"),
            None => anyhow!("{setting}: {}", error.kind()),
        })?;
        words.push(word);
    }
    Ok(words)
}
