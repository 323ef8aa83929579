//! Which GPUs a user's own program is given.

use crate::cluster::Cluster;
use crate::emulator::{Emulator, uuid};
use crate::support::Sandbox;

const SHOW: &str = "printenv CUDA_VISIBLE_DEVICES";

fn assert_sees(stdout: &str, lists: &[&str]) {
    let line = |(rank, list)| format!("[rank {rank}] {list}");
    let mut lines: Vec<_> = stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, lists.iter().enumerate().map(line).collect::<Vec<_>>());
}

#[test]
fn each_rank_sees_the_runs_gpus_on_its_host() {
    let hosts: [&[_]; 2] = [&[(0, 80), (1, 80), (2, 80)], &[(3, 80)]];
    let Cluster { workers, sandbox, emulator } = &Cluster::start_in(Sandbox::new(), &hosts, |_| {});
    let lines = [0, 1].map(|host| workers[host].hosts_line());
    sandbox.write("hosts.txt", format!("{} gpus=2,0\n{}", lines[0], lines[1]));
    let run =
        |flags| sandbox.coord(&format!("run --output_dir out --nodes hosts.txt {flags} {SHOW}"));
    assert_sees(&run("--nproc-per-node gpu").succeeds().stdout, &["2,0", "2,0", "0"]);
    assert_sees(&run("--nproc-per-node 1").succeeds().stdout, &["2", "0"]);
    assert_sees(&run("--virtual-local-rank").succeeds().stdout, &["2", "0", "0"]);
    run("--nproc-per-node 3").refused(&["the hosts file gives", "only 2"]);

    let line = format!("run --output_dir out --nproc-per-node 2 {SHOW}");
    let local = emulator.on_host(sandbox.command(env!("CARGO_BIN_EXE_coord"), &line), &[(4, 80)]);
    let ended = sandbox.spawn(local).wait().exits(0, &["2 ranks share 1 GPU"]);
    assert_sees(&ended.stdout, &["0", "0"]);
}

#[test]
fn the_numbers_name_the_cards_that_the_worker_was_given() {
    let (sandbox, emulator) = (Sandbox::new(), Emulator::new());
    let seen = |gpus: &str, visible: &str| {
        let line = format!("run --output_dir out {SHOW} CUDA_DEVICE_ORDER");
        let mut run =
            emulator.on_host(sandbox.command(env!("CARGO_BIN_EXE_coord"), &line), &[(0, 80)]);
        run.env("COORD_EMULATOR_GPUS", gpus).env("CUDA_VISIBLE_DEVICES", visible);
        let stdout = sandbox.spawn(run).wait().stdout;
        stdout.lines().filter_map(|it| it.strip_prefix("[rank 0] ")).collect::<Vec<_>>().join(" ")
    };
    // Left to itself, CUDA counts these from the fastest: the last on the bus, the first, the second.
    let unlike = format!("{}:80,{}:75,{}:90", uuid(0), uuid(1), uuid(2));
    assert_eq!(seen(&unlike, "0,2"), "2,1 PCI_BUS_ID");
    assert_eq!(seen(&unlike, &format!("{},{}", uuid(1), uuid(0))), "1,0 PCI_BUS_ID");

    let sliced = format!("{}:80:mig,{}:80", uuid(0), uuid(1));
    let slice = |letter| {
        let mut name = uuid(0).replace("GPU", "MIG");
        name.replace_range(6..7, letter);
        name
    };
    assert_eq!(seen(&sliced, &uuid(1)), "1 PCI_BUS_ID");
    assert_eq!(seen(&sliced, &slice("a")), "0 PCI_BUS_ID");
    assert_eq!(seen(&sliced, &slice("b")), slice("b"));
}
