"""Jobs under Wine, held to the same jobs on Linux alone."""

import json
import os
import pty
import shutil
import subprocess
import threading
import time
from contextlib import suppress

import programs
import pytest
from live_job import DEADLINE_SECONDS, fetch, wait_until, whole_lines

# The rate does not depend on the number of steps, so the job can end anywhere.
RECIPE = [
    *["--arch=llama_tiny", "--max_seq_length=32", "--train_batch_size=4", "--device=cpu"],
    *["--lr_scheduler=fixed", "--num_warmup_steps=5", "--learning_rate=1e-3", "--threads=1"],
]
ENDLESS = "--num_train_steps=100000000"
CORPUS = "我的 语料"


def linux(*words):
    return programs.run(programs.command("coord", *words))


def assert_same_run(job, reference):
    ours, theirs = programs.read_metrics(job), programs.read_metrics(reference)
    for key in ["step", "batch_digest"]:
        assert [it[key] for it in ours] == [it[key] for it in theirs]
    assert [it["loss"] for it in ours] == pytest.approx([it["loss"] for it in theirs], rel=1e-4)


class Job:
    """A small Llama on raw text, in folders whose names have spaces and Chinese."""

    def __init__(self, wine, folder):
        self.wine, self.folder = wine, folder
        self.path, self.log = folder / "任务 一", folder / "log"
        shutil.copytree(programs.ROOT / "samples", folder / CORPUS)
        self.words = ["launch", f"--input_file={CORPUS}\\*.txt", "--output_dir=.\\任务 一", *RECIPE]

    def launch(self, *more, **options):
        with self.log.open("ab") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder} | options
            self.process = self.wine.start("coord", *self.words, ENDLESS, *more, **options)

    def run(self, *words, **options):
        return self.wine.run("coord", *words, cwd=self.folder, **options)

    def last(self):
        lines = whole_lines(self.path / "metrics.jsonl", tail_bytes=4000)
        return lines[-1] if lines else {"step": 0, "world_size": 0}

    def events(self):
        return [it["event"] for it in whole_lines(self.path / "events.jsonl")]

    def status(self):
        return json.loads(self.run("status", self.path, "--json")[0])

    def wait_for(self, what, condition):
        def holds():
            assert self.process.poll() is None, self.log.read_text()
            return condition()

        wait_until(what, holds, poll=0.05)

    def trains_on(self, ranks):
        later = self.last()["step"] + 3
        self.wait_for(
            f"{ranks} ranks to train",
            lambda: (last := self.last())["step"] >= later and last["world_size"] == ranks,
        )

    def ends_saved(self):
        assert self.process.wait(DEADLINE_SECONDS) == 0, self.log.read_text()
        assert self.events()[-1] == "stopped" and not (self.path / ".coord-scratch").exists()
        assert (self.path / f"checkpoint-{self.last()['step']}").is_dir()

    def stop(self):
        self.run("stop", self.path)
        self.ends_saved()

    def five_more_steps(self):
        return f"--num_train_steps={self.last()['step'] + 5}"

    def assert_as_on_linux(self):
        calm, steps = self.folder / "calm", f"--num_train_steps={self.last()['step']}"
        linux("launch", "--input_file", self.folder / CORPUS, "--output_dir", calm, steps, *RECIPE)
        assert_same_run(self.path, calm)


@pytest.fixture
def job(wine, tmp_path):
    return Job(wine, tmp_path)


