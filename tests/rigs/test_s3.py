"""Shards and jobs in a real S3 server, SeaweedFS, in a network namespace of its own."""

import json
import os
import re
import signal
import subprocess

import programs
import pytest
from live_job import LiveJob, small_recipe, wait_until, whole_lines

KEY, SECRET = "AKIAKEYOFTHETEST", "the-secret-of-the-test"
ENDPOINT = "http://127.0.0.1:8333"


class Server:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        user = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [user]}))
        self.start()
        wait_until("a bucket", lambda: self.call("lab", "-XPUT") is not None, 0.2)
        wait_until("room", lambda: self.call("lab/first", "-XPUT", "-dx") is not None, 0.2)

    def start(self):
        flags = f"""-dir={self.folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.volumeSizeLimitMB=64 -master.raftHashicorp -volume.max=20
            -s3 -s3.config={self.folder}/keys.json"""
        words = [*self.network.enter, "weed", "server", *flags.split()]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)

    def stop(self, how):
        self.process.send_signal(how)
        self.process.wait()

    def call(self, path, *flags):
        """Through curl, so that what is in the bucket is not taken on our own word."""
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        unsigned = ["-Hx-amz-content-sha256:UNSIGNED-PAYLOAD", "--noproxy", "*", "--max-time", "30"]
        words = [*self.network.enter, "curl", "-sf", *signing, *unsigned, *flags]
        done = subprocess.run([*words, f"{ENDPOINT}/{path}"], stdout=subprocess.PIPE, check=False)
        return done.stdout if done.returncode == 0 else None

    def lines(self, name):
        return [json.loads(line) for line in self.call(f"lab/{name}").splitlines()]


@pytest.fixture(scope="module")
def server(lasting_namespace, tmp_path_factory):
    network = lasting_namespace("--net")
    network.run("ip link set lo up")
    server = Server(network, tmp_path_factory.mktemp("server"))
    yield server
    server.stop(signal.SIGKILL)


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY") or "AWS_" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    for name in ["XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HOME"]:
        monkeypatch.setenv(name, str(tmp_path / name))

    def run(*words, status=0, env=None, **flags):
        words = [*server.network.enter, *programs.command(*words, **flags)]
        env = {name: value for name, value in (os.environ | (env or {})).items() if value}
        done = subprocess.run(
            words, capture_output=True, text=True, env=env, timeout=300, check=False
        )
        assert done.returncode == status, done.stderr
        assert SECRET not in done.stderr and KEY not in done.stderr
        return done.stdout + done.stderr

    return run


def test_a_job_outlives_a_restart_of_the_server_and_resumes_on_another_machine(
    server, run, tmp_path
):
    recipe = small_recipe(tmp_path, shards=4)
    text = {
        "input_file": programs.ROOT / "samples/sample.txt",
        "vocab_file": tmp_path / "vocab.txt",
    }
    sizes = {"max_seq_length": 32, "max_predictions_per_seq": 5, "shards": 4, "dupe_factor": 100}
    for place in ["s3://lab/分片", tmp_path / "copy"]:
        run("shard-tool", "create", **text, **sizes, output_dir=place)
    recipe["input_file"] = tmp_path / "copy"
    in_s3 = {"input_file": "s3://lab/分片", "output_dir": "s3://lab/job"}

    with LiveJob(tmp_path, recipe, server.network.enter) as job:
        # With a cache, the hosts would soon hold all of so small a corpus.
        uncached = [*server.network.enter, "sh", "-c", 'exec "$0" "$@" --cache_gib=0']
        for _ in range(2):
            job.add_host(prefix=uncached, metrics_listen="127.0.0.1:0")
        job.launch(**in_s3, save_checkpoints_steps=20)
        job.wait_for("an upload", lambda: "uploaded s3://lab/job/check" in job.log.read_text())
        (job.output_dir,) = (tmp_path / "XDG_STATE_HOME/coord/jobs").iterdir()
        assert json.loads(run("coord", "status", "s3://lab/job", "--json"))["state"] == "running"
        # This server checks the signatures of presigned URLs.
        (metrics,) = re.findall(r"metrics are at (\S+)", job.hosts[0].log.read_text())
        shown = programs.run([*server.network.enter, "curl", "-sf", "--noproxy", "*", metrics])
        assert re.search(r'direct_bytes_total{kind="blocks"} [1-9]', shown)
        server.stop(signal.SIGKILL)
        job.wait_for("the outage to be felt", lambda: "job waits for it" in job.log.read_text())
        server.start()
        stalled_at = job.last_step()["step"]
        job.wait_for("more steps", lambda: job.last_step()["step"] > stalled_at + 60)
        kept = [file.read_bytes() for file in job.output_dir.glob("*.*") if file.is_file()]
        assert "stopped at step" in run("coord", "stop", "s3://lab/job")
        assert job.coordinator.wait(120) == 0
        assert not job.output_dir.exists()
        for contents in [*kept, job.log.read_bytes()]:
            assert SECRET.encode() not in contents and KEY.encode() not in contents

        stopped_at = json.loads(run("coord", "status", "s3://lab/job", "--json"))["step"]
        flags = recipe | in_s3 | {"num_train_steps": stopped_at + 5}
        shown = run("coord", "launch", **flags, env={"XDG_STATE_HOME": str(tmp_path / "other")})
        assert shown.startswith("s3://lab/job/final\n") and f"checkpoint-{stopped_at}" in shown
        events = server.lines("job/events.jsonl")
        assert not [it for it in events if it["event"] in ("loss", "rewound", "failed")]
        for step in {it["step"] for it in events if it["event"] == "checkpoint"}:
            assert (
                json.loads(server.call(f"lab/job/checkpoint-{step}/checkpoint.json"))["step"]
                == step
            )
        job.output_dir = tmp_path
        (tmp_path / "metrics.jsonl").write_bytes(server.call("lab/job/metrics.jsonl"))
        assert len(whole_lines(tmp_path / "metrics.jsonl")) == stopped_at + 5
        job.check_same_run()


