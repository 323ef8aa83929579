"""The example batch script under a real Slurm, whose GPUs are only numbers."""

import os
import shutil
import signal
from pathlib import Path

import programs
import pytest
from live_job import wait_until
from site_rig import PATH, needs_root

pytestmark = needs_root

# The nodes' names are not their hosts', so they can only be reached through NodeAddr.
CONFIGURATION = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={0}/munge/socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=180
MessageTimeout=60
GresTypes=gpu
NodeName=gpu[1-2] NodeAddr=10.78.0.[2-3] NodeHostname=one,two CPUs=16 Gres=gpu:4
PartitionName=spare Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@pytest.fixture(autouse=True)
def slurm(site):
    folder, head = site.folder, site.head
    (folder / "munge").mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
    (folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-3] Flags=nvidia_gpu_env\n")
    site.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
    site.environment |= {"PATH": f"{programs.BIN_DIR}:{PATH}"}
    head.run("head -c 128 /dev/urandom > /run/key; chmod 600 /run/key; mkdir /run/state")
    files = ["--key-file=/run/key", "--pid-file=/run/munge.pid", "--seed-file=/run/seed"]
    head.start("munged", "--foreground", "--force", f"--socket={folder}/munge/socket", *files)
    wait_until("munged", (folder / "munge/socket").exists)
    head.start("slurmctld", "-D")
    wait_until("slurmctld", lambda: head.listens_on(6817))
    for number, host in enumerate(site.hosts, 1):
        host.run("mkdir /run/spool; for n in 0 1 2 3; do mknod /run/gpu$n c 1 3; done")
        host.start("slurmd", "-D", "-N", f"gpu{number}")
    wait_until("the nodes", lambda: head.run("sinfo -h -p spare -o '%D %t'") == "2 idle\n", 0.1)


def submit(site, job, *options):
    """From then on `job` watches it, and takes `sbatch --wait` for its coordinator."""
    flags = job.recipe | {"keys": job.keys, "device": "cpu"}
    script = programs.ROOT / "deploy/slurm/train.sbatch"
    words = [script, job.output_dir, *(f"--{name}={value}" for name, value in flags.items())]
    job.log.touch()
    job.coordinator = site.head.start("sbatch", "--wait", f"--output={job.log}", *options, *words)


def state(site):
    return site.head.run("squeue -h --states=all -j 1 -o %T").strip()


def resume_now(site, job, pids):
    """Slurm holds a requeued job back for two minutes."""
    wait_until("the requeue", lambda: state(site) == "PENDING", 0.1)
    stopped_at = job.last_step()["step"]
    assert (job.output_dir / f"checkpoint-{stopped_at}").is_dir(), job.log.read_text()
    assert not [pid for host in site.hosts for pid in host.pids("__worker")]
    # A node refuses a job in the very second in which it revoked that job's credential.
    site.head.run("scontrol update JobId=1 StartTime=now+2")
    job.wait_for("later steps", lambda: job.last_step()["step"] > stopped_at)
    return job.trains_on(2, without=pids)


def visible_gpus(host):
    (worker,) = host.pids("__worker")
    variables = Path(f"/proc/{worker}/environ").read_text().split("\0")
    return dict(it.split("=", 1) for it in variables if it)["CUDA_VISIBLE_DEVICES"]


def test_a_job_saves_when_pre_empted_or_out_of_time_and_resumes(site, job):
    submit(site, job)
    pids = job.trains_on(2)
    assert [visible_gpus(host) for host in site.hosts] == ["0,1,2,3"] * 2
    status = programs.run(programs.command("coord", "status", job.output_dir))
    assert "rank 0  gpu1 " in status and "rank 1  gpu2 " in status

    site.head.run("srun --partition=urgent --nodes=2 --exclusive true")
    pids = resume_now(site, job, pids)
    site.head.run("scancel --batch --signal=USR1 1")
    resume_now(site, job, pids)

    programs.run(programs.command("coord", "stop", job.output_dir))
    wait_until("the job's end", lambda: state(site) == "COMPLETED", 0.1)
    assert not job.events("rewound")
    assert not list(job.output_dir.glob(".coord-worker*"))
    job.check_same_run()


def test_workers_follow_the_jobs_folder_and_start_there_again(site, job):
    submit(site, job)
    pids = job.trains_on(2)
    old, job.output_dir = job.output_dir, job.output_dir.rename(job.folder / "moved")
    os.kill(*site.hosts[0].pids("__worker"), signal.SIGKILL)
    job.trains_on(2, without=pids[:1])
    shutil.rmtree(job.output_dir / ".coord-worker", ignore_errors=True)
    programs.run(programs.command("coord", "stop", job.output_dir))
    wait_until("the job's end", lambda: state(site) == "COMPLETED", 0.1)
    assert (job.output_dir / f"checkpoint-{job.last_step()['step']}").is_dir()
    assert not job.events("checkpoint_failed")
    assert not old.exists()
    assert not list(job.output_dir.glob(".coord-worker*"))


def test_a_job_outlives_a_node_and_is_no_success_when_told_to_end(site, job):
    submit(site, job)
    pids = job.trains_on(2)
    site.head.run("scontrol update NodeName=gpu2 State=DOWN Reason=test")
    wait_until("the node's end", lambda: not site.hosts[1].pids("__worker"), 0.1)
    assert "Restarts=0" in site.head.run("scontrol show job 1")
    assert job.trains_on(1) == pids[:1]
    assert state(site) == "RUNNING"

    site.head.run("scancel --batch --signal=TERM 1")
    wait_until("the job's end", lambda: state(site) not in ["RUNNING", "COMPLETING"], 0.1)
    assert state(site) == "FAILED"
    assert (job.output_dir / f"checkpoint-{job.last_step()['step']}").is_dir()


@pytest.mark.parametrize(
    ("wishes", "gpus"),
    [("--ntasks-per-node=3 --gpus-per-task=1 --cpus-per-task=2", [3, 3]), ("--gpus=7", [3, 4])],
)
def test_each_worker_gets_all_that_its_node_has_of_the_allocation(site, job, wishes, gpus):
    flags = job.recipe | {"keys": job.keys, "device": "cpu", "output_dir": job.output_dir}
    launch = programs.command("coord", "launch", **flags)
    job.log = site.head.folder / "log"
    job.coordinator = site.head.start("salloc", "--nodes=2", *wishes.split(), *launch)
    job.trains_on(2)
    assert sorted(len(visible_gpus(host).split(",")) for host in site.hosts) == gpus
    programs.run(programs.command("coord", "stop", job.output_dir))
    assert job.coordinator.wait(180) == 0

    done = site.head.call("srun", "--nodes=2", *launch)
    assert done.returncode == 2
    assert "without srun" in done.stderr
