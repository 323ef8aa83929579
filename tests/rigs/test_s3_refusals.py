"""Stores that lack calls, keys that may do little or expire, and what stays on this machine."""

import json
import os
import shlex
import signal
import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import programs
import pytest
from fussy_store import DENIED, NOT_IMPLEMENTED, Call, FussyStore, Refusal
from live_job import LiveJob, small_recipe, wait_until

Flags = dict[str, object]
JOB, TEXT = "s3://lab/job", programs.ROOT / "samples/sample.txt"
DELETES = ("DeleteObject", "DeleteObjects")
# The optimizer's file then takes two parts.
WIDE = {"model_changes": '{"vocab_size": 40000}'}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory: pytest.TempPathFactory) -> Flags:
    steps = {"num_train_steps": 2, "save_checkpoints_steps": 1, "learning_rate": 0.001}
    recipe = small_recipe(tmp_path_factory.mktemp("recipe"), shards=2)
    return recipe | steps | {"num_warmup_steps": 0, "output_dir": JOB}


@pytest.fixture
def store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[FussyStore]:
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "COORD_S3_")):
            monkeypatch.delenv(name)
    for name in ["XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HOME"]:
        monkeypatch.setenv(name, str(tmp_path / name))
    with closing(FussyStore()) as store:
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
        write_keys("FIRST")
        yield store


def write_keys(key: str) -> None:
    (Path.home() / ".aws").mkdir(parents=True, exist_ok=True)
    profile = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = the-secret\n"
    (Path.home() / ".aws/credentials").write_text(profile)


def run(*words: object, status: int = 0, **flags: object) -> str:
    command = programs.command(*words, **flags)
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert done.returncode == status, done.stderr
    assert "the-secret" not in done.stderr
    return done.stdout + done.stderr


