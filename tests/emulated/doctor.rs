//! `coord doctor` on emulated hosts.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::emulator::{self, Card, Emulator, uuid};
use crate::support::{Ended, Sandbox, is_gone, send_signal, wait_until};

/// No probe times out, however loaded the machine.
const PATIENT: &str = "doctor --json --timeout 200";

/// Hides this machine's own programs and Pythons.
fn isolated(sandbox: &Sandbox, command: &mut Command) {
    command.env("PATH", sandbox.path("bin")).env_remove("NCCL_SOCKET_IFNAME");
}

fn doctor(sandbox: &Sandbox, line: &str, cards: &[Card], variables: &[(&str, &str)]) -> Ended {
    let emulator = Emulator::new();
    let mut command = emulator.on_host(sandbox.command(env!("CARGO_BIN_EXE_coord"), line), cards);
    isolated(sandbox, command.envs(variables.iter().copied()));
    sandbox.spawn(command).wait()
}

fn report(ended: &Ended) -> Value {
    serde_json::from_str(&ended.stdout).unwrap_or_else(|_| panic!("{ended:?}"))
}

fn problems(report: &Value) -> Vec<(&str, Value)> {
    let verdicts = report["verdicts"].as_array().unwrap().iter();
    let problems = verdicts.filter(|verdict| verdict["level"] == "problem");
    problems.map(|it| (it["check"].as_str().unwrap(), it["hosts"].clone())).collect()
}

#[test]
fn a_host_shows_the_gpus_and_libraries_that_its_ranks_would_get() {
    let cards = [(0, 70), (1, 70), (2, 70)];
    let ended = doctor(&Sandbox::new(), PATIENT, &cards, &[("CUDA_VISIBLE_DEVICES", "2,0")]);
    let host = &report(&ended.succeeds())["hosts"][0];
    let visible: Vec<_> =
        host["visible_gpus"].as_array().unwrap().iter().map(|it| &it["uuid"]).collect();
    assert_eq!(json!(visible), json!([uuid(2), uuid(0)]));
    assert_eq!(host["gpus"][1]["uuid"], uuid(1));
    assert_eq!(host["gpus"][0]["compute_capability"], "7.0");
    assert_eq!(host["driver"]["cuda"], "13.0");
    let nvrtc = &host["libraries"]["nvrtc"];
    assert_eq!(nvrtc["path"], json!(emulator::libraries(12).join("libnvrtc.so.12")));
    assert_eq!([&nvrtc["version"], &host["libraries"]["nccl"]["version"]], ["12.99", "2.30.0"]);
}

#[test]
fn a_broken_driver_is_a_problem_with_a_fix() {
    let sandbox = Sandbox::new();
    let broken = |variable| {
        doctor(&sandbox, "doctor --timeout 200", &[(0, 80)], &[variable])
            .exits(1, &["fix the problems"])
            .stdout
    };
    let table = broken(("COORD_EMULATOR_DRIVER_MISMATCH", "1"));
    assert!(
        table.contains("differ in version") && table.contains("\n    sudo reboot\n"),
        "{table}"
    );
    let table = broken(("COORD_EMULATOR_DRIVER", "11080"));
    assert!(
        table.contains("supports CUDA 11.8") && table.contains("driver 525 or newer"),
        "{table}"
    );
}

fn with_a_hanging_nvidia_smi() -> Sandbox {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("bin")).unwrap();
    sandbox.write("bin/nvidia-smi", "#!/bin/sh\n/bin/sleep 3600 &\necho $! >> sleepers\nwait\n");
    fs::set_permissions(sandbox.path("bin/nvidia-smi"), Permissions::from_mode(0o755)).unwrap();
    sandbox
}

fn sleepers(sandbox: &Sandbox) -> Vec<u32> {
    let pids = fs::read_to_string(sandbox.path("sleepers")).unwrap_or_default();
    pids.lines().map(|pid| pid.parse().unwrap()).collect()
}

