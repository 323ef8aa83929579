//! What a rank is started with, and what is refused before.

use std::fs;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use crate::sorted_lines;
use crate::support::job::Job;
use crate::support::{Sandbox, Worker};

fn write_program(sandbox: &Sandbox, name: &str, script: &str) {
    // A file that this process wrote could be busy, while another test's child holds it open.
    let mut command = sandbox.command("sh", "-c");
    command.args(["echo \"$1\" > $0 && chmod +x $0", name, &format!("#!/bin/sh\n{script}")]);
    assert!(command.status().unwrap().success());
}

#[test]
fn one_flag_is_enough_and_the_logs_are_kept() {
    let sandbox = Sandbox::new();
    let command = sandbox.coord_command("run --nproc-per-node 2 -- printenv RANK WORLD_SIZE");
    let ended = sandbox.spawn(command).wait().succeeds();
    let expected = ["[rank 0] 0", "[rank 0] 2", "[rank 1] 1", "[rank 1] 2"];
    assert_eq!(sorted_lines(&ended.stdout), expected);
    let folder = sandbox.list("").into_iter().find(|name| name.starts_with("coord-run-")).unwrap();
    assert!(ended.stderr.contains(&folder));
    assert_eq!(sandbox.text(&format!("{folder}/logs/rank-1.log")).lines().count(), 2);
    assert_eq!(sandbox.status(&folder)["state"], "finished");
}

#[test]
fn ranks_are_numbered_across_hosts_and_meet_at_one_place() {
    let sandbox = Sandbox::new();
    let workers = ["a", "b"].map(|name| sandbox.worker(name, "--cpu-slots 2"));
    let [first, second] = workers.each_ref().map(Worker::hosts_line);
    sandbox.write("hosts.txt", format!("{first} slots=1\n{second}"));
    let script = "echo $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $RANK/$WORLD_SIZE \
        $OMP_NUM_THREADS.; mark place-$RANK $MASTER_ADDR:$MASTER_PORT";
    let ended = sandbox.start_script("--nodes hosts.txt", script).wait().succeeds();
    let expected = ["[rank 0] 0/1 0/2 0/3 .", "[rank 1] 0/2 1/2 1/3 1.", "[rank 2] 1/2 1/2 2/3 1."];
    assert_eq!(sorted_lines(&ended.stdout), expected);
    let place = sandbox.await_mark("place-0");
    assert!(place.strip_prefix("127.0.0.1:").unwrap().parse::<u16>().unwrap() > 0);
    assert_eq!(["place-1", "place-2"].map(|name| sandbox.await_mark(name)), [&*place; 2]);
    assert_eq!(sandbox.status("out")["ranks"][2]["host"], workers[1].name());

    let ended = sandbox.start_script("--nodes hosts.txt --nnodes 1", "echo $WORLD_SIZE").wait();
    assert_eq!(ended.succeeds().stdout, "[rank 0] 1\n");
}

#[test]
fn arguments_arrive_as_they_were_typed() {
    let sandbox = Sandbox::new();
    sandbox.write("show.sh", "printf '%s|' \"$@\" > arguments");
    let mut command = sandbox.coord_command("run --standalone --nproc_per_node=1 sh show.sh");
    let words: [&[u8]; 8] =
        [b"--max-restarts", b"--my-flag=a-b", b"$HOME; *", b"", b"a b", b"\xff", b"--", b"--help"];
    command.args(words.map(std::ffi::OsStr::from_bytes));
    sandbox.spawn(command).wait().succeeds();
    assert_eq!(sandbox.read("arguments"), [words.join(&b'|'), b"|".into()].concat());
}

#[test]
fn python_is_called_as_torchrun_calls_it() {
    let sandbox = Sandbox::new();
    write_program(&sandbox, "python", "echo python \"$@\"");
    write_program(&sandbox, "train.py", "echo itself \"$@\"");
    for (line, expected) in [
        ("train.py --lr 1", "python -u train.py --lr 1"),
        ("-m pkg.train ${local_rank}", "python -u -m pkg.train 0"),
        ("--no-python ./train.py x", "itself x"),
        ("--local-rank-arg local_rank train.py x", "python -u train.py --local_rank=0 x"),
        ("--local_rank_arg=local-rank -- ./python train.py x", "python train.py --local-rank=0 x"),
    ] {
        let mut command = sandbox.coord_command(&format!("run {line}"));
        command.env("PYTHON_EXEC", sandbox.path("python"));
        assert_eq!(
            sandbox.spawn(command).wait().succeeds().stdout,
            format!("[rank 0] {expected}\n")
        );
    }
}

