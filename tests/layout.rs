//! The dependencies that docs/architecture.md allows, on crates and on Unix.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// The folders in the first column of the architecture's table, from the top.
fn documented_rows() -> Vec<&'static str> {
    let rows =
        include_str!("../docs/architecture.md").lines().filter_map(|line| line.strip_prefix("| `"));
    rows.map(|row| row.split('`').next().unwrap().trim_end_matches('/')).collect()
}

/// Each package's folder, and the folders of the workspace's packages that it depends on.
fn dependencies() -> HashMap<String, Vec<String>> {
    let root = env!("CARGO_MANIFEST_DIR");
    let arguments = ["metadata", "--format-version=1", "--no-deps", "--offline"];
    let output = Command::new(env!("CARGO")).args(arguments).current_dir(root).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let folder = |path: &Value| {
        let folder =
            path.as_str()?.strip_prefix(root)?.trim_end_matches("Cargo.toml").trim_matches('/');
        Some(if folder.is_empty() { "src" } else { folder }.to_owned())
    };
    let describe = |package: &Value| {
        let needs = package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|needed| folder(&needed["path"]));
        (folder(&package["manifest_path"]).unwrap(), needs.collect())
    };
    metadata["packages"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn a_row_depends_only_on_rows_above_it() {
    let rows = documented_rows();
    let row = |folder: &str| {
        rows.iter()
            .position(|row| *row == folder)
            .unwrap_or_else(|| panic!("{folder} is not in the table"))
    };
    let dependencies = dependencies();
    assert!(dependencies["src"].contains(&"worker".into()));
    for (folder, needs) in &dependencies {
        for needed in needs {
            assert!(row(needed) < row(folder), "{folder} depends on {needed}");
        }
    }
}

#[test]
fn the_worker_and_the_coordinator_hold_no_training_code() {
    let dependencies = dependencies();
    let mut reached =
        vec!["worker", "coordinator", "crates/cluster", "crates/run", "crates/dashboard"];
    while let Some(folder) = reached.pop() {
        let forbidden = ["crates/compute", "crates/collective", "crates/model", "crates/trainer"];
        assert!(!forbidden.contains(&folder), "they depend on {folder}");
        reached.extend(dependencies[folder].iter().map(String::as_str));
    }
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.into())),
    }
}

/// `.ci/check-windows` is the full check, and too slow for every run.
#[test]
fn what_windows_cannot_compile_stays_in_a_few_places() {
    let unix_only = [
        "os::unix",
        "os::fd",
        "signal::unix",
        "net::unix",
        "UnixStream",
        "libc::",
        "rustix::fs",
        "rustix::mm",
        "rustix::process",
        "signal_hook",
        "sd_notify",
        "process_group(",
    ];
    // Outside `crates/os`, each is a feature that Windows goes without.
    let allowed = [
        "crates/os/src/unix",
        "crates/collective/src/ring/shared",
        "crates/compute/src/pages.rs",
        "worker/src/programs",
        "worker/src/systemd.rs",
    ];
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let sources = |folder: &str| root.join(folder).join(if folder == "src" { "" } else { "src" });
    let mut files: Vec<_> = dependencies().keys().flat_map(|it| rust_files(&sources(it))).collect();
    files.retain(|file| {
        let text = fs::read_to_string(file).unwrap();
        let before_tests = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        unix_only.iter().any(|word| before_tests.contains(word))
    });
    assert!(files.contains(&root.join("crates/os/src/unix/files.rs")));
    files.retain(|file| !allowed.iter().any(|place| file.starts_with(root.join(place))));
    assert!(files.is_empty(), "{files:?} must leave what only Unix has to crates/os");
}