def test_a_job_goes_on_with_its_own_objects_and_evaluates_their_validation_split(
    server, run, tmp_path
):
    recipe = small_recipe(tmp_path, shards=4)
    shards = sorted(recipe["input_file"].glob("*.tfrecord"))

    def upload(shard, name):
        assert server.call(f"lab/splits/{name}.tfrecord", "-T", shards[shard]) is not None

    for shard, name in enumerate(["train-1", "train-2", "valid-1"]):
        upload(shard, name)
    flags = recipe | {"input_file": "s3://lab/splits/*", "output_dir": "s3://lab/split-job"}
    flags |= {"vocab_file": tmp_path / "vocab.txt"}
    shown = run("coord", "launch", **flags | {"num_train_steps": 1})
    assert "evaluating on validation" in shown and "in 2 shards" in shown
    upload(3, "train-0")
    shown = run("coord", "launch", **flags | {"num_train_steps": 2})
    assert "does not use s3://lab/splits/train-0" in shown and "resuming" in shown
    assert len(server.lines("split-job/evaluations.jsonl")) == 2
    upload(3, "train-2")
    assert "train-2.tfrecord has changed" in run("coord", "launch", **flags, status=2)


def test_large_files_long_listings_and_shards_without_a_manifest(server, run, tmp_path):
    recipe = small_recipe(tmp_path, shards=2) | {"num_train_steps": 2, "learning_rate": 0}
    # More than one page of a listing comes before the shards.
    server.call("lab/plain/_[1000-2100]", "-XPUT", "-dx")
    for index in range(2):
        shard = tmp_path / "shards" / f"shard-0000{index}.tfrecord"
        assert server.call(f"lab/plain/part-{index}", "-T", str(shard)) is not None
    # Its weights take two parts, and its optimizer three.
    recipe |= {"model_changes": '{"vocab_size": 70000}', "vocab_file": tmp_path / "vocab.txt"}
    run("coord", "launch", **recipe | {"output_dir": tmp_path / "local"})
    # As a launch that was killed would leave it.
    server.call("lab/big/checkpoint-1/model.safetensors?uploads=", "-XPOST")
    assert b"checkpoint-1" in server.call("lab?uploads=")
    run(
        "coord", "launch", **recipe | {"input_file": "s3://lab/pl*/*", "output_dir": "s3://lab/big"}
    )
    for name in ["final/model.safetensors", "checkpoint-2/optimizer.safetensors"]:
        assert server.call(f"lab/big/{name}") == (tmp_path / "local" / name).read_bytes()
    assert b"checkpoint-1" not in server.call("lab?uploads=")
    answers = [
        run("coord", "fill-mask", it, "a [MASK]") for it in ["s3://lab/big", tmp_path / "local"]
    ]
    assert answers[0] == answers[1]
    server.call("lab/t5/config.json", "-XPUT", "-Hcontent-type:text/plain", '-d{"model_type":"t5"}')
    server.call("lab/t5/pytorch_model.bin", "-XPUT", "-dx")
    assert 'model_type named "t5"' in run("coord", "fill-mask", "s3://lab/t5", "[MASK]", status=2)
    assert not list(tmp_path.rglob("pytorch_model.bin"))
    other = recipe | {"output_dir": "s3://lab/big", "seed": 1}
    assert "different job" in run("coord", "launch", **other, status=2)
    assert not list((tmp_path / "XDG_STATE_HOME/coord/jobs").iterdir())


def test_mistakes_are_refused_with_their_fixes(server, run, tmp_path):
    assert server.call("lab/text/a.txt", "-XPUT", "-dSome words.") is not None
    shard = programs.ROOT / "tests/fixtures/job-version-2/shards/shard-00000.tfrecord"
    for name in [shard.name, "_incomplete"]:
        server.call(f"lab/cut/{name}", "-T", str(shard))
    no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    profile = f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "HOME/.aws").mkdir(parents=True)
    (tmp_path / "HOME/.aws/credentials").write_text(profile)
    for url, env, words in [
        ("s3://lab/text", {}, "only shards are read"),
        ("s3://lab/text", no_keys | {"AWS_PROFILE": "lab"}, "only shards are read"),
        ("s3://lab/text", no_keys, "no credentials"),
        ("s3://lab/text", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "access is denied"),
        ("s3://lab/text", {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}, "Connection refused"),
        ("s3://lab/text", {"AWS_ENDPOINT_URL": f"http://{KEY}:{SECRET}@127.0.0.1"}, "no user"),
        ("s3://lab/text", no_keys | {"COORD_S3_INSTANCE_ROLE": "0"}, "no credentials"),
        ("s3://lab/cut", {}, "cut short"),
        ("s3://lab/absent", {}, "matches no shard"),
        ("s3://absent/x", {}, "no such bucket"),
    ]:
        flags = {"input_file": url, "output_dir": tmp_path / "job", "arch": "bert_tiny"}
        assert words in run("coord", "launch", **flags, env=env, status=2)
    assert "holds no job" in run("coord", "status", "s3://lab/text", status=2)
    text = programs.ROOT / "samples/sample.txt"
    taken = run("shard-tool", "split", text, shards=2, output_dir="s3://lab/text", status=2)
    assert "--overwrite" in taken
    run("shard-tool", "split", text, shards=2, output_dir="s3://lab/cut")
    assert server.call("lab/cut/_incomplete") is None and server.call(f"lab/cut/{shard.name}")
