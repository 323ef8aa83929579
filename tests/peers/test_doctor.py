"""`coord doctor` on the real libraries and frameworks of this Python, against pip's records."""

import json
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import programs


def examine(**variables):
    words = programs.command("coord", "doctor", "--json", timeout=200)
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    return json.loads(done.stdout)["hosts"][0]


def file_of(package, name):
    return next(it.locate() for it in distribution(package).files if it.name == name)


def assert_is(library, package, name, parts, cuda):
    assert Path(library["path"]).samefile(file_of(package, name))
    assert library["version"].split(".") == version(package).split(".")[:parts]
    assert library["cuda"] == cuda


def test_cuda_13_and_the_frameworks_are_as_pip_installed_them():
    host = examine(VIRTUAL_ENV=sys.prefix)
    libraries = host["libraries"]
    assert libraries["are_usable"]
    assert_is(libraries["nvrtc"], "nvidia-cuda-nvrtc", "libnvrtc.so.13", 2, 13)
    assert_is(libraries["cublas"], "nvidia-cublas", "libcublasLt.so.13", 3, 13)
    assert_is(libraries["nccl"], "nvidia-nccl-cu13", "libnccl.so.2", 3, 13)
    assert_is(libraries["cudnn"], "nvidia-cudnn-cu13", "libcudnn.so.9", 3, 13)
    assert min(libraries["nvrtc"]["architectures"]) == 75
    torch, tensorflow = host["frameworks"][:2]
    assert torch["version"].split("+")[0] == version("torch").split("+")[0]
    assert torch["cuda"].split(".") == version("nvidia-cuda-runtime").split(".")[:2]
    assert (tensorflow["version"], tensorflow["cuda"]) == (version("tensorflow-cpu"), None)


def test_nvrtc_12_is_loaded_and_a_damaged_library_is_named(tmp_path):
    real = file_of("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12")
    with real.open("rb") as file:
        (tmp_path / "libcublasLt.so.12").write_bytes(file.read(1 << 20))
    host = examine(VIRTUAL_ENV=sys.prefix, LD_LIBRARY_PATH=f"{real.parent}:{tmp_path}")
    libraries = host["libraries"]
    assert_is(libraries["nvrtc"], "nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12", 2, 12)
    assert min(libraries["nvrtc"]["architectures"]) == 50
    assert libraries["cublas"]["path"] == str(tmp_path / "libcublasLt.so.12")
    assert libraries["cublas"]["error"]
