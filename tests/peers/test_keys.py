"""The keys' dates, against OpenSSL's reading of the same certificates."""

import subprocess

import programs
import pytest


def start_worker(folder):
    """What a worker says before it either listens or refuses, and its exit status."""
    words = programs.command(
        "coord-worker", listen="127.0.0.1:0", state_dir=folder / "state", keys=folder / "keys"
    )
    worker = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    if worker.stdout.readline():
        worker.terminate()
    return worker.communicate()[1], worker.returncode


def expiry(certificate):
    words = ["openssl", "x509", "-noout", "-enddate", "-dateopt", "iso_8601", "-in", certificate]
    return programs.run(list(map(str, words))).removeprefix("notAfter=").split()[0]


# Dates from 2050 have another encoding.
@pytest.mark.parametrize(("days", "warns"), [(29, True), (31, False), (20_000, False)])
def test_keys_are_warned_of_in_their_last_thirty_days(tmp_path, days, warns):
    programs.run(programs.command("coord", "keys", tmp_path / "keys", days=days))
    said, status = start_worker(tmp_path)
    assert status == 0
    assert (f"expire on {expiry(tmp_path / 'keys/worker/worker.pem')}" in said) == warns


def test_expired_keys_are_refused_until_they_are_renewed(tmp_path):
    keys = tmp_path / "keys"
    programs.run(programs.command("coord", "keys", keys))
    certificate, key = keys / "worker/worker.pem", keys / "worker/worker.key"
    redate = ["openssl", "x509", "-in", str(certificate), "-signkey", str(key), "-days", "-1"]
    certificate.write_text(programs.run(redate))
    said, status = start_worker(tmp_path)
    assert status == 2
    assert f"expired on {expiry(certificate)}" in said
    assert "--renew" in said

    old_key = key.read_text()
    programs.run(programs.command("coord", "keys", keys, "--renew"))
    assert start_worker(tmp_path) == ("", 0)
    assert (keys / "previous-1/worker/worker.key").read_text() == old_key != key.read_text()
