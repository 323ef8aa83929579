"""The README's `cargo install --git`, as far as Cargo's choice of the programs to build."""

import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = {"coord", "coord-worker", "shard-tool"}


def git(folder: Path, *words: str) -> str:
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *words]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def test_the_readmes_install_command_chooses_the_three_programs(tmp_path: Path) -> None:
    repository = tmp_path / "repository"
    names = git(ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    for line in ["init", "add --all", "commit --message=all"]:
        git(repository, *line.split())

    # Cargo lists the programs that are in its way before it fetches or compiles any crate.
    root = tmp_path / "root"
    (root / "bin").mkdir(parents=True)
    for program in PROGRAMS:
        (root / "bin" / program).touch()
    (line,) = re.findall(
        r"^cargo install .*--git URL.*$", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    ended = subprocess.run(
        [repository.as_uri() if word == "URL" else word for word in line.split()],
        env=os.environ | {"CARGO_HOME": str(tmp_path / "home"), "CARGO_INSTALL_ROOT": str(root)},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    found = re.findall(r"binary `(.*)` already exists", ended.stderr)
    assert set(found) == PROGRAMS, ended.stderr
