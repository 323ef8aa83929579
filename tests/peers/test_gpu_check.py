"""bench/gpu-check's own logic, on the stand-ins at a tiny size, with PyTorch on the CPU."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
import tomllib
from pathlib import Path

import programs
import pytest
from gpu_check import training, wgpu
from gpu_check.processes import Failure

CARD = "GPU-00c0ffee-0123-4567-89ab-cdef01234500"
# It runs its program only for memcheck, and then answers as the tool's name asks.
SANITIZER = """#!/bin/sh
echo "$@" >>"$0.calls"
case $2 in
memcheck) shift 6; exec "$@" ;;
racecheck) echo "========= Error: Race reported"; exit 1 ;;
synccheck) echo "========= Error: Device not supported"; exit 1 ;;
esac
"""
# PyTorch must not find the stand-ins, which lack most of what it links to. It traces the model,
# but is spared the minute in which Inductor would build code for the CPU.
PYTHON = """#!/bin/sh
shift 2
LD_LIBRARY_PATH= OMP_NUM_THREADS=1 exec "{python}" -c 'import torch, gpu_check.peer.__main__ as peer
torch.compiler.set_stance(force_backend="eager")
peer.main()' "$@"
"""


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def environment(tmp_path):
    libraries = programs.emulator_libraries()
    script(tmp_path / "compute-sanitizer", SANITIZER)
    return {name: value for name, value in os.environ.items() if "CUDA" not in name} | {
        "LD_LIBRARY_PATH": libraries,
        "COORD_EMULATOR_GPUS": f"{CARD}:80",
        "COORD_EMULATOR_DIR": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }


@pytest.fixture
def gpu_check(tmp_path, environment):
    python = PYTHON.format(python=sys.executable)
    peer = ["--small", "--peer_device=cpu", f"--python={script(tmp_path / 'python', python)}"]

    def run(*words, **variables):
        command = [sys.executable, programs.ROOT / "bench/gpu-check", *words, *peer]
        # A loaded machine must not run out of time.
        command += [] if any("--seconds" in str(word) for word in words) else ["--seconds=3000"]
        command += [f"--archive={tmp_path / 'logs.tar.gz'}"]
        done = subprocess.run(
            command, env=environment | variables, capture_output=True, text=True, check=False
        )
        assert "== summary" in done.stdout, done.stderr
        summary = done.stdout.split("== summary")[1]
        assert done.returncode == ("\nFAILED " in summary), done.stdout
        assert not [line for line in command_lines() if str(tmp_path) in line]
        print(done.stdout)
        return summary

    return run


def command_lines():
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            yield path.read_text(errors="replace")
        except OSError:
            continue


def logs_in(archive):
    with tarfile.open(archive) as tar:
        return {it.name.partition("/")[2]: tar.extractfile(it).read().decode() for it in tar}


def names(summary, verdict):
    return set(re.findall(rf"^{verdict} +([^:\n]+)", summary, re.MULTILINE))


def test_correctness_runs_every_check_and_goes_on_past_a_failure(gpu_check, tmp_path):
    summary = gpu_check("correctness", programs.BIN_DIR)
    assert names(summary, "FAILED") == {"compute-sanitizer's racecheck"}
    skipped = {"compute-sanitizer's synccheck", "all GPUs give the CPU's losses"}
    assert names(summary, "skipped") == skipped
    assert len(names(summary, "ok")) == 24
    assert re.search(r"ok +the CPU's instruction sets .* with .*portable", summary)
    assert {"bf16 agrees with PyTorch", "a killed rank rejoins the same run"} < names(summary, "ok")
    assert re.search(r"ok +a decoder in f32 agrees with PyTorch: loss .* grad_norm", summary)
    assert "ok      a decoder trains on a long record: 40 tokens" in summary
    assert f"rank 1 joined on {CARD}" in (tmp_path / "events").read_text()
    assert (tmp_path / "compute-sanitizer.calls").read_text().count("check-gpu") == 3
    logs = logs_in(tmp_path / "logs.tar.gz")
    assert summary in logs["gpu-check.log"]
    assert any("Race reported" in text for name, text in logs.items() if name.endswith(".out"))
    assert any(name.endswith("/metrics.jsonl") for name in logs)
    assert not any("PRIVATE KEY" in text for text in logs.values())
    assert not list(tmp_path.glob("gpu-check-*"))


def test_wgpu_is_checked_on_an_adapter_and_timed_beside_cuda(gpu_check):
    summary = gpu_check("wgpu", programs.BIN_DIR, "--only=speed|agrees in f32")
    assert names(summary, "ok") >= {"there is an adapter", "every operation agrees in f32"}
    # A software adapter beside an emulated card may fall on either side of the goal.
    assert re.search(r"0.5x the speed of CUDA in f32: [\d,]+ tokens a second against", summary)
    assert wgpu.compared(50, 100).endswith("0.50x")
    with pytest.raises(Failure, match=r"0\.49x"):
        wgpu.compared(49, 100)


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL], ids=lambda it: it.name)
def test_a_check_that_is_cut_short_leaves_logs_that_name_the_hung_case(
    ending, environment, tmp_path
):
    (tmp_path / f"{CARD}.Hung").touch()
    archive, case = tmp_path / "gpu-check-correctness.tar.gz", "running f32 memory len=7"
    command = [sys.executable, programs.ROOT / "bench/gpu-check", programs.BIN_DIR]
    command += ["--small", "--only=every", "--seconds=3000"]
    with subprocess.Popen(
        command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0
    ) as check:
        try:
            assert any(case in line for line in check.stdout)
            patience = time.monotonic() + 300
            while ending == signal.SIGKILL and case not in str(logs_in(archive)):
                assert time.monotonic() < patience
                time.sleep(0.1)
            check.send_signal(ending)
            check.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(check.pid, signal.SIGKILL)
    logs = logs_in(archive)
    assert any(text.endswith(f"{case}\n") for name, text in logs.items() if name.endswith(".out"))
    if ending == signal.SIGHUP:
        assert check.returncode == 1
        assert "FAILED  the check was cut short" in logs["gpu-check.log"]


def test_one_command_packs_all_that_another_machine_needs(environment, tmp_path):
    command = [sys.executable, programs.ROOT / "bench/gpu-check", "pack", programs.BIN_DIR]
    packed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    # The limit is for a release build, and the programs of `cargo test` are half as large again.
    is_too_large = (tmp_path / "gpu-check-pack.tar.gz").stat().st_size >= 60e6
    assert (packed.returncode, "pack a release build" in packed.stderr) == (is_too_large,) * 2
    subprocess.run(["tar", "xf", "gpu-check-pack.tar.gz"], cwd=tmp_path, check=True)
    command = [sys.executable, "bench/gpu-check", "target/release", "--small", "--seconds=3000"]
    subprocess.run([*command, "--only=f32 gives"], cwd=tmp_path, env=environment, check=True)


def test_launch_flags_replace_the_small_job_on_several_old_cards(gpu_check, tmp_path):
    cards = f"{CARD}:75,{CARD.replace('00', '01')}:75"
    config = tmp_path / "bert.json"
    config.write_text('{"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 1, '
                      '"num_attention_heads": 1, "intermediate_size": 16}')  # fmt: skip
    flags = f"--bert_config_file {config} --max_seq_length 16 --dupe_factor 1 --num_train_steps 2"
    words = [*flags.split(), "--only=all GPUs|bf16 gives"]
    summary = gpu_check(programs.BIN_DIR, *words, COORD_EMULATOR_GPUS=cards)
    assert re.search(r"ok +all GPUs .* over 2 steps", summary)
    assert re.search(r"skipped bf16 .* has no bf16", summary)


def test_a_card_that_hangs_costs_only_the_budget(gpu_check, tmp_path):
    (tmp_path / f"{CARD}.Hung").touch()
    summary = gpu_check("correctness", programs.BIN_DIR, "--seconds=3", "--only=every|f32 gives")
    assert len(names(summary, "FAILED")) == 3
    assert "ran out of time" in summary


def cells(summary, first):
    """The other cells of each row that starts so."""
    rows = [line.strip("| ").split(" | ") for line in summary.splitlines() if line.startswith("| ")]
    return [row[1:] for row in rows if row[0].startswith(first)]


def numbers(row):
    return [float(cell.replace(",", "").rstrip("x%")) for cell in row]


def assert_jobs_do_only_the_peers_work(archive):
    logs = logs_in(archive)
    recipes = [tomllib.loads(text) for name, text in logs.items() if name.endswith("/coord.toml")]
    assert recipes
    assert {(it["optimizer"], it["z_loss"], it["clip_norm"]) for it in recipes} == {("adamw", 0, 1)}
    assert not any(it["do_eval"] or it["eval_on_start"] for it in recipes)


def test_speed_prints_the_goals_and_the_kernels(gpu_check, tmp_path):
    summary = gpu_check("speed", programs.BIN_DIR, COORD_EMULATOR_NAME="NVIDIA A100-SXM4-80GB")
    assert names(summary, "FAILED") <= {"the goals for a small BERT at 16 (64 tokens a step)"}
    rates, over_strongest, of_matmul, over_graphs = cells(summary, "a small BERT at 16")
    ours, graphs, compiled, plain = numbers(rates[1:5])
    expected = [ours / max(graphs, compiled, plain), ours / graphs]
    assert numbers([over_strongest[1], over_graphs[1]]) == pytest.approx(expected, 0.01, 0.011)
    assert of_matmul[0] == "57% of the matmul rate"
    assert "UNMEASURED" not in summary
    calls, *_, in_ledger = cells(summary, "fused_attention_tall_64")[0]
    assert calls == "1"
    assert float(in_ledger) > 0
    shares = re.findall(r"^\|[^|]+\| \d+ \| [\d.]+ \| ([\d.]+)% \|", summary, re.MULTILINE)
    assert sum(map(float, shares)) == pytest.approx(100, abs=1)
    assert_jobs_do_only_the_peers_work(tmp_path / "logs.tar.gz")


def test_a_decoders_speed_is_held_to_pytorchs_and_to_a_published_one(gpu_check, tmp_path):
    summary = gpu_check("decoder-speed", programs.BIN_DIR)
    assert all(name.startswith("the goals") for name in names(summary, "FAILED"))
    rates, over_strongest = cells(summary, "a small decoder at 16 (64 tokens")
    ours, *theirs = numbers(rates[1:5])
    assert numbers(over_strongest[1:2]) == pytest.approx([ours / max(theirs)], 0.01, 0.011)
    rates, over_published = cells(summary, "a small decoder at 16 (32 tokens")
    assert rates[2:] == ["-"] * 4
    assert over_published[0] == "above llmq's published 150,000 tokens a second"
    assert "UNMEASURED" not in summary
    assert "| fused_attention_128 | 1 |" in summary
    assert "there is no ledger to compare with" in summary
    assert "| fused_key_value_grad_128 | 1 |" in summary
    assert_jobs_do_only_the_peers_work(tmp_path / "logs.tar.gz")


def test_a_peer_that_fails_leaves_modernberts_goals_unmeasured(gpu_check, tmp_path):
    script(tmp_path / "python", """#!/bin/sh\necho '{"compiled": 1}'; exit 1\n""")
    summary = gpu_check("modernbert-speed", programs.BIN_DIR, "--only=trains|goals")
    case = "a small ModernBERT at 16 (64 tokens a step)"
    assert names(summary, "ok") == {f"coord trains {case}"}
    assert names(summary, "FAILED") == {f"PyTorch trains {case}", f"the goals for {case}"}
    assert [row[-1] for row in cells(summary, case)[1:]] == ["UNMEASURED"] * 2
    assert_jobs_do_only_the_peers_work(tmp_path / "logs.tar.gz")


