//! Errors come from workers as text, which names files in folders that no user has seen.

use coord_folder::WORKER_FOLDER;
use coord_job::Report;
use coord_os::spelling::System;

/// In a worker's state folder. Below it lie a job's id, a folder and the files.
const JOBS_FOLDER: &str = "jobs-1";

pub fn of_report(mut report: Report) -> Report {
    if let Report::Failed { message, .. } | Report::Saved { error: Some(message), .. } = &mut report
    {
        *message = of_paths(message);
    }
    report
}

/// Names each of a worker's files by the folder that the user chose for it: the job's
/// `--output_dir`, or the worker's `--state_dir`.
pub fn of_paths(message: &str) -> String {
    // The worker's system need not be ours.
    let around =
        |slash| Some((slash, message.split_once(&format!("{slash}{JOBS_FOLDER}{slash}"))?));
    let Some((slash, (before, after))) = around('/').or_else(|| around('\\')) else {
        return message.into();
    };
    let mut starts = before.rmatch_indices(' ').map(|(space, _)| space + 1);
    let start = starts.find(|&at| System::of_absolute(&before[at..]).is_some());
    let (words, state) = before.split_at(start.unwrap_or(0));
    let folder = match state.rsplit_once(slash) {
        Some((job, name)) if name.starts_with(WORKER_FOLDER) => job,
        _ => state,
    };
    let (inner, rest) = after.split_at(after.find([' ', ':', ';', ',']).unwrap_or(after.len()));
    let file = inner.split(slash).nth(2).map_or("folder".into(), |name| format!("copy of {name}"));
    format!("{words}the worker's {file} in {folder}{}", of_paths(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workers_file_is_named_by_the_users_folder() {
        let cases = [
            (
                "cannot write /my job/.coord-worker-2/jobs-1/a-1/draft-7/model.safetensors: full",
                "cannot write the worker's copy of model.safetensors in /my job: full",
            ),
            (
                "/state/jobs-1/a-1/draft-7 is not /state/jobs-1/a-1/incoming-1/config.json",
                "the worker's folder in /state is not the worker's copy of config.json in /state",
            ),
            (
                r"cannot write C:\my job\.coord-worker\jobs-1\a-1\draft-7\config.json: full",
                r"cannot write the worker's copy of config.json in C:\my job: full",
            ),
            ("cannot read /data/shard", "cannot read /data/shard"),
        ];
        cases.iter().for_each(|(message, expected)| assert_eq!(of_paths(message), *expected));
    }
}
