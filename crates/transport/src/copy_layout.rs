//! Where the copy of a user's code lies on a worker. It is nested, so that a program which writes
//! to `../results` or `../../results` meets none of the worker's own files.

/// In the job's folder. All that it holds was sent as code, or written by the program.
pub const ROOT: &str = "copy";
/// From the root.
pub const PARENT: &str = "_/_";
pub const COPY: &str = "_/_/code";

/// A file's path among the run's results, given its path from the root. `_parent` stands for `..`.
pub fn result_path(path: &str) -> String {
    let levels = [COPY, PARENT, "_"];
    let within = levels.iter().enumerate().find_map(|(steps_up, folder)| {
        Some((steps_up, path.strip_prefix(folder)?.strip_prefix('/')?))
    });
    let (steps_up, rest) = within.unwrap_or((levels.len(), path));
    "_parent/".repeat(steps_up) + rest
}