def wrapped_programs(folder, first_line):
    """The programs, with a line of shell before each start of `coord`."""
    folder.mkdir()
    for name in ["coord-worker", "shard-tool"]:
        (folder / name).symlink_to(programs.BIN_DIR / name)
    script(folder / "coord", f'#!/bin/sh\n{first_line}\nexec "{programs.BIN_DIR}/coord" "$@"\n')
    return folder


def test_paths_times_each_setting_against_the_default(gpu_check, tmp_path):
    note = f'[ "$1" = launch ] && echo "$COORD_PLAIN_KERNELS/$COORD_TRY_KERNELS" >>{tmp_path}/seen'
    only = "--only=BERT.* with (the default$|tuning|gelu,dgelu)"
    wrapper = wrapped_programs(tmp_path / "bin", note)
    summary = gpu_check("paths", wrapper, only, COORD_PLAIN_KERNELS="packs")
    assert len(names(summary, "ok")) == 3
    assert (tmp_path / "seen").read_text().split() == ["/", "/gelu,dgelu", "tuning/"]
    [[default, _]], [changed] = cells(summary, "the default"), cells(summary, "tuning off")
    time, change = numbers(changed)
    assert change == pytest.approx(100 * (time / float(default) - 1), 0.01, 0.2)


def test_paths_times_muon_with_and_without_its_batches(gpu_check, tmp_path):
    note = f'[ "$1" = launch ] && echo "$COORD_PLAIN_KERNELS: $*" >>{tmp_path}/seen'
    summary = gpu_check("paths", wrapped_programs(tmp_path / "bin", note), "--only=under muon")
    assert len(names(summary, "ok")) == 2
    launches = (tmp_path / "seen").read_text().splitlines()
    assert [line.split(":")[0] for line in launches] == ["", "batched_products"]
    assert all("--optimizer=muon" in line for line in launches)


def test_twice_googles_batches_are_tried(gpu_check):
    summary = gpu_check("memory", programs.BIN_DIR)
    assert "| a small BERT | 16 | 2 | 4 | yes |\n| a small BERT | 32 | 0 | 2 | yes |" in summary


def test_a_batch_that_does_not_fit_is_reported(gpu_check, tmp_path):
    # An emulated card's memory is counted for each process, so the ballast cannot shrink it.
    wrapper = wrapped_programs(tmp_path / "bin", "export COORD_EMULATOR_MEMORY_MIB=1")
    summary = gpu_check("memory", wrapper)
    assert summary.count("| NO |") == 2
    assert "FAILED  twice Google's batches fit: 2 of 2 did not" in summary


@pytest.mark.parametrize("losses", [[2.0, 1.1], [2.0, None], [2.0, float("nan")], [2.0], []])
def test_runs_that_differ_do_not_agree(losses):
    with pytest.raises(Failure):
        training.agree([{"loss": loss} for loss in losses], [{"loss": 2.0}, {"loss": 1.0}], 2e-2)
