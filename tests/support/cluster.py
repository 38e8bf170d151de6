"""Runs kubectl and other commands against the private cluster that GRADKEEL_CLUSTER names, for tests."""

import contextlib
import functools
import http.client
import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest

from support.jobs import ROOT, TIMEOUT, wait_for

CLUSTER = ROOT / "scripts/cluster"
API_SERVER = "10.96.0.1"  # on the cluster's own network

# A rank that starts faster than Python, and what a job needs to run it.
BUILT = {
    "trainer": {"volumeMounts": [{"name": "built", "mountPath": "/built"}]},
    "pod": {"volumes": [{"name": "built", "hostPath": {"path": str(ROOT / "build/release/tests")}}]},
}
ALL_REDUCE = "LD_LIBRARY_PATH=/gradkeel/tools/lib /built/allreduce_in_c"
GPU_ALL_REDUCE = "LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/gradkeel/tools/lib /built/allreduce_gpu_in_c"
ON_EACH_NODE = [{"node": "node-0", "cpuRanks": 1}, {"node": "node-1", "cpuRanks": 1}]


def skip_unless_a_cluster_can_run():
    check = subprocess.run([CLUSTER, "check"], capture_output=True, text=True)
    if check.returncode != 0:
        assert check.stdout, check.stderr
        problem = "cannot run a cluster:" if check.returncode == 1 else "could run a cluster, but"
        pytest.skip(f"this host {problem} {check.stdout.strip()}")


def in_cluster(*command, stdin=None, check=True):
    """The command's output, and its errors too if `check` is off."""
    result = subprocess.run(
        [CLUSTER, "exec", *map(str, command)],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=2 * TIMEOUT,
        cwd=ROOT,
    )
    assert result.returncode == 0 or not check, f"{command}:\n{result.stdout}{result.stderr}"
    return result.stdout if check else result.stdout + result.stderr


@functools.cache
def _state_folder_of(cluster_name):
    return Path(in_cluster("printenv", "KUBECONFIG").strip()).parent


def state_folder():
    """It holds the kubeconfig, the id of the cluster's first process, and a folder for each node."""
    return _state_folder_of(os.environ.get("GRADKEEL_CLUSTER"))


@contextlib.contextmanager
def on_the_clusters_network():
    """Moves this thread, and the processes that it starts, into the cluster's network. Yields the kubeconfig."""
    kubeconfig = state_folder() / "kubeconfig"
    pid = (kubeconfig.parent / "pid").read_text().strip()
    with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as theirs:
        os.setns(theirs)
        try:
            yield str(kubeconfig)
        finally:
            os.setns(ours)


def request(method, path):
    """The API server's answer. Tests poll with this, since kubectl in a loop would take a whole CPU from the pods."""
    folder = state_folder()
    token = (folder / "tokens.csv").read_text().partition(",")[0]
    tls = ssl.create_default_context(cafile=folder / "tls.crt")
    connection = http.client.HTTPSConnection(API_SERVER, timeout=TIMEOUT, context=tls)
    with on_the_clusters_network(), contextlib.closing(connection):
        connection.request(method, path, headers={"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        body = response.read()
    assert response.status == 200, f"{method} {path}: {body}"
    return json.loads(body)


class Namespace:
    def __init__(self, name):
        self.name = name

    def create(self):
        """Returns once Kubernetes has added what every pod needs. Until then a job would be reported as blocked."""
        self.kubectl("create", "namespace", self.name)
        wait_for(lambda: self.list("serviceaccounts") and self.list("configmaps"), "the namespace's service account")

    def kubectl(self, *arguments, **options):
        return in_cluster("kubectl", "--namespace", self.name, *arguments, **options)

    def apply(self, document, **options):
        return self.kubectl("apply", "-f", "-", stdin=json.dumps(document), **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def list(self, resource, query=""):
        return request("GET", f"/api/v1/namespaces/{self.name}/{resource}?{query}")["items"]

    def pods(self, name=None):
        """All, or those of one job."""
        return self.list("pods", f"labelSelector=gradkeel.io/job={name}" if name else "")

    def status(self, name="job"):
        """Empty until the operator has written one. Before that, the API server gives the CRD's default."""
        stored = request("GET", f"/apis/gradkeel.io/v1alpha1/namespaces/{self.name}/trainingjobs/{name}")
        return stored["status"] if "phase" in stored.get("status", {}) else {}

    def wait(self, condition, name="job"):
        self.kubectl("wait", f"--for=condition={condition}", f"trainingjob/{name}", f"--timeout={TIMEOUT}s")
        return self.status(name)

    def wait_for_pods_to_end(self):
        wait_for(
            lambda: all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in self.pods()), "the pods to end"
        )

    def wait_for_logs(self, selector, container="trainer"):
        """A kubelet refuses to give a container's log until it has noticed the start, which may be after the end."""

        def is_noticed(status):
            containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
            has_started = any(each["name"] == container and "waiting" not in each["state"] for each in containers)
            return has_started or status["phase"] in ("Succeeded", "Failed")

        wait_for(
            lambda: all(is_noticed(pod["status"]) for pod in self.list("pods", f"labelSelector={selector}")),
            f"the container {container} of the pods with {selector} to start",
        )

    def logs_with(self, selector, container="trainer"):
        self.wait_for_logs(selector, container)
        return self.kubectl("logs", "-l", selector, "-c", container, "--tail=-1")

    def logs(self, worker, container="trainer"):
        return self.logs_with(f"gradkeel.io/node-rank={worker}", container)

    def logs_of(self, name):
        """The trainers' logs of every attempt that still has pods, in order."""
        self.wait_for_logs(f"gradkeel.io/job={name}")
        return "".join(self.kubectl("logs", pod["metadata"]["name"], check=False) for pod in self.pods(name))

    def attempts(self, name):
        """The attempt of each of a job's pods."""
        return [pod["metadata"]["labels"]["gradkeel.io/attempt"] for pod in self.pods(name)]

    def events(self, name):
        return self.list("events", f"fieldSelector=involvedObject.name={name}")

    def warnings(self, name):
        return [(event["reason"], event["message"]) for event in self.events(name) if event["type"] == "Warning"]

    def warning(self, reason, name="job"):
        """Waits for the message of a job's latest warning with this reason. Events are written after the status."""
        return wait_for(lambda: dict(self.warnings(name)).get(reason), f"the event {reason} of {name}")


SYSTEM = Namespace("gradkeel-system")


def lease_holder():
    """The leading operator's identity, which begins with its pod's name and "_". Empty if none leads."""
    lease = request("GET", f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM.name}/leases/gradkeel-operator")
    return lease["spec"].get("holderIdentity", "")
