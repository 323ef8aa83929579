"""Compiles the kernels with the NVRTC of pip's `nvidia` packages, which needs no GPU."""

import ctypes
import os
import re
from collections import namedtuple
from pathlib import Path

import nvidia

ROOT = Path(__file__).resolve().parents[2]
CUDA = ROOT / "crates/cuda/src"
OPERATIONS = ROOT / "crates/compute/src/ops/mod.rs"
Resources = namedtuple("Resources", "stack_bytes spilled_bytes registers")


def installed(pattern):
    found = sorted(path for folder in nvidia.__path__ for path in Path(folder).glob(pattern))
    assert found, f"pip's nvidia packages hold no {pattern}"
    return found[0]


def source(precision):
    """The files as the backend joins them."""
    operations = re.findall(r"^ {12}(\w+): [A-Z]", OPERATIONS.read_text("utf-8"), re.MULTILINE)
    files = [CUDA / "launch.rs", *(CUDA / f"ops/{name}.rs" for name in operations)]
    names = re.findall(r'"(\w+\.cuh?)"', "".join(file.read_text("utf-8") for file in files))
    assert sorted(names) == sorted(path.name for path in (CUDA / "kernels").iterdir())
    return f"#define PRECISION {precision}\n" + "".join(
        f'#line 1 "{name}"\n' + (CUDA / "kernels" / name).read_text("utf-8") for name in names
    )


def compile_text(cuda, architecture, text):
    """The compiler's log, the PTX and the cubin."""
    # Where there is a driver, NVRTC would answer from its cache, with no report on registers.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    library = installed(f"*/lib/libnvrtc.so.{cuda}")
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(library))
    program = ctypes.c_void_p()
    names = [text.encode(), b"kernels.cu"]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), *names, 0, None, None) == 0

    def output(name):
        size = ctypes.c_size_t()
        assert getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size)) == 0
        buffer = ctypes.create_string_buffer(size.value)
        assert getattr(nvrtc, f"nvrtcGet{name}")(program, buffer) == 0
        return buffer.raw

    fixed = re.findall(rb'c"(--[^"]+)"', (ROOT / "crates/nvidia/src/nvrtc.rs").read_bytes())
    options = [b"--gpu-architecture=sm_%d" % architecture, *fixed, b"--ptxas-options=-v"]
    array = (ctypes.c_char_p * len(options))(*options)
    status = nvrtc.nvrtcCompileProgram(program, len(options), array)
    log = output("ProgramLog").decode()
    assert status == 0, log
    return log, output("PTX").decode(), output("CUBIN")


def resources(log):
    """What each kernel takes, by the compiler's log."""
    entry = r"properties for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill.*\n.*Used (\d+)"
    return {name: Resources(*map(int, numbers)) for name, *numbers in re.findall(entry, log)}
