"""The kernels against the real NVRTC, and the stand-ins against NVIDIA's headers.

Neither needs a GPU. The libraries and headers are those of pip's `nvidia` packages.
"""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import nvidia
import pytest

ROOT = Path(__file__).resolve().parents[2]
CUDA = ROOT / "crates/compute/src/cuda"
EMULATOR = ROOT / "tests/emulator"
# The list in docs/gpu.md. CUDA 13 starts at sm_75.
ARCHITECTURES = [60, 61, 70, 75, 80, 86, 89, 90, 100, 120]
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


def installed(pattern):
    found = sorted(path for folder in nvidia.__path__ for path in Path(folder).glob(pattern))
    assert found, f"pip's nvidia packages hold no {pattern}"
    return found


TARGETS = [
    pytest.param(library, architecture, id=f"{library.name}-sm_{architecture}")
    for library in installed("*/lib/libnvrtc.so.*")
    for architecture in ARCHITECTURES
    if architecture >= 75 or library.name.endswith(".12")
]


def source():
    """The files as the backend joins them."""
    names = re.findall(r'"(\w+\.cu)"', (CUDA / "launch.rs").read_text("utf-8"))
    assert sorted(names) == sorted(path.name for path in (CUDA / "kernels").iterdir())
    return "".join(
        f'#line 1 "{name}"\n' + (CUDA / "kernels" / name).read_text("utf-8") for name in names
    )


def compile_kernels(library, architecture):
    """The compiler's log, the PTX and the cubin."""
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()
    text = source().encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, b"kernels.cu", 0, None, None) == 0

    def output(name):
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{name}")(program, buffer) == 0
        return buffer.raw

    options = [b"--gpu-architecture=sm_%d" % architecture, b"--std=c++17", b"--ptxas-options=-v"]
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 3)(*options))
    log = output("ProgramLog").decode()
    assert status == 0, log
    return log, output("PTX").decode(), output("CUBIN")


@pytest.mark.parametrize(("library", "architecture"), TARGETS)
def test_every_kernel_compiles(library, architecture, monkeypatch):
    # Where there is a driver, NVRTC would answer from its cache, with no report on registers.
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    log, ptx, cubin = compile_kernels(library, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert not re.search(r"\.cu\(\d+\): warning", log), log

    host_code = "".join(path.read_text("utf-8") for path in CUDA.glob("*.rs"))
    launched = set(re.findall(r'\bc"(\w+)"', host_code))
    assert set(re.findall(r"Compiling entry function '(\w+)'", log)) == launched
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log

    # The same bits on every run need a fixed order; on every card, no fused update.
    assert not re.search(r"\b(atom|red)\.", ptx)
    update = ptx.split(".entry adam_update")[1].split(".entry")[0]
    assert "mul.rn.f32" in update
    assert not re.search(r"\b(fma|mad)\.\S*f32|\bmul\.f32|\.approx|\.ftz", update)


def test_the_stand_ins_agree_with_nvidias_headers(tmp_path):
    """With NVIDIA's declarations in sight, a stand-in with another prototype does not compile."""
    constants = re.findall(r"(\w+) = (\d+)", (EMULATOR / "abi.h").read_text("utf-8"))
    assert len(constants) > 40
    headers = ["cuda.h", "nvrtc.h", "cublasLt.h", "nccl.h"]
    lines = ["#pragma once", *(f"#include <{header}>" for header in headers)]
    lines += [f"static_assert({name} == {value});" for name, value in constants]
    (tmp_path / "abi.h").write_text("\n".join(lines))
    (tmp_path / "crt").mkdir()
    for name, text in COMPILER_HEADERS.items():
        (tmp_path / name).write_text(text)
    unit = tmp_path / "stand_ins.cc"
    unit.write_text("".join(f'#include "{path}"\n' for path in sorted(EMULATOR.glob("*.cpp"))))
    folders = [tmp_path, *(installed(f"*/include/{header}")[0].parent for header in headers)]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", str(unit)]
    command += ['-DCOMPILER=""', '-DBUILD_FOLDER=""', *(f"-I{folder}" for folder in folders)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
