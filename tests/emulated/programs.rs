//! Which GPUs a user's own program is given.

use crate::cluster::Cluster;
use crate::emulator::uuid;
use crate::support::Sandbox;

const SHOW: &str = "printenv CUDA_VISIBLE_DEVICES";

fn assert_sees(stdout: &str, cards_of_ranks: &[&[u8]]) {
    let line = |(rank, cards): (usize, &&[u8])| {
        let uuids: Vec<_> = cards.iter().map(|&card| uuid(card)).collect();
        format!("[rank {rank}] {}", uuids.join(","))
    };
    let mut lines: Vec<_> = stdout.lines().collect();
    lines.sort();
    assert_eq!(lines, cards_of_ranks.iter().enumerate().map(line).collect::<Vec<_>>());
}

#[test]
fn each_rank_sees_the_runs_gpus_on_its_host() {
    let hosts: [&[_]; 2] = [&[(0, 80), (1, 80), (2, 80)], &[(3, 80)]];
    let Cluster { workers, sandbox, emulator } = &Cluster::start_in(Sandbox::new(), &hosts, |_| {});
    let lines = [0, 1].map(|host| workers[host].hosts_line());
    sandbox.write("hosts.txt", format!("{} gpus=2,0\n{}", lines[0], lines[1]));
    let run =
        |flags| sandbox.coord(&format!("run --output_dir out --nodes hosts.txt {flags} {SHOW}"));
    assert_sees(&run("--nproc-per-node gpu").succeeds().stdout, &[&[2, 0], &[2, 0], &[3]]);
    assert_sees(&run("--nproc-per-node 1").succeeds().stdout, &[&[2], &[3]]);
    run("--nproc-per-node 3").refused(&["the hosts file gives", "only 2"]);

    let line = format!("run --output_dir out --nproc-per-node 2 {SHOW}");
    let local = emulator.on_host(sandbox.command(env!("CARGO_BIN_EXE_coord"), &line), &[(4, 80)]);
    let ended = sandbox.spawn(local).wait().exits(0, &["2 ranks share 1 GPU"]);
    assert_sees(&ended.stdout, &[&[4], &[4]]);
}
