//! What ranks get of NVIDIA's libraries and of NCCL's settings, and what the worker keeps away from.

use std::fs;

use crate::cluster::Cluster;
use crate::emulator::libraries;
use crate::refusals::Machine;
use crate::support::{SMALL_JOB, Sandbox, wait_until};

const ONE_STEP: &str = "--num_train_steps 1 --precision f32";

/// The variables that NCCL found in a job of two ranks, and what the launch printed.
fn nccl_settings(variables: &[(&'static str, &str)], file: &str) -> (Vec<String>, String) {
    let mut machine = Machine::with(&[(0, 80), (1, 80)]);
    machine.sandbox.write("nccl.conf", file);
    let file = machine.sandbox.path("nccl.conf");
    machine = machine.set("NCCL_CONF_FILE", file.display());
    let machine = variables.iter().fold(machine, |it, (name, value)| it.set(name, value));
    let ended = machine.coord(&format!("launch {SMALL_JOB} --output_dir job {ONE_STEP}"));
    let mut settings = machine.emulator.events("setting NCCL_");
    settings.retain(|it| it.starts_with("DEBUG") || it.starts_with("NVLS"));
    settings.dedup();
    (settings, ended.succeeds().stderr)
}

#[test]
fn nccl_is_deterministic_by_default_and_no_default_replaces_a_users_choice() {
    assert_eq!(nccl_settings(&[], "").0, ["DEBUG=WARN", "NVLS_ENABLE=0"]);
    // NCCL reads the file itself, for whatever no variable sets.
    let file = "NCCL_DEBUG=INFO\nNCCL_COMM_BLOCKING=1\n";
    let (settings, stderr) = nccl_settings(&[("NCCL_ALGO", "allreduce:NVLS")], file);
    assert!(settings.is_empty(), "{settings:?}");
    assert!(stderr.contains("NCCL_COMM_BLOCKING=1 is ignored, since"), "{stderr}");
}

#[test]
fn the_launchs_nccl_debug_reaches_ranks_whose_worker_never_loads_the_driver() {
    let Cluster { sandbox, emulator, workers } =
        &Cluster::start_in(Sandbox::with_shards(2), &[&[(0, 80), (1, 80)]], |worker| {
            // With both, the choice depends on what NVML says of the cards.
            let both = std::env::join_paths([libraries(13), libraries(12)]).unwrap();
            worker.env("LD_LIBRARY_PATH", both).env_remove("NCCL_DEBUG");
        });
    let line = format!("launch {SMALL_JOB} --output_dir job --nodes hosts.txt {ONE_STEP}");
    let mut launch = sandbox.command(env!("CARGO_BIN_EXE_coord"), &line);
    launch.envs([("NCCL_DEBUG", "INFO"), ("NCCL_NVLS_ENABLE", "1")]);
    sandbox.spawn(launch).wait().succeeds();
    assert_eq!(emulator.events("setting NCCL_DEBUG="), ["INFO"; 2]);
    assert_eq!(emulator.events("setting NCCL_NVLS_ENABLE="), ["1"; 2]);
    // The stand-ins are never unloaded, so one call at any time would have left them there.
    let maps = fs::read_to_string(format!("/proc/{}/maps", workers[0].pid())).unwrap();
    assert!(!maps.contains("stand_ins.so"));
}

#[test]
fn launch_and_doctor_name_an_nccl_that_is_known_to_hang() {
    let machine = Machine::with(&[(0, 80), (1, 80)]);
    let (folder, file) = (machine.sandbox.path("nccl"), "libnccl.so.2.25.1");
    fs::create_dir(&folder).unwrap();
    fs::copy(libraries(13).join("libnccl.so.2"), folder.join(file)).unwrap();
    std::os::unix::fs::symlink(file, folder.join("libnccl.so.2")).unwrap();
    let machine = machine
        .set("LD_LIBRARY_PATH", format!("{}:{}", folder.display(), libraries(13).display()))
        .set("COORD_EMULATOR_NCCL", 22_501);
    let warning = "NCCL 2.25.1, which a job on several GPUs would use, can hang";
    let report = machine.coord("doctor --json --timeout 200").stdout;
    assert!(report.contains(warning), "{report}");
    // A launch gives its checks a second, which a loaded machine may miss.
    let line = format!("launch {SMALL_JOB} --output_dir job {ONE_STEP} --dry_run");
    wait_until("the launch's warning", || machine.coord(&line).succeeds().stderr.contains(warning));
}
