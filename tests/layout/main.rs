//! The dependencies that docs/architecture.md allows, between crates, between files, and on Unix.

mod imports;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use imports::{Crate, without_tests};

/// The folders in the first column of the architecture's table, from the top.
fn documented_rows() -> Vec<&'static str> {
    let mut sections = include_str!("../../docs/architecture.md").split("\n## ");
    let section = sections.find(|section| section.starts_with("The crates")).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| `"));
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
        // Every backend, collective, model and optimizer depends on it.
        assert_ne!(folder, "crates/compute");
        reached.extend(dependencies[folder].iter().map(String::as_str));
    }
}

fn rust_files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|it| *it == "rs").map(|_| path.into())),
    }
}

fn source_folder(package: &str) -> PathBuf {
    let package = if package == "src" { "" } else { package };
    Path::new(env!("CARGO_MANIFEST_DIR")).join(package).join("src")
}

/// Each file's path below the package's `src/`, and its text.
fn sources(package: &str) -> Vec<(String, String)> {
    let folder = source_folder(package);
    let read = |file: PathBuf| {
        let path = file.strip_prefix(&folder).unwrap().to_str().unwrap().to_owned();
        (path, fs::read_to_string(file).unwrap())
    };
    rust_files(&folder).into_iter().map(read).collect()
}

#[test]
fn every_row_is_a_package() {
    let mut rows = documented_rows();
    let mut packages: Vec<_> = dependencies().into_keys().collect();
    rows.sort();
    packages.sort();
    assert_eq!(rows, packages);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for package in dependencies().keys() {
        let sources = sources(package);
        let circles = Crate::new(sources.iter().map(|(path, text)| (&**path, &**text))).circles();
        assert!(circles.is_empty(), "in {package}, these import each other: {circles:?}");
    }
}

#[test]
fn a_circle_is_found_through_a_re_export_but_not_between_a_module_and_its_child() {
    let circles = |last: &str| {
        let files = [
            ("lib.rs", "pub use a::{A, other::B as C};"),
            ("a/mod.rs", "use other::B;\npub struct A;"),
            ("a/other.rs", "use super::A;\nuse crate::{\n    last::{self, L},\n};"),
            ("last.rs", last),
        ];
        Vec::from_iter(Crate::new(files).circles())
    };
    assert_eq!(circles("// Unlike crate::C.\nuse std::fs;"), [[""; 0]; 0]);
    assert_eq!(circles("fn f() { crate::C::new(); }"), [["a/other", "last"]]);
    assert_eq!(circles("use super::A;"), [["a", "a/other", "last"]]);
}

#[test]
fn the_command_lines_leave_files_processes_and_sockets_to_the_crates() {
    let work = ["fs::", "File::", "process::Command", "TcpStream", "TcpListener", "thread::spawn"];
    let sources = sources("src");
    assert!(sources.iter().any(|(path, _)| path == "cli/coord.rs"));
    for (path, text) in sources {
        let found = work.iter().find(|word| without_tests(&text).contains(*word));
        assert_eq!(found, None, "src/{path} does more than parse a command line");
    }
}

/// A crate without unit tests builds no executable for them, and so would skip its first.
#[test]
fn a_crate_with_unit_tests_runs_them() {
    for package in dependencies().keys() {
        let manifest = fs::read_to_string(source_folder(package).with_file_name("Cargo.toml"));
        let has_tests = sources(package).iter().any(|(_, text)| text.contains("#[cfg(test)]"));
        let skips_them = manifest.unwrap().contains("\ntest = false");
        assert!(!(has_tests && skips_them), "remove `test = false` from {package}/Cargo.toml");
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
    let mut files: Vec<_> =
        dependencies().keys().flat_map(|it| rust_files(&source_folder(it))).collect();
    files.retain(|file| {
        let text = fs::read_to_string(file).unwrap();
        unix_only.iter().any(|word| without_tests(&text).contains(word))
    });
    assert!(files.contains(&root.join("crates/os/src/unix/files.rs")));
    files.retain(|file| !allowed.iter().any(|place| file.starts_with(root.join(place))));
    assert!(files.is_empty(), "{files:?} must leave what only Unix has to crates/os");
}

#[test]
fn a_user_could_have_written_llama_and_modernbert() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/model/src");
    let read = |file: &PathBuf| fs::read_to_string(file).unwrap();
    let graph: String = rust_files(&source.join("graph")).iter().map(read).collect();
    for model in ["llama", "modernbert"] {
        let text = read(&source.join("models").join(model).join("model.rs"));
        let used = text.split("graph.").skip(1);
        let used =
            used.map(|rest| rest.split(|it: char| !it.is_alphanumeric() && it != '_').next());
        let used: Vec<_> = used.flatten().collect();
        assert!(used.contains(&"rotary_attention"), "{used:?}");
        for name in used {
            assert!(graph.contains(&format!("pub fn {name}")), "{model} uses the private {name}");
        }
    }
}
