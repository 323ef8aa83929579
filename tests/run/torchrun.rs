//! torchrun's variables and its rarer flags. `tests/peers/test_run.py` compares with the real one.

use rustix::process::Signal;

use crate::STOPPED;
use crate::support::{Ended, Sandbox};

fn run(sandbox: &Sandbox, variables: &str, flags: &str, script: &str) -> Ended {
    let mut command = sandbox.script_command(flags, script);
    command.envs(variables.split_whitespace().filter_map(|it| it.split_once('=')));
    sandbox.spawn(command).wait()
}

#[test]
fn a_variable_stands_for_its_flag_unless_that_is_given() {
    let sandbox = Sandbox::new();
    let variables = "PET_NPROC_PER_NODE=3 PET_MAX_RESTARTS=wrong PET_ROLE=trainer PET_MODULE=0 \
        PET_VIRTUAL_LOCAL_RANK=1 PET_LOCAL_RANKS_FILTER=2 PET_RDZV_CONF= PET_OTHER=x \
        PET_LOG_LINE_PREFIX_TEMPLATE=${role_name}${local_rank}:";
    let script = "echo $RANK of $WORLD_SIZE, $LOCAL_RANK, $TORCHELASTIC_MAX_RESTARTS";
    let ended = run(&sandbox, variables, "--max-restarts=4", script).succeeds();
    assert_eq!(ended.stdout, "trainer2:2 of 3, 0, 4\n");
    assert_eq!(sandbox.logged(0), ["0 of 3, 0, 4"]);
}

#[test]
fn what_cannot_be_honoured_is_refused_under_its_own_name() {
    let sandbox = Sandbox::new();
    for (variables, flags, phrases) in [
        ("PET_NODE_RANK=1", "", &["PET_NODE_RANK=1", "typed once"][..]),
        ("PET_NNODES=2", "", &["asks for 2 hosts"]),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=127.0.0.1:1", "", &["no other host can join"]),
        ("PET_NPROC_PER_NODE=xpu", "", &["PET_NPROC_PER_NODE=xpu", "expected gpu"]),
        ("PET_STANDALONE=yes", "", &["PET_STANDALONE=yes", "0 or 1"]),
        ("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=soon", "", &["TORCH_ELASTIC_SHUTDOWN_TIMEOUT=soon"]),
        ("", "--numa-binding node", &["numactl"]),
        ("", "--signals-to-handle SIGTERM,SIGALRM", &["SIGALRM", "SIGUSR2"]),
        ("", "--duplicate-stdout-filters loss", &["grep"]),
    ] {
        run(&sandbox, variables, flags, "mark started").refused(phrases);
        assert!(!sandbox.path("started").exists());
    }
}

#[test]
fn a_signal_that_is_named_stops_the_run() {
    let sandbox = Sandbox::new();
    let script = "trap 'echo $TORCHELASTIC_SIGNALS_TO_HANDLE; exit' USR1; mark up; idle";
    let run = sandbox.start_script("--signals-to-handle SIGTERM,SIGUSR1", script);
    sandbox.await_mark("up");
    run.signal(Signal::USR1);
    assert_eq!(run.wait().exits(1, &[STOPPED]).stdout, "[rank 0] SIGTERM,SIGUSR1\n");
}
