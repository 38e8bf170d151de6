"""The CRD, the chart and the operator's own deployment, against the real API server."""

import importlib.util
import json
import re
import shutil
import struct
import subprocess
import tarfile

import pytest

from support.bad_jobs import BAD_JOBS, BAD_ON_A_CLUSTER
from support.cluster import CLUSTER, SYSTEM, Namespace, in_cluster, lease_holder
from support.jobs import ROOT, TIMEOUT, job, shell, wait_for

NOWHERE = [{"cpuRanks": 1, "node": "no-such-node"}]


# test_crd.py sends all of them to a real API server, without kubectl.
OTHER_BAD_JOBS = [pytest.param(*each.values, id=each.id, marks=pytest.mark.slow) for each in BAD_JOBS[3:]]


@pytest.mark.parametrize(("document", "path", "remedy"), [*BAD_JOBS[:3], *OTHER_BAD_JOBS, *BAD_ON_A_CLUSTER])
def test_a_bad_job_is_refused_at_apply_with_its_path_and_remedy(cluster, document, path, remedy):
    output = Namespace("default").apply(document, check=False)
    assert "created" not in output
    assert path in output
    assert remedy in output


def test_bad_jobs_fail_with_their_cause_and_others_are_served(namespace):
    namespace.apply(job(shell("cd /tmp && torchrun train.py"), name="launcher"))
    namespace.apply(job(["true"], name="bad-pod", trainer={"volumeMounts": [{"name": "none", "mountPath": "/x"}]}))
    namespace.apply(job(["true"], name="bad-type", workers=NOWHERE, pod={"affinity": "text"}))
    namespace.apply(job(["true"], name="blocked", pod={"serviceAccountName": "late"}))
    namespace.apply(job(["true"], name="unplaceable", workers=NOWHERE))
    namespace.apply(job(["no-such-program"], [1], name="no-program", backoffLimit=0))
    namespace.apply(job(["true"], [1], name="good"))
    namespace.wait("Succeeded", "good")
    assert "launch: perPod" in namespace.wait("Failed", "launcher")["message"]
    assert 'Not found: "none"' in namespace.wait("Failed", "bad-pod")["message"]
    assert "spec.template" in namespace.wait("Failed", "bad-type")["message"]
    assert 'cannot run "no-such-program"' in namespace.wait("Failed", "no-program")["message"]
    wait_for(lambda: "Unschedulable" in namespace.status("unplaceable").get("message", ""), "the scheduler's reason")
    wait_for(lambda: 'serviceaccount "late" not found' in namespace.status("blocked").get("message", ""), "the refusal")
    namespace.kubectl("create", "serviceaccount", "late")
    namespace.wait("Succeeded", "blocked")


def test_a_pod_that_it_did_not_make_is_never_adopted(namespace):
    namespace.apply(job(["true"], [1], pod={"serviceAccountName": "late"}))
    name = wait_for(namespace.status, "a status")["masterAddr"].split(".")[0]
    namespace.kubectl("run", name, "--image=none", "--labels=gradkeel.io/job=job")
    namespace.kubectl("create", "serviceaccount", "late")
    wait_for(lambda: "already exists" in namespace.status()["message"], "the clash to be reported")
    assert "ownerReferences" not in namespace.pods()[0]["metadata"]


@pytest.mark.parametrize(
    "request_",
    [
        "get secrets",
        "list secrets",
        "watch secrets",
        "create pods --subresource=exec",
        "update trainingjobs",
        "get nodes",
        "update resourceclaims",
        "create resourceslices",
    ],
)
def test_the_operator_has_no_rights_to_spare(cluster, request_):
    user = "--as=system:serviceaccount:gradkeel-system:gradkeel-operator"
    assert SYSTEM.kubectl("auth", "can-i", *request_.split(), user, check=False).startswith("no")


def test_an_upgrade_changes_the_crd_and_leaves_a_running_job_alone(namespace, tmp_path):
    namespace.apply(job(shell("while [ ! -e /tmp/done ]; do sleep 0.1; done"), [1]))
    pod = namespace.wait("Running")["ranks"][0]["pod"]
    version = namespace.get("tj", "job")["metadata"]["resourceVersion"]
    old_operators = [pod["metadata"]["name"] for pod in SYSTEM.pods()]

    crd = shutil.copytree(ROOT / "charts/gradkeel", tmp_path / "chart") / "templates/crd.yaml"
    crd.write_text(crd.read_text().replace("A distributed training job", "An upgraded job"))
    in_cluster(
        "helm", "upgrade", "gradkeel", tmp_path / "chart", "-n", SYSTEM.name, "--set=operator.logLevel=debug", "--wait"
    )
    assert "An upgraded job" in namespace.kubectl("get", "crd", "trainingjobs.gradkeel.io", "-o", "yaml")
    SYSTEM.kubectl("wait", "--for=delete", "pod", *old_operators, f"--timeout={TIMEOUT}s")

    namespace.apply(job(["true"], [1], name="next"))
    namespace.wait("Succeeded", "next")
    assert namespace.get("tj", "job")["metadata"]["resourceVersion"] == version, (
        "nothing changed, so nothing is written"
    )
    namespace.kubectl("exec", pod, "--", "touch", "/tmp/done")
    namespace.wait("Succeeded")


