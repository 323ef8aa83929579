//! The variables from which torchrun takes the flags that its command line lacks.

use std::error::Error;
use std::ffi::OsString;

use anyhow::{Context, Result, anyhow};
use clap::{Command, Id};
use coord_config::spelling::is_named;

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

/// The flags of `run` that variables set, less those that were `given`.
pub fn flags(run: &Command, given: &[&Id]) -> Result<Vec<OsString>> {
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
