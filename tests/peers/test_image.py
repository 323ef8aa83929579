"""The Dockerfile's own commands and settings. No engine builds it."""

import re
import subprocess
import tomllib

import programs
import pytest

TEXT = (programs.ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
RULES = tomllib.loads((programs.ROOT / "crates/doctor/rules.toml").read_text())
# The NCCL_VERSION of NVIDIA's runtime images.
NCCL_OF = {"12.8.1": "2.25.1-1", "12.9.1": "2.27.3-1"}


def command_with(word):
    (command,) = re.findall(rf"^RUN (.*{word}.*)", TEXT, re.MULTILINE)
    return command


@pytest.mark.parametrize("cuda", [*NCCL_OF, None])
def test_only_a_runtime_whose_nccl_hangs_is_refused(cuda):
    variables = {"PATH": "/usr/bin", "NCCL_VERSION": NCCL_OF.get(cuda, "")}
    done = subprocess.run(["sh", "-c", command_with("NCCL_VERSION")], env=variables, check=False)
    is_default = f"RUNTIME=nvidia/cuda:{cuda}-runtime" in TEXT
    assert done.returncode == (cuda == "12.8.1")
    assert is_default == (cuda == "12.9.1")


def test_the_image_has_libibverbs_and_asks_only_for_the_driver_that_a_rank_needs():
    assert {"libibverbs1", "ibverbs-providers"} < set(command_with("apt-get install").split())
    assert f'ENV NVIDIA_REQUIRE_CUDA="cuda>={RULES["coord"]["oldest_cuda"]}"\n' in TEXT