def test_an_operator_with_a_kubeconfig_stands_by_and_then_takes_over(namespace, tmp_path):
    config = json.loads(in_cluster("kubectl", "config", "view", "--raw", "-o", "json"))
    config["contexts"][0]["context"]["namespace"] = SYSTEM.name
    (tmp_path / "config").write_text(json.dumps(config))
    wait_for(lambda: lease_holder().split("_")[0] in [pod["metadata"]["name"] for pod in SYSTEM.pods()], "a leader")
    in_pod = lease_holder()
    command = [
        CLUSTER,
        "exec",
        "gradkeel-operator",
        "--kubeconfig",
        tmp_path / "config",
        "--sidecar-image",
        "gradkeel-sidecar:dev",
    ]
    with subprocess.Popen([*command, "--host", "127.0.0.1"]) as outside:
        try:
            ready = "import urllib.request as u; print(u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8080/readyz').status)"
            wait_for(lambda: in_cluster("python", "-c", ready, check=False) == "200\n", "it to stand by")
            assert lease_holder() == in_pod
            SYSTEM.kubectl("scale", "deployment", "gradkeel-operator", "--replicas=0")
            wait_for(lambda: lease_holder() not in ("", in_pod), "it to lead")
            namespace.apply(job(["true"], [1]))
            namespace.wait("Succeeded")
        finally:
            outside.terminate()
            SYSTEM.kubectl("scale", "deployment", "gradkeel-operator", "--replicas=2")
    SYSTEM.kubectl("rollout", "status", "deployment", "gradkeel-operator")


@pytest.mark.parametrize(("image", "programs"), [("operator", ["operator"]), ("sidecar", ["launcher", "sidecar"])])
def test_images_hold_only_their_own_programs_and_run_as_non_root(cluster, image, programs):
    with tarfile.open(ROOT / f"build/images/{image}.tar") as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        assert json.load(archive.extractfile(manifest["Config"]))["config"]["User"] == "65532:65532"
        names = []
        for layer in manifest["Layers"]:
            with tarfile.open(fileobj=archive.extractfile(layer)) as files:
                names += [each.name for each in files if each.isfile()]
    assert sorted(name for name in names if "bin/" in name) == [
        f"opt/gradkeel/bin/gradkeel-{each}" for each in programs
    ]
    assert all(name.startswith(("opt/gradkeel/", "lib64/", "etc/nsswitch.conf", "etc/ld.so.")) for name in names)


def test_the_example_images_cached_bytecode_is_valid(cluster):
    """Otherwise each new container would compile PyTorch again."""
    with tarfile.open(ROOT / "build/images/example.tar") as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        with tarfile.open(fileobj=archive.extractfile(manifest["Layers"][0])) as files:
            members = {each.name: each for each in files}
            sources = [each for name, each in members.items() if re.search(r"/torch/(nn|optim)/.*\.py$", name)]
            assert sources
            for source in sources:
                header = files.extractfile(members[importlib.util.cache_from_source(source.name)]).read(16)
                _, hashed, time, _ = struct.unpack("<4I", header)
                assert hashed or time == source.mtime, source.name


def test_the_sidecar_image_has_nccl_and_verbs_with_every_provider(cluster, tmp_path):
    with tarfile.open(ROOT / "build/images/sidecar.tar") as archive:
        (manifest,) = json.load(archive.extractfile("manifest.json"))
        with tarfile.open(fileobj=archive.extractfile(manifest["Layers"][0])) as files:
            files.extractall(tmp_path, filter="data")
    lib = "opt/gradkeel/lib"
    assert f"/{lib}/libibverbs/drivers\0".encode() in (tmp_path / lib / "libibverbs.so.1").read_bytes()
    providers = [path.relative_to(tmp_path) for path in (tmp_path / lib).glob("libibverbs/*.so")]
    assert len(providers) == len(list((tmp_path / lib).glob("libibverbs/drivers/*"))) > 1
    for library in [f"{lib}/libnccl.so.2", *providers]:
        loader = ["/lib64/ld-linux-x86-64.so.2", "--library-path", f"/{lib}", "--list"]
        subprocess.run(["chroot", tmp_path, *loader, f"/{library}"], check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(tmp_path / "opt")