#[test]
fn chosen_variables_reach_the_ranks_and_no_file() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker_command("a", "--cpu-slots 1");
    worker.env("NCCL_OWN", "the worker's").env("TOKEN", "the worker's");
    let worker = Worker::start(worker);
    sandbox.write_hosts(&[&worker]);
    let script = r#"echo "$NCCL_OWN, $NCCL_SENT, $HF_A, $GIVEN, ${UNCHOSEN-unset}, ${#TOKEN}"
        grep -rlF "$TOKEN" "$SANDBOX"; exit 3"#;
    let flags = "--nodes hosts.txt --env TOKEN -x HF_* --env GIVEN=a=b";
    let mut command = sandbox.script_command(flags, script);
    let variables = [("NCCL_OWN", "ours"), ("NCCL_SENT", "sent"), ("HF_A", "a"), ("UNCHOSEN", "x")];
    command.envs(variables).env("TOKEN", "hunter2");
    let ended = sandbox.spawn(command).wait().exits(1, &[]);
    assert_eq!(ended.stdout, "[rank 0] the worker's, sent, a, a=b, unset, 7\n");
    assert_eq!(sandbox.command("grep", "-r hunter2 .").status().unwrap().code(), Some(1));
}

#[test]
fn mistakes_are_refused_and_leave_nothing() {
    let sandbox = Sandbox::new();
    let workers = sandbox.two_workers();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = format!("--master-port {} true", taken.local_addr().unwrap().port());
    for (line, phrases) in [
        (
            "no-such-program",
            &["no program no-such-program", &workers[0].name(), &workers[1].name()][..],
        ),
        ("sh missing.sh", &["missing.sh does not exist", "--copy"]),
        ("./sample.txt", &["cannot run", "executable"]),
        ("--workdir nowhere true", &["nowhere does not exist", "--workdir"]),
        ("--copy nowhere true", &["--copy: nowhere is not a folder"]),
        (&port, &["--master_port"]),
        ("--nproc-per-node 3 true", &["3 ranks are asked of"]),
        ("--nproc-per-node gpu true", &["no GPU"]),
        ("--nnodes 3:4 true", &["asks for 3 hosts"]),
        ("--nnodes 2:1 true", &["a range such as"]),
        ("--node_rank 1 true", &["typed once"]),
        ("--env RANK=1 true", &["coord sets this"]),
        ("--env NOT_EXPORTED true", &["no such variable"]),
        ("--checkpoint_dir out true", &["into itself"]),
        ("--input_file sample.txt -- true", &["Input Files must be sharded: 1 shard for 4"]),
        ("--nodes missing.txt true", &["missing.txt"]),
    ] {
        sandbox.coord(&format!("run --nodes hosts.txt --output_dir out {line}")).refused(phrases);
        assert!(!sandbox.path("out").exists(), "{line}");
    }
}

#[test]
fn a_path_that_the_workers_user_cannot_read_is_refused() {
    let sandbox = Sandbox::new();
    let mut worker = sandbox.worker_command("a", "--cpu-slots 1");
    if rustix::process::getuid().is_root() {
        let mut plain = sandbox.command("setpriv", "--bounding-set=-all --inh-caps=-all");
        plain.arg(worker.get_program()).args(worker.get_args());
        worker = plain;
    }
    let worker = Worker::start(worker);
    sandbox.write_hosts(&[&worker]);
    sandbox.write("private", "");
    fs::set_permissions(sandbox.path("private"), fs::Permissions::from_mode(0o000)).unwrap();
    fs::create_dir(sandbox.path("private-folder")).unwrap();
    fs::set_permissions(sandbox.path("private-folder"), fs::Permissions::from_mode(0o400)).unwrap();
    for line in ["sh private", "touch started --data=private", "touch started private-folder"] {
        let ended = sandbox.spawn(sandbox.coord_command(&format!("run --nodes hosts.txt {line}")));
        ended.wait().refused(&[&worker.name(), "the worker's user", "cannot read", "private"]);
    }
    assert!(
        !sandbox.list("").iter().any(|name| name == "started" || name.starts_with("coord-run"))
    );
}

#[test]
fn a_worker_runs_one_job_at_a_time_of_either_kind() {
    let sandbox = Sandbox::with_shards(2);
    let worker = sandbox.worker("a", "--cpu-slots 1");
    sandbox.write_hosts(&[&worker]);
    let mut job = Job::start(&sandbox, "--nodes hosts.txt");
    job.trains_on(1, &[]);
    let run = "run --nodes hosts.txt --output_dir other sh wait.sh";
    sandbox.write("wait.sh", "touch started; while [ -e started ]; do sleep 0.02; done");
    sandbox.coord(run).refused(&["busy"]);
    job.stop();
    sandbox.start_script("", "true").wait().refused(&["holds a job of `coord launch`"]);

    let running = sandbox.start_coord(run);
    sandbox.await_mark("started");
    sandbox.launch("--nodes hosts.txt --output_dir third").refused(&["busy", "other"]);
    fs::remove_file(sandbox.path("started")).unwrap();
    running.wait().succeeds();
}