#[test]
fn an_interrupted_doctor_takes_its_probes_with_it() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let sandbox = with_a_hanging_nvidia_smi();
        let mut command = sandbox.command(env!("CARGO_BIN_EXE_coord"), "doctor --timeout 600");
        isolated(&sandbox, &mut command);
        let doctor = sandbox.spawn(command);
        wait_until("a hung probe", || !sleepers(&sandbox).is_empty());
        doctor.signal(signal);
        doctor.wait().exits(1, &["interrupted"]);
        wait_until("the probes' end", || sleepers(&sandbox).into_iter().all(is_gone));
    }
}

#[test]
fn an_nvidia_smi_that_hangs_is_ended_and_costs_only_its_own_facts() {
    let sandbox = with_a_hanging_nvidia_smi();
    // On a loaded machine the other probes may miss a short deadline too.
    let alone = [1, 4, 16, 64].into_iter().find_map(|seconds| {
        let report = report(&doctor(
            &sandbox,
            &format!("doctor --json --timeout {seconds}"),
            &[(0, 80)],
            &[],
        ));
        let failed = report["hosts"][0]["failed_probes"].as_array().unwrap();
        (failed.len() == 1 && failed[0]["timed_out"] == true && sandbox.path("sleepers").exists())
            .then_some(report)
    });
    let report = alone.unwrap();
    assert_eq!(report["hosts"][0]["failed_probes"][0]["probe"], "nvidia_smi");
    assert_eq!(
        (&report["ok"], &report["hosts"][0]["gpus"][0]["uuid"]),
        (&json!(true), &json!(uuid(0)))
    );
    wait_until("the probes' end", || sleepers(&sandbox).into_iter().all(is_gone));
}

#[test]
fn workers_report_on_themselves_and_a_hung_one_is_a_row() {
    let hosts: [&[Card]; 3] = [&[(0, 80)], &[(1, 90), (2, 90)], &[(3, 80)]];
    let Cluster { sandbox, workers, .. } =
        &Cluster::start_in(Sandbox::new(), &hosts, |command| _ = command.env("PATH", ""));
    send_signal(workers[2].pid(), Signal::STOP);
    let report =
        report(&doctor(sandbox, &format!("{PATIENT} --nodes hosts.txt"), &[], &[]).exits(1, &[]));
    assert_eq!(problems(&report), [("host_away", json!([workers[2].name()]))]);
    for (host, other) in [(0, 1), (1, 0)] {
        let found = &report["hosts"][host];
        assert_eq!(found["gpus"].as_array().unwrap().len(), hosts[host].len());
        let path = &found["paths"][0];
        assert_eq!(
            json!([path["to"], path["interface"], path["error"]]),
            json!([workers[other].name(), "lo", null])
        );
    }
    assert_eq!(report["all_reduce"]["hosts"], json!([workers[0].name(), workers[1].name()]));
    assert!(report["all_reduce"]["bytes_per_second"].as_f64().unwrap() > 0.0);
    assert!(report["verdicts"].to_string().contains("hosts_differ_in_gpus"));
    // The transport has a longer deadline of its own, which wins only if the doctor is stalled too.
    sandbox.write_hosts(&[&workers[2]]);
    let hurried = || doctor(sandbox, "doctor --json --timeout 100ms --nodes hosts.txt", &[], &[]);
    assert!((0..5).any(|_| hurried().stdout.contains("within 120ms")));
}

#[test]
fn the_doctor_finds_what_a_launch_would_refuse_and_refuses_its_own_mistakes() {
    let sandbox = Sandbox::new();
    let worker = sandbox.worker("host", "--cpu_slots 2");
    sandbox.write("hosts.txt", format!("{} slots=3", worker.hosts_line()));
    let table = sandbox.coord("doctor --nodes hosts.txt --timeout 200").exits(1, &[]).stdout;
    assert!(
        table.contains("offers 2 CPU slots") && table.contains("problem: 3 ranks are asked"),
        "{table}"
    );
    sandbox.coord("keys other").succeeds();
    let table =
        sandbox.coord("doctor --nodes hosts.txt --timeout 200 --keys other").exits(1, &[]).stdout;
    assert!(table.contains("wrong key"), "{table}");
    sandbox.coord("doctor --nodes missing.txt").refused(&["missing.txt"]);
    sandbox.coord("doctor --nodes hosts.txt --keys nowhere").refused(&["nowhere"]);
    sandbox.coord("doctor --timeout 0").refused(&["--timeout"]);
}
