"""bench/gpu-check's own logic, on the stand-ins at a tiny size, with PyTorch on the CPU."""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import programs
import pytest
from gpu_check import models, speed, training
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
LD_LIBRARY_PATH= OMP_NUM_THREADS=1 exec "{python}" -c 'import torch, gpu_check.peer
torch.compiler.set_stance(force_backend="eager")
gpu_check.peer.main()' "$@"
"""


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def environment(tmp_path):
    build = ["sh", programs.ROOT / "tests/emulator/build", programs.ROOT / "target/tmp"]
    libraries = subprocess.check_output(build, text=True).strip() + "/cuda-13"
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
    assert len(names(summary, "ok")) == 18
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
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "gpu-check-pack.tar.gz").stat().st_size < 60e6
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


def test_speed_prints_the_goals_the_kernels_and_the_memory(gpu_check):
    summary = gpu_check("speed", programs.BIN_DIR)
    assert names(summary, "FAILED") == {"the goals for a small BERT at 16"}
    row = re.search(r"^\| a small BERT at 16 \|(.*)\|$", summary, re.MULTILINE)[1].split("|")
    ours, compiled, eager, plain = (float(cell.replace(",", "")) for cell in row[1:5])
    ratios = [float(cell.split("x")[0]) for cell in row[5:7]]
    assert ratios == pytest.approx([ours / max(compiled, eager, plain), ours / plain], abs=0.011)
    shares = re.findall(r"^\|[^|]+\| \d+ \| [\d.]+ \| ([\d.]+)% \|$", summary, re.MULTILINE)
    assert sum(map(float, shares)) == pytest.approx(100, abs=1)
    assert "| a small BERT | 16 | 2 | 4 | yes |\n| a small BERT | 32 | 0 | 2 | yes |" in summary


def test_a_decoders_speed_is_held_to_pytorchs(gpu_check):
    summary = gpu_check("decoder-speed", programs.BIN_DIR)
    assert names(summary, "FAILED") == {"the goals for a small decoder at 16"}
    row = re.search(r"^\| a small decoder at 16 \|(.*)\|$", summary, re.MULTILINE)[1].split("|")
    ours, *theirs = (float(cell.replace(",", "")) for cell in row[1:5])
    assert float(row[5].split("x")[0]) == pytest.approx(ours / max(theirs), abs=0.011)
    assert "| fused_key_value_grad_128 | 1 |" in summary


def test_the_timed_decoder_computes_hugging_faces_loss(tmp_path):
    import torch
    from gpu_check import peer_decoder

    (tmp_path / "config.json").write_text(json.dumps(models.TINY_DECODER.config()))
    model = peer_decoder.build(argparse.Namespace(config=tmp_path / "config.json", device="cpu"))
    ids = torch.randint(1000, (2, 24))
    torch.testing.assert_close(
        peer_decoder.lean_loss(model, None)(ids), model(input_ids=ids, labels=ids).loss
    )


def test_a_batch_that_does_not_fit_is_reported(gpu_check, tmp_path):
    # An emulated card's memory is counted for each process, so the ballast cannot shrink it.
    wrapper = tmp_path / "bin"
    wrapper.mkdir()
    for name in ["coord-worker", "shard-tool"]:
        (wrapper / name).symlink_to(programs.BIN_DIR / name)
    coord = f'#!/bin/sh\nCOORD_EMULATOR_MEMORY_MIB=1 exec "{programs.BIN_DIR}/coord" "$@"\n'
    script(wrapper / "coord", coord)
    summary = gpu_check("speed", wrapper, "--only=batches")
    assert summary.count("| NO |") == 2
    assert "FAILED  twice Google's batches fit: 2 of 2 did not" in summary


def test_operations_are_counted_as_pytorch_counts_them():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import BertConfig, BertForPreTraining

    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = BertForPreTraining(BertConfig(**models.BASE.config(), attn_implementation="eager"))
        hidden = model.bert(torch.zeros(2, 512, dtype=torch.int64)).last_hidden_state
        model.cls.predictions(hidden[0, :150]).sum().backward()
    counted = models.BASE.operations([512, 512], 150)
    assert counted == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_a_decoders_operations_are_counted_as_pytorch_counts_them():
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**models.QWEN3.config())
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        model(torch.zeros(1, 512, dtype=torch.int64)).logits.sum().backward()
    # Eager attention also computes the scores above the diagonal: six products of 128 terms each.
    hidden = 28 * 16 * (512 * 511 // 2) * 6 * 2 * 128
    counted = models.QWEN3.operations([512], 512)
    assert counted + hidden == pytest.approx(counter.get_total_flops(), rel=1e-4)


def test_a_goal_needs_its_measurements_and_the_strongest_peer():
    case = speed.Case(models.BASE, 128, {"coord": 130, "plain": 50, "eager": 90}, 5, 0, 1000)
    with pytest.raises(Failure, match="missing"):
        case.meets_its_goals()
    case.rates["compiled"] = 80
    case.meets_its_goals()
    assert case.row()[-3:] == ["1.44x", "2.60x", "65%"]
    case.rates["compiled"] = 101
    assert case.row()[-3] == "1.29x MISSED"
    with pytest.raises(Failure):
        case.meets_its_goals()


@pytest.mark.parametrize("losses", [[2.0, 1.1], [2.0, None], [2.0, float("nan")], [2.0], []])
def test_runs_that_differ_do_not_agree(losses):
    with pytest.raises(Failure):
        training.agree([{"loss": loss} for loss in losses], [{"loss": 2.0}, {"loss": 1.0}], 2e-2)
