//! What a job shows of itself: its status, logs, page, report and metrics, and the completions.

mod support;

use std::fs::Permissions;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use rustix::process::Signal;
use serde_json::Value;

use support::job::Job;
use support::{Sandbox, send_signal, wait_until};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const HOSTILE: &str = "</script><img src=x>\u{1b}[2J";

fn address_of(page: &str) -> &str {
    page.trim_start_matches("http://").split('/').next().unwrap()
}

fn get(page: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(address_of(page)).unwrap();
    let root = page.split_once(address_of(page)).unwrap().1.trim_end_matches('/');
    write!(stream, "GET {root}{path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

/// What a page draws its first job from.
fn data_in(page: &str) -> Value {
    let rest = page.split_once(r#"id="data">"#).unwrap().1;
    serde_json::from_str::<Value>(rest.split_once("</script>").unwrap().0).unwrap()["runs"][0]
        .take()
}

/// A copy of a stored job's small files, as `out`.
fn stored_job() -> Sandbox {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("out")).unwrap();
    for name in ["status.json", "metrics.jsonl", "events.jsonl"] {
        let stored = format!("{FIXTURES}/job-version-2/job/{name}");
        std::fs::copy(stored, sandbox.path("out").join(name)).unwrap();
    }
    sandbox
}

#[test]
fn a_running_job_is_seen_through_its_status_page_metrics_and_logs() {
    let sandbox = Sandbox::with_shards(2);
    let mut job = Job::start(&sandbox, "--ranks 2 --log_format json");
    let pids = job.trains_on(2, &[]);
    let follower = sandbox.start_coord("logs out --follow");
    let page = sandbox.status("out")["page"].as_str().unwrap().to_owned();
    assert!(page.starts_with("http://127.0.0.1:"));
    let _silent_clients: Vec<_> =
        (0..40).map(|_| TcpStream::connect(address_of(&page)).unwrap()).collect();
    wait_until("both ranks' step times", || {
        let shown = sandbox.coord("status out").succeeds().stdout;
        shown.matches(" ms/step").count() == 2 && shown.contains(&page)
    });

    send_signal(pids[1], Signal::KILL);
    job.await_event("loss", &["rank 1"]);
    job.trains_on(2, &pids[1..]);
    let metrics = get(&page, "/metrics");
    assert!(metrics.contains("\ncoord_events_total{event=\"loss\"} 1\n"), "{metrics}");
    let data = data_in(&get(&page, "/"));
    assert_eq!(data["events"]["loss"][0]["reason"], job.events("loss")[0]["reason"]);
    assert!(data["overview"]["steps"].as_array().is_some_and(|spans| !spans.is_empty()));

    let log = job.launch().stderr();
    let steps = job.stop().len();
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines: Vec<Value> = whole.map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|it| it["page"] == page && it["level"] == "info"));
    assert!(
        lines.iter().any(|it| it["event"] == "loss" && it["rank"] == 1 && it["level"] == "warn")
    );

    let followed = follower.wait().succeeds().stdout;
    assert!(followed.contains("[rank 1] warning: "), "{followed}");
    assert!(followed.contains(&format!("stopped at step {steps};")), "{followed}");
    let all = sandbox.coord("logs out --timestamps").succeeds().stdout;
    assert_eq!(all.lines().count(), followed.lines().count());
    let one = sandbox.coord("logs out --rank 1").succeeds().stdout;
    assert!(one.contains("rank 1 on") && !one.contains("rank 0 on"), "{one}");
    sandbox.coord("logs out --rank 2").refused(&["no rank 2", "below 2"]);
    assert!(sandbox.status("out").get("page").is_none());
}