def test_the_quick_start_learns_as_on_linux_and_transformers_loads_it(wine, unpacked, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    shutil.copytree(unpacked / "docs", tmp_path / "docs")
    flags = ["--arch", "llama_tiny", "--max_seq_length", 128, "--num_train_epochs", 6]
    files = ["--input_file", "docs/*.md", "--output_dir", "out/quick-start"]
    wine.run("coord", "launch", *files, *flags, cwd=tmp_path)
    job, calm = tmp_path / "out/quick-start", tmp_path / "calm"
    linux("launch", "--input_file", tmp_path / "docs/*.md", "--output_dir", calm, *flags)
    assert_same_run(job, calm)
    assert whole_lines(job / "evaluations.jsonl")[-1]["loss"] < 5

    prompt = ["out/quick-start", "The launch"]
    wine.run("coord", "generate", *prompt, "--temperature", 0.6, cwd=tmp_path)
    greedy = ["--temperature=0", "--max_new_tokens=8"]
    written, _ = wine.run("coord", "generate", *prompt, *greedy, cwd=tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(job / "final")
    model = AutoModelForCausalLM.from_pretrained(job / "final")
    inputs = tokenizer("The launch", return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
    assert "The launch" + written.rstrip() == tokenizer.decode(ids).rstrip()


def start_worker(wine, state):
    with state.with_suffix(".log").open("wb") as log:
        flags = ["--listen=127.0.0.1:0", "--cpu_slots=1", "--state_dir", state]
        worker = wine.start("coord-worker", *flags, stdout=subprocess.PIPE, stderr=log)
    with worker.stdout as output:
        return f"127.0.0.1 port={int(output.readline().split(b':')[-1])}\n"


def test_two_workers_replace_a_killed_rank(wine, job, tmp_path):
    hosts = "".join(start_worker(wine, tmp_path / f"主机 {name}") for name in "ab")
    # As PowerShell's > writes it.
    (tmp_path / "hosts.txt").write_text(hosts, encoding="utf-16", newline="\r\n")
    job.launch("--nodes=hosts.txt")
    job.trains_on(2)
    job.wait_for("the status to show both", lambda: len(job.status()["ranks"]) == 2)
    wine.kill(job.status()["ranks"][0]["pid"])
    job.wait_for("the rank to come back", lambda: "rejoined" in job.events())
    job.trains_on(2)
    job.stop()
    assert job.events().count("loss") == 1 and "rewound" not in job.events()
    job.assert_as_on_linux()


def test_a_stopped_job_resumes_from_its_own_settings_and_replaces_its_export(job):
    job.launch("--ranks=2")
    job.trains_on(2)
    assert "another coordinator" in job.run(*job.words, ENDLESS, status=2)[1]
    assert "coord_" in fetch(job.status()["page"] + "metrics")
    job.stop()
    for _ in range(2):
        job.wine.run("coord", "launch", "--output_dir", job.path, job.five_more_steps())
        weights = job.path / f"checkpoint-{job.last()['step']}" / "model.safetensors"
        assert (job.path / "final/model.safetensors").read_bytes() == weights.read_bytes()
    assert job.events().count("restarted") == 2 and "rewound" not in job.events()
    job.assert_as_on_linux()
    assert "checkpoint" in job.run("logs", job.path)[0]
    job.run("report", job.path)
    assert job.path.name in (job.path / "report.html").read_text()


def test_a_job_from_windows_resumes_on_linux_and_back(job, tmp_path):
    job.launch()
    job.trains_on(1)
    job.stop()
    first = (job.path / "metrics.jsonl").read_bytes()
    shutil.copytree(job.path, tmp_path / "copied")
    shutil.rmtree(job.path)
    job.path = tmp_path / "copied"
    settings, corpus = job.path / "coord.toml", tmp_path / CORPUS

    linux(
        "launch", "--input_file", corpus, "--output_dir", job.path, *RECIPE, job.five_more_steps()
    )
    refusal = job.run("launch", "--output_dir", job.path, status=2)[1]
    assert "written on Linux" in refusal and "--input_file" in refusal
    places = ["--config", settings, "--input_file", corpus, "--output_dir", job.path]
    job.run("launch", *places, job.five_more_steps())
    linux("launch", *places, job.five_more_steps())

    # A step that had run again would have another time.
    assert (job.path / "metrics.jsonl").read_bytes().startswith(first)
    assert job.last()["step"] == first.count(b"\n") + 15
    job.assert_as_on_linux()


def test_ctrl_c_in_a_console_saves_a_checkpoint(job):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    job.launch("--ranks=2", prefix=["setsid", "--ctty"], **streams)
    os.close(terminal)

    def show():
        with job.log.open("ab", buffering=0) as log, suppress(OSError):
            while log.write(os.read(keyboard, 4096)):
                pass

    threading.Thread(target=show, daemon=True).start()
    job.trains_on(2)
    os.write(keyboard, b"\x03")
    job.ends_saved()
    assert "loss" not in job.events()


def test_a_killed_launch_leaves_no_process_and_its_job_goes_on(wine, job):
    job.launch("--ranks=2", "--save_checkpoints_steps=3", "--keep_checkpoint_max=1")
    job.wait_for("a checkpoint to be removed", lambda: job.events().count("checkpoint") > 3)
    job.wait_for("that removal", lambda: not (job.path / "checkpoint-3").exists())
    assert len(wine.processes()) == 4
    wine.end_programs()
    job.launch()
    job.trains_on(1)
    job.stop()
    assert "coordinator_lost" in job.events()
    job.assert_as_on_linux()


def test_a_running_job_keeps_its_record_fresh_and_restores_its_metrics(job):
    job.launch()
    job.trains_on(1)
    # By its age, `coord stop` and the next launch tell whether ranks may still be running.
    record = job.path / "cluster.json"
    os.utime(record, (0, 0))
    job.wait_for("the record to be touched", lambda: record.stat().st_mtime > time.time() - 60)
    metrics = job.path / "metrics.jsonl"
    metrics.rename(job.path / "renamed.jsonl")
    metrics.touch()
    job.wait_for("the metrics to be restored", lambda: "folder_restored" in job.events())
    job.stop()
    job.assert_as_on_linux()


def test_a_stop_waits_for_a_program_that_has_the_status_open(wine, job):
    job.launch()
    job.trains_on(1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holder = wine.start(
        wine.compile("hold.c", job.folder / "hold.exe"), "status.json", cwd=job.path, **pipes
    )
    assert holder.stdout.readline()
    wine.start("coord", "stop", job.path)

    def is_waiting():
        drafts = job.path.glob(".coord-scratch/*/status.json")
        return any('"stopped"' in it.read_text() for it in drafts)

    job.wait_for("the last status to be written", is_waiting)
    holder.communicate()
    job.ends_saved()
    assert job.status()["state"] == "stopped"


def test_a_refused_launch_leaves_no_folder(job):
    assert (
        "positions"
        in job.run(*job.words, "--model_changes", '{"max_position_embeddings": 8}', status=2)[1]
    )
    assert not job.path.exists()


def test_the_fork_that_a_refusal_suggests_runs_in_cmd(wine, job, tmp_path):
    job.run(*job.words, "--num_train_steps=3")
    other = [it.replace("batch_size=4", "batch_size=6") for it in job.words]
    command = job.run(*other, "--num_train_steps=6", status=2)[1].strip().splitlines()[-1]
    # cmd reads a script in a code page that may lack Chinese, but expands a variable whole.
    (tmp_path / "fork.bat").write_text("%FORK%\n", newline="\r\n")
    wine.run("cmd", "/c", "fork.bat", cwd=tmp_path, variables={"FORK": command.strip()})
    assert programs.read_metrics(tmp_path / "任务 一-fork-1")[-1]["step"] == 6


def test_sources_may_have_drive_letters(job, tmp_path):
    def launch(run, name, spell):
        texts = {"zh": "chinese.txt", "en": "sample.txt"}
        sources = [f"--source={it}:1:{spell(tmp_path / CORPUS / texts[it])}" for it in texts]
        run("launch", *sources, *RECIPE, "--num_train_steps=5", "--output_dir", tmp_path / name)

    launch(job.run, "mixed", job.wine.path)
    launch(linux, "calm", str)
    assert_same_run(tmp_path / "mixed", tmp_path / "calm")


def test_the_doctor_gets_an_answer_from_every_probe(wine):
    (host,) = json.loads(wine.run("coord", "doctor", "--json", "--timeout=60")[0])["hosts"]
    # There is no driver of NVIDIA's, and that probe says so.
    assert [(it["probe"], it["timed_out"]) for it in host["failed_probes"]] == [("driver", False)]
