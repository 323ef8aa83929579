"""The manifests and the Compose file against their schemas. No cluster or engine is asked."""

import base64
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import kubernetes_validate
import programs
import pytest
import yaml
from live_job import wait_until

DEPLOY = programs.ROOT / "deploy"
KUBERNETES = "1.33"


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """What `kubectl apply -k` would send."""
    folder = tmp_path_factory.mktemp("manifests")
    for manifest in (DEPLOY / "kubernetes").glob("*.yaml"):
        shutil.copy(manifest, folder)
    programs.run(programs.command("coord", "keys", folder / "keys"))
    return list(yaml.safe_load_all(programs.run(["kubectl", "kustomize", str(folder)])))


def only(objects, kind):
    (found,) = (it for it in objects if it["kind"] == kind)
    return found


def test_the_manifests_fit_the_schema_and_a_misspelt_one_does_not(objects):
    kinds = ["Job", "PersistentVolumeClaim", "Secret", "Secret", "Service", "StatefulSet"]
    assert sorted(it["kind"] for it in objects) == kinds
    for each in objects:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    misspelt = json.dumps(only(objects, "StatefulSet")).replace("livenessProbe", "livenesProbe")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(json.loads(misspelt), KUBERNETES, strict=True)


def test_the_manifests_fit_each_other(objects):
    service, workers = only(objects, "Service"), only(objects, "StatefulSet")["spec"]["template"]
    launch = only(objects, "Job")["spec"]["template"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= workers["metadata"]["labels"].items()
    assert f"--discover={service['metadata']['name']}" in launch["spec"]["containers"][0]["args"]
    (worker,) = workers["spec"]["containers"]
    for probe in ["readinessProbe", "livenessProbe"]:
        assert f"--health_listen=0.0.0.0:{worker[probe]['grpc']['port']}" in worker["command"]

    secrets = {it["metadata"]["name"]: it["data"] for it in objects if it["kind"] == "Secret"}
    for role, pod in [("worker", workers), ("coordinator", launch)]:
        (name,) = (it["secret"]["secretName"] for it in pod["spec"]["volumes"] if "secret" in it)
        assert set(secrets[name]) == {"ca.pem", f"{role}.pem", f"{role}.key"}
        assert b"PRIVATE KEY" in base64.b64decode(secrets[name][f"{role}.key"])


def outcome(job: dict[str, Any], status: int, *conditions: str) -> str:
    """As Kubernetes judges an ended pod: 0 is success, and otherwise the first rule that fits."""
    if status == 0:
        return "Succeeded"
    (container,) = job["spec"]["template"]["spec"]["containers"]
    for rule in job["spec"]["podFailurePolicy"]["rules"]:
        if codes := rule.get("onExitCodes"):
            assert (codes["containerName"], codes["operator"]) == (container["name"], "In")
            fits = status in codes["values"]
        else:
            fits = any(
                it["type"] in conditions and it["status"] == "True"
                for it in rule["onPodConditions"]
            )
        if fits:
            return str(rule["action"])
    return "Count"


def test_an_eviction_is_neither_success_nor_a_retry_and_a_refusal_ends_the_job(
    objects: list[dict[str, Any]], tmp_path: Path
) -> None:
    job = only(objects, "Job")
    shell = job["spec"]["template"]["spec"]["containers"][0]["command"]
    out = tmp_path / "out"
    flags = {"input_file": programs.ROOT / "samples/sample.txt", "output_dir": out}
    flags |= {"arch": "bert_tiny", "device": "cpu", "train_batch_size": 2, "max_seq_length": 32}
    launch = [*shell, *programs.command("coord", "launch", num_train_steps=1_000_000, **flags)]
    with subprocess.Popen(launch) as pod:
        try:
            metrics = out / "metrics.jsonl"
            wait_until("a step", lambda: metrics.exists() and metrics.stat().st_size)
        finally:
            wait_until("the pod's end", lambda: pod.terminate() or pod.poll() is not None)
    assert (out / f"checkpoint-{programs.read_metrics(out)[-1]['step']}").is_dir()
    assert outcome(job, pod.returncode, "DisruptionTarget") == "Ignore"
    assert outcome(job, pod.returncode) == "Ignore"
    assert outcome(job, 137, "DisruptionTarget") == "Ignore"

    def end_of(*words: str) -> str:
        return outcome(job, subprocess.run(words, check=False).returncode)

    assert end_of(*launch, "--input_file=missing.txt") == "FailJob"
    assert end_of(*shell, "false") == "Count"
    assert end_of(*shell, "true") == "Succeeded"


def test_compose_reads_its_file_and_the_launch_in_it_trains(tmp_path):
    words = ["docker-compose", "--file", str(DEPLOY / "compose.yaml"), "config", "--format=json"]
    services = json.loads(programs.run(words))["services"]
    program, *words = services["launch"]["command"]
    assert "--discover=worker" in words
    assert "worker" in services

    words = [it.replace("/data", str(programs.ROOT / "samples")) for it in words]
    with programs.Worker(tmp_path / "state") as worker:
        words.remove("--keys=/keys")
        here = worker.hosts_line.strip().replace(" port=", ":")
        flags = {"discover": here, "output_dir": tmp_path / "out", "num_train_steps": 2}
        programs.run(programs.command(program, *words, **flags))
    assert len(programs.read_metrics(tmp_path / "out")) == 2