#[test]
fn a_coordinator_that_freezes_has_no_speed_and_its_death_is_recorded_by_coord_stop() {
    let sandbox = Sandbox::with_shards(1);
    let worker = sandbox.worker("a", "--cpu_slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(1, &[]);
    assert!(sandbox.status("out")["seconds_left"].is_f64());
    job.launch().signal(Signal::STOP);
    // The signal may let it write once more.
    wait_until("the status to look a minute old", || {
        let mut stored: Value = serde_json::from_slice(&sandbox.read("out/status.json")).unwrap();
        stored["updated_at"] = (stored["updated_at"].as_f64().unwrap() - 60.0).into();
        sandbox.write("out/status.json", stored.to_string());
        let shown = sandbox.coord("status out").succeeds().stdout;
        shown.contains("old: the coordinator may be frozen") && !shown.contains(" left")
    });
    job.launch().signal(Signal::KILL);
    wait_until("its death", || sandbox.status("out")["state"] == "failed");
    sandbox.coord("stop out").succeeds();
    assert_eq!([job.events("coordinator_lost").len(), job.events("stopped").len()], [1, 1]);
}

#[test]
fn the_page_can_be_turned_off_and_a_port_that_is_taken_is_refused() {
    let sandbox = Sandbox::with_shards(1);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    sandbox.launch(&format!("--output_dir out --page_listen {port}")).refused(&["--page_listen"]);
    assert!(!sandbox.path("out").exists());
    let worker = sandbox.worker_command("state", &format!("--metrics_listen {port}"));
    sandbox.spawn(worker).wait().refused(&["--metrics_listen"]);

    sandbox.write("coord.toml", "page_listen = 'off'\nlog_format = 'json'\n");
    let log = sandbox.launch("--output_dir out --num_train_steps 2").succeeds().stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line.get("page").is_none()));
    let progress = lines.iter().rfind(|line| line.get("tokens_per_second").is_some()).unwrap();
    assert_eq!(progress["loss"], sandbox.metrics("out")[1]["loss"]);
    // The first step is slow, and counts only until there is a second.
    let second = |key| sandbox.metrics("out")[1][key].as_f64().unwrap();
    let [flops, tokens] =
        ["model_flops_per_second", "tokens_per_second"].map(|it| progress[it].as_f64().unwrap());
    assert!((flops / tokens * second("tokens") / second("model_flops") - 1.0).abs() < 1e-9);
}

#[test]
fn stored_jobs_have_reports() {
    let sandbox = Sandbox::new();
    for (version, first_loss) in [(1, 4.859_794), (2, 4.184_538)] {
        let job = format!("{FIXTURES}/job-version-{version}/job");
        let data = data_in(&sandbox.coord(&format!("report {job} -o -")).succeeds().stdout);
        assert_eq!(data["overview"]["loss"][0][0], first_loss);
        assert_eq!(data["events"]["checkpoint"][0]["step"], 2);
        sandbox.coord(&format!("logs {job} --follow")).exits(0, &["nothing is logged"]);
    }
}

#[test]
fn a_stored_jobs_logs_and_step_times_are_read() {
    let (sandbox, job) = (Sandbox::new(), format!("{FIXTURES}/job-with-logs"));
    let lines = sandbox.coord(&format!("logs {job} --rank 1 --timestamps")).succeeds().stdout;
    assert_eq!(lines, std::fs::read_to_string(format!("{job}/logs/rank-1.log")).unwrap());
    let shown = sandbox.coord(&format!("status {job}")).succeeds().stdout;
    assert!(shown.contains("(node1)") && shown.matches(" ms/step").count() == 2, "{shown}");
}

#[test]
fn a_report_names_damage_and_replaces_only_a_report() {
    let sandbox = stored_job();
    let metrics = sandbox.read("out/metrics.jsonl");
    sandbox.write("out/metrics.jsonl", [b"\xff\0\n", &metrics[..], b"{\"step\":3,\"lo"].concat());
    for _ in 0..2 {
        let ended =
            sandbox.coord("report out").exits(0, &["metrics.jsonl:1 is damaged", "with 1 more"]);
        assert_eq!(ended.stdout, "out/report.html\n");
    }
    let data = data_in(&String::from_utf8(sandbox.read("out/report.html")).unwrap());
    assert_eq!(data["whole_run"]["tokens"], 42 + 41);
    sandbox.coord("report out -o out/events.jsonl").refused(&["is not a report"]);
    sandbox.coord("report out -o missing/report.html").refused(&["missing/report.html"]);
    sandbox.coord("report missing").refused(&["holds no job"]);
    sandbox.coord("logs missing --follow").refused(&["holds no job"]);
}