def files(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def checkpoints(store: FussyStore) -> set[str]:
    names = store.objects("job")
    return {name.split("/")[0] for name in names if name.endswith("/checkpoint.json")}


@pytest.mark.parametrize(
    "refused, how, kept",
    [
        (["DeleteObjects"], NOT_IMPLEMENTED, [3]),
        ([*DELETES, "AbortMultipartUpload", "ListMultipartUploads"], DENIED, [2, 3]),
        (["CreateMultipartUpload"], NOT_IMPLEMENTED, [3]),
    ],
)
def test_all_weights_arrive_without_the_calls_that_can_be_spared(
    store: FussyStore,
    recipe: Flags,
    tmp_path: Path,
    refused: list[str],
    how: Refusal,
    kept: list[int],
) -> None:
    store.refuse = lambda call: how if call.name in refused else None
    recipe = recipe | WIDE | {"keep_checkpoint_max": 1, "save_checkpoints_steps": 100}
    for steps in [2, 3]:
        run("coord", "launch", **recipe | {"num_train_steps": steps})
        run(
            "coord", "launch", **recipe | {"num_train_steps": steps, "output_dir": tmp_path / "job"}
        )
        assert store.objects("job/final") == files(tmp_path / "job/final")
    optimizer = "checkpoint-3/optimizer.safetensors"
    assert store.objects("job")[optimizer] == (tmp_path / "job" / optimizer).read_bytes()
    assert checkpoints(store) == {f"checkpoint-{step}" for step in kept}
    assert run("coord", "status", JOB).startswith("finished at step 3")


def test_a_call_that_cannot_be_spared_is_missed_before_step_1(
    store: FussyStore, recipe: Flags
) -> None:
    def replaces(call: Call) -> bool:
        return call.name in ("PutObject", "CreateMultipartUpload") and call.key in store.bucket.keys

    for is_refused, words in [
        (lambda call: call.name == "ListObjects", "access is denied"),
        (lambda call: call.name == "PutObject", "cannot write in"),
        (lambda call: call.name == "GetObject", "cannot read in"),
        (replaces, "cannot replace"),
    ]:
        store.refuse = lambda call, is_refused=is_refused: DENIED if is_refused(call) else None
        for said in [
            run("coord", "launch", **recipe, status=2),
            run("shard-tool", "split", TEXT, shards=2, output_dir=JOB, status=2),
        ]:
            assert words in said and "AccessDenied" in said and "unavailable" not in said
        assert not store.objects("job")


def test_final_is_never_a_mix_of_two_exports(store: FussyStore, recipe: Flags) -> None:
    run("coord", "launch", **recipe)
    seen: list[dict[str, bytes]] = []

    def watch(call: Call) -> Refusal | None:
        seen.append(store.objects("job/final"))
        return DENIED if call.name in DELETES else None

    store.refuse = watch
    # With nothing else to change, the earlier weights stay until the new ones are there.
    run("coord", "launch", **recipe | {"num_train_steps": 3})
    assert len({export["model.safetensors"] for export in seen if export["model.safetensors"]}) == 2
    assert all(export["model.safetensors"] for export in seen)

    store.put("job/final/config.json", b"{}")
    earlier = store.objects("job/final")
    seen.clear()
    run("coord", "launch", **recipe | {"num_train_steps": 4})
    later = store.objects("job/final")
    assert all(earlier[name] != later[name] for name in ["config.json", "model.safetensors"])
    assert all(export in (earlier, later) or not export["model.safetensors"] for export in seen)

    store.refuse = lambda _: None
    for name in ["merges.txt", "README.md"]:
        store.put(f"job/final/{name}", b"older")
    run("coord", "launch", **recipe | {"num_train_steps": 5})
    assert set(store.objects("job/final")) == {*later, "README.md"}


def test_an_export_in_shards_replaces_one_file_and_is_read_back(
    store: FussyStore, recipe: Flags, tmp_path: Path
) -> None:
    index, sharded = "model.safetensors.index.json", {"max_shard_size": "20KB"}
    run("coord", "launch", **recipe)
    earlier = store.objects("job/final")
    seen: list[dict[str, bytes]] = []
    store.refuse = lambda _: seen.append(store.objects("job/final"))
    run("coord", "launch", **recipe | sharded | {"export_precision": "bf16"})
    store.refuse = lambda _: None
    later = store.objects("job/final")
    assert "model.safetensors" not in later and later["README.md"] != earlier["README.md"]
    usable = [export for export in seen if {index, "model.safetensors"} & export.keys()]
    assert earlier in usable and all(export in (earlier, later) for export in usable)

    store.put("job/final/consolidated.safetensors", b"the same weights again")
    store.refuse = lambda call: DENIED if "consolidated" in call.key else None
    flags = {"init_checkpoint": f"{JOB}/final", "output_dir": tmp_path / "next"}
    run("coord", "launch", **recipe | flags)

    store.put("job/final/README.md", edited := b"Mine.\n" + later["README.md"])
    assert "README.md is yours" in run("coord", "launch", **recipe, max_shard_size="5GB")
    last = store.objects("job/final")
    assert set(last) == {*earlier, "consolidated.safetensors"} and last["README.md"] == edited

    store.refuse = lambda call: DENIED if call.name in DELETES else None
    assert "so it was emptied" in run("coord", "launch", **recipe | sharded)
    assert store.objects("job/final")["model.safetensors"] == b""
    run("coord", "launch", **recipe | flags | {"output_dir": tmp_path / "last"})


def test_shards_are_uploaded_with_keys_that_may_not_delete(
    store: FussyStore, recipe: Flags, tmp_path: Path
) -> None:
    store.refuse = lambda call: DENIED if call.name in DELETES else None
    vocabulary = Path(str(recipe["input_file"])) / "vocab.txt"
    flags = {"input_file": TEXT, "vocab_file": vocabulary, "output_dir": "s3://lab/shards"}
    flags |= {"max_seq_length": 32, "max_predictions_per_seq": 5}
    run("shard-tool", "create", **flags, shards=2)
    assert "--overwrite" in run("shard-tool", "create", **flags, shards=3, status=2)
    run("shard-tool", "create", "--overwrite", **flags, shards=3)
    run("shard-tool", "create", **flags | {"output_dir": tmp_path / "local"}, shards=3)
    whole = store.objects("shards")
    assert files(tmp_path / "local").items() <= whole.items()
    fewer = run("shard-tool", "create", "--overwrite", **flags, shards=2, status=2)
    assert "shard-00002.tfrecord would be left" in fewer and store.objects("shards") == whole
    run("coord", "launch", **recipe | {"input_file": "s3://lab/shards"})


def test_a_request_that_timed_out_is_sent_again(store: FussyStore, recipe: Flags) -> None:
    run("shard-tool", "split", TEXT, shards=1, output_dir="s3://lab/calm")
    tries: Counter[tuple[str, str]] = Counter()

    def every_other(call: Call) -> Refusal | None:
        tries[call.name, call.key] += 1
        return (400, "RequestTimeout") if tries[call.name, call.key] % 2 else None

    store.refuse = every_other
    run("shard-tool", "split", TEXT, shards=1, output_dir="s3://lab/slow")
    assert store.objects("slow") == store.objects("calm")
    run("coord", "launch", **recipe | WIDE)
    assert tries["UploadPart", "job/checkpoint-2/optimizer.safetensors"] >= 4
    assert checkpoints(store) == {"checkpoint-1", "checkpoint-2"}


@pytest.mark.parametrize("source", ["file", "process"])
def test_keys_that_expire_are_read_again(
    store: FussyStore, recipe: Flags, tmp_path: Path, source: str
) -> None:
    printed = tmp_path / "keys.json"

    def renew(key: str) -> None:
        if source == "file":
            return write_keys(key)
        printed.write_text(json.dumps({"Version": 1, "AccessKeyId": key, "SecretAccessKey": "s"}))
        command = shlex.join(["cat", str(printed)])
        (Path.home() / ".aws/credentials").write_text(f"[default]\ncredential_process = {command}")

    def expire(call: Call) -> Refusal | None:
        has_expired = call.access_key == "FIRST" and "job.json" in store.objects("job")
        return (400, "ExpiredToken") if has_expired else None

    renew("FIRST")
    store.refuse, log = expire, tmp_path / "log"
    with log.open("w") as output:
        launch = subprocess.Popen(programs.command("coord", "launch", **recipe), stderr=output)
    try:
        wait_until("expiry", lambda: "expired" in log.read_text() or launch.poll() is not None)
        renew("SECOND")
        assert launch.wait(100) == 0, log.read_text()
    finally:
        launch.kill()
    assert "model.safetensors" in store.objects("job/final")


def test_https_with_a_profile_that_names_its_server_under_services(
    store: FussyStore, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    for name, flags in {
        "ours": "",
        "other": "",
        "server": "-CA ours.pem -CAkey ours.key -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=CA:FALSE",
    }.items():
        words = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.pem {flags}".split()
        subprocess.run(words, cwd=tmp_path, capture_output=True, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with closing(FussyStore(tls)) as secure:
        # A program that misreads this ends up at the plain server, and not at Amazon's.
        (Path.home() / ".aws/config").write_text(
            f"[default]\nendpoint_url = {store.url}\n"
            f"[profile lab]\nendpoint_url = {store.url}\nservices = own\n"
            "aws_access_key_id = LAB\naws_secret_access_key = the-secret\n"
            f"[services own]\ns3 =\n  endpoint_url = {secure.url}\n"
        )
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("AWS_DEFAULT_PROFILE", "lab")
        split = ["shard-tool", "split", TEXT, "--shards=1", "--output_dir=s3://lab/text"]
        for bundle, words in [
            ("", "certificate is not accepted"),
            (tmp_path / "other.pem", "certificate is not accepted"),
            (tmp_path / "absent.pem", "cannot read AWS_CA_BUNDLE"),
            (TEXT, "holds no certificate"),
        ]:
            monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
            assert words in run(*split, status=2)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ours.pem"))
        run(*split)
        assert {call.access_key for call in secure.calls} == {"LAB"} and not store.calls
        assert secure.objects("text")
        monkeypatch.setenv("AWS_ENDPOINT_URL", store.url.replace("http:", "https:"))
        assert "does not speak HTTPS" in run(*split, status=2)


def test_the_parts_of_interrupted_uploads_are_dropped(store: FussyStore, recipe: Flags) -> None:
    others = ["job-2/final/model.safetensors", "job/inner/final/model.safetensors", "job/mine.bin"]
    for key in [*others, "job/checkpoint-7/model.safetensors", "text/shard-00009.txt"]:
        store.backend.create_multipart_upload("lab", key, {}, "STANDARD", {}, None, None, None)
    run("coord", "launch", **recipe)
    run("shard-tool", "split", TEXT, shards=1, output_dir="s3://lab/text")
    assert store.unfinished_uploads() == others


def test_logs_are_followed_to_their_last_line(
    store: FussyStore, recipe: Flags, tmp_path: Path
) -> None:
    endless = {"num_train_steps": 10**8, "save_checkpoints_steps": 10**8, "log_interval": 1}
    with LiveJob(tmp_path, recipe | endless) as job:
        job.add_host()
        job.launch(output_dir=JOB)
        job.wait_for("the job to start", lambda: "job.json" in store.objects("job"))
        command = programs.command("coord", "logs", JOB, "--follow")
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
            assert follower.stdout is not None
            first = follower.stdout.readline()
            # The job then ends between two of its looks at the folder.
            follower.send_signal(signal.SIGSTOP)
            try:
                job.stop()
            finally:
                follower.send_signal(signal.SIGCONT)
            followed = first + follower.stdout.read()
        assert follower.returncode == 0
    assert sorted(followed.splitlines()) == sorted(run("coord", "logs", JOB).splitlines())


def test_what_stays_on_this_machine_is_private_and_bounded(
    store: FussyStore, recipe: Flags, tmp_path: Path
) -> None:
    jobs, cache = tmp_path / "XDG_STATE_HOME/coord/jobs", tmp_path / "XDG_CACHE_HOME/coord/objects"
    for path, contents in {
        jobs / "unsent/checkpoint-5/optimizer.safetensors": "",
        jobs / "unsent/.coord-uploaded": "4\n",
        jobs / "with-worker/.coord-worker/checkpoint-5/optimizer.safetensors": "",
        jobs / "sent/checkpoint-5/optimizer.safetensors": "",
        jobs / "sent/.coord-uploaded": "5\n",
        jobs / "cut.shards/shard-00000.txt": "",
        jobs / "recent/logs/coordinator.log": "",
        cache / "zz-old/model.safetensors": "",
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(contents)
    long_ago = time.time() - 40 * 24 * 3600
    for path in [*jobs.rglob("*"), *cache.rglob("*")]:
        os.utime(path, (long_ago, long_ago))
    (jobs / "recent/logs/coordinator.log").touch()
    (cache / "zz-large").mkdir()
    with (cache / "zz-large/model.safetensors").open("wb") as sparse:
        sparse.truncate(11 << 30)
    for folder in [jobs, cache]:
        folder.chmod(0o755)

    run("coord", "launch", **recipe)
    run("coord", "fill-mask", JOB, "a [MASK]")
    assert [folder.stat().st_mode & 0o777 for folder in [jobs, cache]] == [0o700, 0o700]
    assert sorted(folder.name for folder in jobs.iterdir()) == ["recent", "unsent", "with-worker"]
    assert not list(cache.glob("zz-*")) and len(list(cache.glob("*/model.safetensors"))) == 1
