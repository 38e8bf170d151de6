"""`helm upgrade` from the last release, built from its own sources, with that release's jobs in every phase."""

import os
import subprocess

import pytest

from support.cluster import (
    ALL_REDUCE,
    CLUSTER,
    GPU_ALL_REDUCE,
    SYSTEM,
    Namespace,
    in_cluster,
    skip_unless_a_cluster_can_run,
    state_folder,
)
from support.jobs import ROOT, TIMEOUT, job, shell, wait_for
from support.release import build_release

JOBS = Namespace("default")
ON_GPUS = [{"node": "node-0", "gpus": [2, 3]}]


@pytest.fixture
def release(monkeypatch):
    """Its checkout, with its cluster up."""
    skip_unless_a_cluster_can_run()
    monkeypatch.setenv("GRADKEEL_CLUSTER", f"upgrade-{os.getpid()}")
    old = build_release("allreduce_in_c", "allreduce_gpu_in_c").root
    subprocess.run([old / "scripts/cluster", "up", "--sim-gpus", "8"], check=True)
    yield old
    print(JOBS.kubectl("get", "trainingjobs,pods,events", "-o", "wide", check=False))
    print(SYSTEM.kubectl("logs", "deployment/gradkeel-operator", check=False))
    subprocess.run([CLUSTER, "down"], check=True)


def upgrade():
    """Gives the nodes this checkout's images under a new tag, and follows docs/install.md."""
    subprocess.run([ROOT / "scripts/images"], check=True)
    state = state_folder()
    for node in ("node-0", "node-1"):
        images = ("ctr", "-a", state / node / "containerd.sock", "-n", "k8s.io", "images")
        for name in ("operator", "sidecar"):
            image = f"docker.io/library/gradkeel-{name}"
            in_cluster(*images, "tag", f"{image}:dev", f"{image}:old")
            in_cluster(*images, "import", ROOT / f"build/images/{name}.tar")
            in_cluster(*images, "tag", f"{image}:dev", f"{image}:v2")
            in_cluster(*images, "tag", "--force", f"{image}:old", f"{image}:dev")
    old = [pod["metadata"]["name"] for pod in SYSTEM.pods()]
    options = ("-n", SYSTEM.name, "--reset-then-reuse-values", "--set", "tag=v2", "--wait")
    in_cluster("helm", "upgrade", "gradkeel", ROOT / "charts/gradkeel", *options)
    SYSTEM.kubectl("wait", "--for=delete", "pod", *old, f"--timeout={TIMEOUT}s")


def pods_of(name):
    return JOBS.get("pods", "-l", f"gradkeel.io/job={name}")["items"]


def sidecar_tags(name):
    pods = (pod for pod in pods_of(name) if pod["status"]["phase"] != "Failed")
    return {each["image"].split(":")[-1] for pod in pods for each in pod["spec"]["initContainers"]}


def test_jobs_of_the_last_release_carry_on(release, tmp_path):
    def apply(name, script, **spec):
        paths = {"start": tmp_path, "built": release / "build/release/tests"}
        mounts = {"volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in paths]}
        volumes = {"volumes": [{"name": name, "hostPath": {"path": str(path)}} for name, path in paths.items()]}
        document = job(shell(script), name=name, trainer=mounts, pod=volumes, **spec)
        JOBS.apply(document)
        return document

    def snapshot():
        return {name: ({pod["metadata"]["uid"] for pod in pods_of(name)}, JOBS.status(name)["phase"]) for name in files}

    wait = "until [ -e /start/now ]; do sleep 0.3; done"
    files = {
        "succeeded": apply("succeeded", ALL_REDUCE),
        "failed": apply("failed", "exit 3", ranks=[1]),
        "running": apply("running", f"{wait}; {ALL_REDUCE}"),
        "evicted": apply("evicted", f"{wait}; {ALL_REDUCE}"),
        "holder": apply("holder", f"{wait}; {GPU_ALL_REDUCE}", workers=ON_GPUS),
        "suspended": apply("suspended", ALL_REDUCE, suspend=True),
    }
    for name in files:
        JOBS.wait(name.capitalize() if name in ("succeeded", "failed", "suspended") else "Running", name)
    files["queued"] = apply("queued", GPU_ALL_REDUCE, workers=ON_GPUS)
    wait_for(lambda: "holder" in JOBS.status("queued").get("message", ""), "the queue")
    before = snapshot()
    stored = {name: JOBS.get("trainingjob", name)["spec"] for name in files}

    upgrade()
    apply("new", ALL_REDUCE)
    JOBS.wait("Succeeded", "new")
    assert sidecar_tags("new") == {"v2"}
    for name, document in files.items():
        JOBS.apply(document)
        # kubectl replaces a list whole, which drops the `replicas: 1` that the release's CRD filled in.
        expected = stored[name] | {"workers": document["spec"]["workers"]}
        assert expected.items() <= JOBS.get("trainingjob", name)["spec"].items()
    assert snapshot() == before

    JOBS.kubectl("delete", "pod", pods_of("evicted")[0]["metadata"]["name"], "--wait=false")
    wait_for(lambda: JOBS.attempts("evicted").count("1") == 2, "the restart")
    JOBS.kubectl("patch", "tj", "suspended", "--type=merge", "-p", '{"spec": {"suspend": false}}')
    (tmp_path / "now").touch()
    for name, tag in {"running": "dev", "holder": "dev", "evicted": "v2", "queued": "v2", "suspended": "v2"}.items():
        JOBS.wait("Succeeded", name)
        assert sidecar_tags(name) == {tag}
    for name in ("running", "evicted", "suspended"):
        assert JOBS.logs_of(name).count("sum 3 6") == 3
    assert JOBS.warnings("running") == JOBS.warnings("holder") == []
    assert [snapshot()[name] for name in ("succeeded", "failed")] == [before["succeeded"], before["failed"]]
