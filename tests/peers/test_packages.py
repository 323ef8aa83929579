"""The .deb and the tarball as dpkg, tar and man read them, and the crates as cargo packs them."""

import re
import subprocess
import tarfile

import programs
import pytest

PACKAGE = str(programs.ROOT / "deploy/package")
NAMES = ["coord", "coord-worker", "shard-tool"]


def run(*words):
    return programs.run(list(map(str, words)))


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    flags = ["--programs", programs.BIN_DIR, "--output", folder, "--compression", 1]
    return run(PACKAGE, *flags).splitlines()


def test_the_deb_and_the_tarball_hold_programs_that_train_and_their_man_pages(packages, tmp_path):
    deb, tarball = packages
    run("dpkg-deb", "--extract", deb, tmp_path)
    usr = tmp_path / "usr"
    files = {str(it.relative_to(usr)) for it in usr.rglob("*") if it.is_file()}
    with tarfile.open(tarball) as archive:
        assert {it.name.split("/", 1)[1] for it in archive if it.isfile()} == files
    assert {f"lib/systemd/{scope}/coord-worker.service" for scope in ["system", "user"]} <= files

    pages = {
        "coord-launch": "--ssh",
        "coord-worker": "--state_dir",
        "shard-tool-create": "--shards",
    }
    for page, flag in pages.items():
        assert flag in run("man", "--manpath", usr / "share/man", "--encoding=ascii", page)

    symbols = run("objdump", "--dynamic-syms", *(usr / "bin" / name for name in NAMES))
    newest = max(map(int, re.findall(r"GLIBC_2\.(\d+)", symbols)))
    assert newest <= 35
    assert f"libc6 (>= 2.{newest})" in run("dpkg-deb", "--field", deb, "Depends")

    sample = usr / "share/doc/coord/samples/sample.txt"
    flags = ["--arch=bert_tiny", "--num_train_steps=2", "--device=cpu", "--dupe_factor=1"]
    run(
        usr / "bin/coord",
        "launch",
        "--input_file",
        sample,
        "--output_dir",
        tmp_path / "out",
        *flags,
    )
    assert (tmp_path / "out/final/model.safetensors").is_file()


def test_programs_that_need_a_newer_glibc_are_refused(tmp_path):
    for name in NAMES:
        program = (programs.BIN_DIR / name).read_bytes()
        (tmp_path / name).write_bytes(program.replace(b"GLIBC_2.34\0", b"GLIBC_2.36\0"))
        (tmp_path / name).chmod(0o755)
    words = [PACKAGE, "--programs", tmp_path, "--output", tmp_path / "out"]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "needs glibc 2.36" in done.stderr


def test_the_crates_hold_the_kernels_the_protos_and_the_scripts(tmp_path):
    flags = ["--workspace", "--no-verify", "--allow-dirty", "--offline", "--target-dir", tmp_path]
    run("cargo", "package", "--manifest-path", programs.ROOT / "Cargo.toml", *flags)
    wanted = {
        "coord-cuda": ("crates/cuda", "src/**/*.cu*"),
        "coord-proto": ("proto", "coord/**/*.proto"),
        "coord-cluster": ("crates/cluster", "src/**/*.sh"),
        "coord-dashboard": ("crates/dashboard", "[sv]*/**/*.*"),
        "coord": (".", "deploy/**/*.service"),
    }
    for crate, (folder, pattern) in wanted.items():
        (packed,) = tmp_path.glob(f"package/{crate}-[0-9]*.crate")
        with tarfile.open(packed) as archive:
            names = {name.split("/", 1)[1] for name in archive.getnames()}
        source = programs.ROOT / folder
        files = {str(it.relative_to(source)) for it in source.glob(pattern)}
        assert files
        assert files <= names
