//! What other users of a machine can reach, judged by modes. `tests/rigs` has a real second user.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::support::job::Job;
use crate::support::{SMALL_JOB, Sandbox, Worker};

/// The files below `path` that another user can open.
fn open_to_others(path: &Path) -> Vec<PathBuf> {
    match path.metadata() {
        Ok(it) if it.is_dir() && it.permissions().mode() & 0o011 != 0 => {
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            entries.flat_map(|entry| open_to_others(&entry.path())).collect()
        }
        Ok(it) if it.is_file() && it.permissions().mode() & 0o066 != 0 => vec![path.into()],
        _ => vec![],
    }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// With the usual umask, whatever that of the tests is.
fn command(sandbox: &Sandbox, program: &str, line: &str) -> std::process::Command {
    let mut command = sandbox.command("sh", "-c");
    command.args([r#"umask 022 && exec "$0" "$@""#, program]).args(line.split_whitespace());
    command
}

#[test]
fn a_workers_state_the_jobs_lock_and_the_pages_address_are_private() {
    let sandbox = Sandbox::with_shards(1);
    // As an earlier release left them, and with a file that is not ours.
    for folder in ["a", "a/block-cache", "a/jobs-1", "out"] {
        fs::create_dir(sandbox.path(folder)).unwrap();
        set_mode(&sandbox.path(folder), 0o755);
    }
    for file in
        ["a/worker.lock", "a/block-cache/0000000000000001-0.block1", "a/notes", "out/.coord-lock"]
    {
        sandbox.write(file, "");
        set_mode(&sandbox.path(file), 0o644);
    }
    let flags = "--listen 127.0.0.1:0 --state_dir a --cpu_slots 1";
    let worker = Worker::start(command(&sandbox, env!("CARGO_BIN_EXE_coord-worker"), flags));
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(1, &[]);
    assert_eq!(open_to_others(&sandbox.path("a")), [sandbox.path("a/notes")]);
    assert!(open_to_others(&sandbox.path("out/.coord-lock")).is_empty());

    let page = sandbox.status("out")["page"].as_str().unwrap().to_owned();
    let (address, path) = page.strip_prefix("http://").unwrap().split_once('/').unwrap();
    let secret = path.trim_end_matches('/');
    assert!(secret.len() >= 32 && job.launch().stderr().contains(&page));
    let answer = |path: &str| {
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()[9..12].to_owned()
    };
    for name in ["", "data.json", "metrics"] {
        assert_eq!(answer(&format!("/{secret}/{name}")), "200");
        assert_eq!(answer(&format!("/{name}")), "404");
        assert_eq!(answer(&format!("/{}/{name}", "0".repeat(secret.len()))), "404");
    }
    sandbox.coord("report out").succeeds();
    for file in open_to_others(&sandbox.path("out")) {
        let contents = fs::read(&file).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&contents).contains(secret), "{}", file.display());
    }
    job.stop();
}

#[test]
fn what_is_made_from_a_corpus_is_as_private_as_that_corpus() {
    let sandbox = Sandbox::new();
    let run =
        |program, line: &str| sandbox.spawn(command(&sandbox, program, line)).wait().succeeds();
    let launch = SMALL_JOB.replace("shards", "sample.txt");
    for (mode, name) in [(0o644, "public"), (0o600, "private")] {
        set_mode(&sandbox.path("sample.txt"), mode);
        fs::create_dir(sandbox.path(name)).unwrap();
        set_mode(&sandbox.path(name), 0o755);
        let flags = format!("--output_dir {name}/job --num_train_steps 2 --dupe_factor 1");
        run(env!("CARGO_BIN_EXE_coord"), &format!("launch {launch} {flags}"));
        for line in [
            format!("vocab sample.txt --size 300 --output_file {name}/vocab.txt"),
            format!(
                "create --input_file sample.txt --vocab_file public/vocab.txt --output_dir {name}/shards --shards 1"
            ),
            format!("split sample.txt --shards 2 --output_dir {name}/parts"),
        ] {
            run(env!("CARGO_BIN_EXE_shard-tool"), &line);
        }
    }
    set_mode(&sandbox.path("sample.txt"), 0o644);
    let mut piped = command(
        &sandbox,
        env!("CARGO_BIN_EXE_shard-tool"),
        "vocab - --size 300 --output_file private/piped.txt",
    );
    let (reader, mut writer) = std::io::pipe().unwrap();
    piped.stdin(reader);
    let piped = sandbox.spawn(piped);
    writer.write_all(&sandbox.read("sample.txt")).unwrap();
    drop(writer);
    piped.wait().succeeds();
    let flags = "--output_dir private/next --init_checkpoint private/job --num_train_steps 1";
    run(env!("CARGO_BIN_EXE_coord"), &format!("launch {launch} {flags} --dupe_factor 1"));
    assert_eq!(open_to_others(&sandbox.path("private")), [] as [PathBuf; 0]);
    let open = open_to_others(&sandbox.path("public"));
    for name in ["job/final/vocab.txt", "job/shards/vocab.txt", "vocab.txt", "shards/vocab.txt"] {
        assert!(open.contains(&sandbox.path("public").join(name)), "{name}");
    }
    let listed = sandbox.path("public/shards").metadata().unwrap();
    assert_eq!(listed.permissions().mode() & 0o777, 0o755);
}

#[test]
fn what_a_killed_program_has_left_is_removed_by_the_next() {
    let sandbox = Sandbox::new();
    let vocab = "vocab --size 300 --output_file made/vocab.txt";
    let mut waiting = sandbox.command(env!("CARGO_BIN_EXE_shard-tool"), &format!("{vocab} -"));
    waiting.stdin(std::process::Stdio::piped());
    fs::create_dir(sandbox.path("made")).unwrap();
    let killed = sandbox.spawn(waiting);
    crate::support::wait_until("its draft", || sandbox.list("made").len() == 1);
    drop(killed);
    sandbox.shard_tool(&format!("{vocab} sample.txt")).succeeds();
    assert_eq!(sandbox.list("made"), ["vocab.txt"]);
}
