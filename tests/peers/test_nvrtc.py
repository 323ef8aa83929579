"""The kernels against the real NVRTC, and the stand-ins against NVIDIA's headers.

Neither needs a GPU. The libraries and headers are those of pip's `nvidia` packages.
"""

import os
import re
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from real_nvrtc import CUDA, ROOT, compile_text, installed, resources, source

EMULATOR = ROOT / "tests/emulator"
# The list in docs/gpu.md. CUDA 13 starts at sm_75.
ARCHITECTURES = [60, 61, 70, 75, 80, 86, 89, 90, 100, 120]
FIRST_ARCHITECTURE = {"F32": 60, "F16": 70, "BF16": 80}
TALL_WARPS = [80, 90, 100]
# In bytes. It keeps its place in the walk over tiles there, as test_budgets.py sees to.
SPILLS = {"fused_key_value_grad_tall_64": 24}
# What the libraries' headers need of those that only come with, or only work with, nvcc.
COMPILER_HEADERS = {
    "crt/host_defines.h": "".join(
        f"#define __{macro}\n"
        for macro in ["host__", "device__", "device_builtin__", "align__(n)", "builtin_align__(n)"]
    ),
    "cuda_runtime.h": "#include <driver_types.h>",
    "cuda_fp16.h": "struct __half;",
    "cuda_bf16.h": "struct __nv_bfloat16;",
    "cuda_fp8.h": "",
}
EVERY_TARGET = [
    (cuda, architecture, precision)
    for cuda in [12, 13]
    for architecture in ARCHITECTURES
    for precision, first in FIRST_ARCHITECTURE.items()
    if architecture >= max(first, 75 if cuda == 13 else 0)
]
# Each takes seconds. So, unless all are asked for, each NVRTC compiles once for each architecture:
# in its default precision, but for these.
OTHER_PRECISIONS = {(12, 86): "F16", (12, 89): "F32", (12, 100): "F32", (12, 120): "F16"}
ALSO = [(13, 80, "F32"), (13, 90, "F16"), (13, 120, "F32")]


def is_chosen(cuda, architecture, precision):
    default = [name for name, first in FIRST_ARCHITECTURE.items() if architecture >= first][-1]
    is_usual = precision == OTHER_PRECISIONS.get((cuda, architecture), default)
    return is_usual or (cuda, architecture, precision) in ALSO or "COORD_EVERY_TARGET" in os.environ


TARGETS = [target for target in EVERY_TARGET if is_chosen(*target)]


@pytest.fixture(scope="module")
def compilations(request):
    """The chosen tests' targets, compiled on all cores."""
    chosen = [item for item in request.session.items if "compilations" in item.fixturenames]
    targets = [item.callspec.params["target"] for item in chosen]
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn")) as pool:
        yield {it: pool.submit(compile_text, *it[:2], source(it[2])) for it in targets}
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("target", TARGETS, ids=lambda it: "cuda_{}-sm_{}-{}".format(*it))
def test_every_kernel_compiles(compilations, target):
    log, ptx, cubin = compilations[target].result()
    assert cubin.startswith(b"\x7fELF")
    assert not re.search(r"\.cuh?\(\d+\): warning", log), log

    _, architecture, precision = target
    has_tensor_cores = precision != "F32" and architecture >= 75
    host_code = "".join(path.read_text("utf-8") for path in CUDA.rglob("*.rs"))
    launched = set(re.findall(r'\bc"(\w+)"', host_code))
    attention = {name for name in launched if re.fullmatch(r"fused_\w+_(32|64|128)", name)}
    tall = {name for name in attention if "_tall_" in name}
    absent = attention if not has_tensor_cores else set() if architecture in TALL_WARPS else tall
    usage = resources(log)
    assert usage.keys() == launched - absent
    assert {name: it for name, it in usage.items() if max(it[:2]) > SPILLS.get(name, 0)} == {}

    kernels = {part.split("(")[0]: part for part in ptx.split(".entry ")[1:]}
    for name in attention - absent:
        assert "mma.sync" in kernels[name]
        assert ("cp.async" in kernels[name]) == (architecture >= 80)
    # The same bits on every run need a fixed order; on every card, no fused update.
    assert not re.search(r"\b(atom|red)\.", ptx)
    assert "mul.rn.f32" in kernels["adam_update"]
    assert not re.search(r"\b(fma|mad)\.\S*f32|\bmul\.f32|\.approx|\.ftz", kernels["adam_update"])


def test_inline_ptx_is_kept_in_one_header():
    files = (CUDA / "kernels").iterdir()
    assert [it.name for it in files if re.search(r"\basm\b", it.read_text("utf-8"))] == ["ptx.cuh"]


def test_the_stand_ins_agree_with_nvidias_headers(tmp_path):
    """With NVIDIA's declarations in sight, a stand-in with another prototype does not compile."""
    abi = (EMULATOR / "abi.h").read_text("utf-8")
    constants = re.findall(r"(\w+) = (\d+)", abi)
    assert len(constants) > 60
    headers = ["cuda.h", "nvrtc.h", "cublasLt.h", "nccl.h"]
    lines = ["#pragma once", "#include <cstddef>", *(f"#include <{name}>" for name in headers)]
    lines += [f"static_assert({name} == {value});" for name, value in constants]
    for name, body in re.findall(r"^struct (\w+) (\{.*?\});", abi, re.MULTILINE | re.DOTALL):
        lines.append(f"struct Our_{name} {body};")
        lines += [
            f"static_assert(offsetof(Our_{name}, {member}) == offsetof({name}, {member}) && "
            f"sizeof(Our_{name}::{member}) == sizeof({name}::{member}));"
            for member in re.findall(r"(\w+)(?:\[\w+\])?[,;]", body)
        ]
    # A function that NVIDIA does not declare is a misspelling, or a prototype left unchecked.
    sources = sorted(EMULATOR.glob("*.cpp"))
    text = "".join(path.read_text("utf-8") for path in sources)
    functions = re.findall(
        r"^\S+ (?:char\* )?((?:cu[A-Z]|cublas|nvrtc[A-Z]|nccl)\w+)\(", text, re.MULTILINE
    )
    assert len(functions) > 60
    lines += [f"static_assert(sizeof &{name});" for name in functions]
    (tmp_path / "abi.h").write_text("\n".join(lines))
    (tmp_path / "crt").mkdir()
    for name, text in COMPILER_HEADERS.items():
        (tmp_path / name).write_text(text)
    unit = tmp_path / "stand_ins.cc"
    unit.write_text("".join(f'#include "{path}"\n' for path in sources))
    folders = [tmp_path, *(installed(f"*/include/{header}").parent for header in headers)]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", str(unit)]
    command += ['-DCOMPILER=""', '-DBUILD_FOLDER=""', *(f"-I{folder}" for folder in folders)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