#[test]
fn jobs_of_any_release_are_compared_in_a_file_as_private_as_they_are() {
    let sandbox = Sandbox::with_shards(1);
    sandbox.launch("--output_dir out --num_train_steps 1 --seed 77").succeeds();
    std::fs::set_permissions(sandbox.path("out"), Permissions::from_mode(0o700)).unwrap();
    sandbox.write("comparison.html", "");
    std::fs::set_permissions(sandbox.path("comparison.html"), Permissions::from_mode(0o644))
        .unwrap();
    sandbox.coord("report out -o alone.html").succeeds();
    let ended = sandbox.coord(&format!("report out {FIXTURES}/job-version-1/job")).succeeds();
    assert_eq!(ended.stdout, "comparison.html\n");
    for name in ["comparison.html", "alone.html"] {
        assert_eq!(sandbox.path(name).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let page = String::from_utf8(sandbox.read("comparison.html")).unwrap();
    assert!(page.contains(r#"{"name":"seed","values":["77","12345"]}"#));
    sandbox.coord("report out missing").refused(&["missing holds no job"]);
    sandbox.coord(&format!("report{}", " out".repeat(101))).refused(&["100 jobs at most"]);
}

#[test]
fn a_stored_jobs_time_is_read() {
    let job = format!("{FIXTURES}/job-with-times");
    let sandbox = Sandbox::new();
    let shown = sandbox.coord(&format!("status {job}")).succeeds().stdout;
    assert!(
        shown.contains("\n00:00:01 in all: 77% training, 9% evaluating, 7% saving, 7% starting\n"),
        "{shown}"
    );
    let data = data_in(&sandbox.coord(&format!("report {job} -o -")).succeeds().stdout);
    // Its second launch came a day after its first.
    assert!(data["whole_run"]["seconds"].as_f64().unwrap() < 60.0);
}

#[test]
fn a_hostile_host_name_stays_text() {
    let sandbox = stored_job();
    let mut status: Value = serde_json::from_slice(&sandbox.read("out/status.json")).unwrap();
    status["ranks"][0]["host"] = HOSTILE.into();
    status["ranks"][0]["straggler"] = true.into();
    sandbox.write("out/status.json", status.to_string());
    std::fs::create_dir(sandbox.path("out/logs")).unwrap();
    sandbox.write("out/logs/rank-0.log", format!("{HOSTILE}\n"));
    let spelled_out = r"</script><img src=x>\u{1b}[2J";
    let shown = sandbox.coord("status out").succeeds().stdout;
    assert!(
        shown.ends_with(&format!("rank 0  {spelled_out}  pid 28009  cpu  STRAGGLER\n")),
        "{shown}"
    );
    assert_eq!(sandbox.coord("logs out").succeeds().stdout, format!("[rank 0] {spelled_out}\n"));
    let report = sandbox.coord("report out -o -").succeeds().stdout;
    assert!(!report.contains("<img"));
    assert_eq!(data_in(&report)["status"]["ranks"][0]["host"], HOSTILE);
}

#[test]
fn long_logs_are_merged_by_time_and_a_reader_may_leave_early() {
    let sandbox = stored_job();
    std::fs::create_dir(sandbox.path("out/logs")).unwrap();
    for rank in 0..3 {
        let line = |n| format!("2026-01-02T03:04:05.{n:06}Z {n}\n");
        let lines: String = (rank..12_000).step_by(3).map(line).collect();
        sandbox.write(&format!("out/logs/rank-{rank}.log"), lines);
    }
    let expected: String = (0..12_000).map(|n| format!("[rank {}] {n}\n", n % 3)).collect();
    assert!(sandbox.coord("logs out").succeeds().stdout == expected);
    let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), "logs out");
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    child.stdout = None;
    assert!(child.wait().unwrap().success());
}

#[test]
fn bash_completes_the_words_of_all_three_programs() {
    let sandbox = Sandbox::new();
    let (coord, tool) = (env!("CARGO_BIN_EXE_coord"), env!("CARGO_BIN_EXE_shard-tool"));
    for (program, request, typed, expected) in [
        (coord, "completions", "coord rep", "report"),
        (coord, "completions", "coord launch --num_train_s", "--num_train_steps"),
        (coord, "completions", "coord launch --log_format j", "json"),
        (coord, "completions", "coord launch --wandb", ""),
        (coord, "completions", "coord fill-mask --log", "--log_format"),
        (tool, "completions", "shard-tool split --sha", "--shards"),
        (
            env!("CARGO_BIN_EXE_coord-worker"),
            "--completions",
            "coord-worker --met",
            "--metrics_listen",
        ),
    ] {
        let script = format!(
            r#"source <("{program}" {request} bash); COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            function=$(complete -p "$COMP_WORDS" | sed 's/.*-F \([^ ]*\).*/\1/')
            $function "$COMP_WORDS" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        let mut bash = sandbox.command("bash", "-c");
        bash.arg(script);
        let ended = sandbox.spawn(bash).wait().succeeds();
        assert_eq!((ended.stdout.trim(), ended.stderr.as_str()), (expected, ""), "{typed}");
    }
}
