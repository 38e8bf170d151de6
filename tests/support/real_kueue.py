"""Kueue itself, built from the checkout that $KUEUE_SOURCE names, as a plain process beside a real API server.

`Queue` has the methods of the stand-in's, in `support.kueue`, so the same tests run against either.
"""

import base64
import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import yaml

from support.api_server import CRDS, ApiServer, free_ports, process
from support.jobs import ROOT, extra, wait_for, write
from support.kueue import NAME, Size, group_of
from support.scripted_api import make_certificate

API = "/apis/kueue.x-k8s.io/v1beta2"
DRA_GPUS = "dra-gpus"  # what its quotas call the devices of NVIDIA's class
PODS = 100  # in an open queue's quota
# Its metrics certificate must lie under /etc, so it gets an /etc of its own.
WITH_CERTIFICATE = """mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics && ln -s "$0" /etc/kueue/metrics/certs &&
    exec "$@" """


def build(source: Path) -> Path:
    """Kueue's repository holds all its dependencies, so this downloads nothing but Go."""
    program = ROOT / "build/kueue/manager"
    settings = {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOCACHE": str(program.parent / "cache")}
    command = [extra("go", "go"), "build", "-mod=vendor", "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"]
    subprocess.run([*command, "-o", program, "./cmd/kueue"], cwd=source, env=os.environ | settings, check=True)
    return program


def add_crds(api: ApiServer, source: Path) -> None:
    """With only the stored version, so that nothing needs converting."""
    for path in (source / "config/components/crd/bases").iterdir():
        crd = yaml.load(path.read_text(), yaml.CSafeLoader)
        (version,) = crd["spec"]["versions"] = [each for each in crd["spec"]["versions"] if each["storage"]]
        api("POST", CRDS, crd)
        served = f"/apis/kueue.x-k8s.io/{version['name']}/{crd['spec']['names']['plural']}"
        wait_for(lambda served=served: api.serves(served), served)


def add_webhooks(api: ApiServer, source: Path, port: int, certificate: Path) -> None:
    authority = base64.b64encode(certificate.read_bytes()).decode()
    for each in yaml.safe_load_all((source / "config/components/webhook/manifests.yaml").read_text()):
        each["webhooks"] = [hook for hook in each["webhooks"] if hook["name"][1:] in ("pod.kb.io", "workload.kb.io")]
        for hook in each["webhooks"]:
            url = f"https://127.0.0.1:{port}{hook['clientConfig']['service']['path']}"
            hook["clientConfig"] = {"url": url, "caBundle": authority}
        api("POST", f"/apis/admissionregistration.k8s.io/v1/{each['kind'].lower()}s", each)


@contextlib.contextmanager
def installed(api: ApiServer) -> Iterator[None]:
    source = Path(os.environ["KUEUE_SOURCE"]).resolve()
    program = build(source)
    folder = api.folder / "kueue"
    folder.mkdir()
    certificate, _ = make_certificate(folder, "tls")
    (port,) = free_ports(1)
    config = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": "127.0.0.1:0"},
        "leaderElection": {"leaderElect": False},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": port, "certDir": str(folder)},
        "internalCertManagement": {"enable": False},
        "integrations": {"frameworks": ["pod"]},
        "featureGates": {"VisibilityOnDemand": False},
        "resources": {"deviceClassMappings": [{"name": DRA_GPUS, "deviceClassNames": ["gpu.nvidia.com"]}]},
    }
    add_crds(api, source)
    add_webhooks(api, source, port, certificate)
    api("POST", f"{API}/resourceflavors", document("ResourceFlavor", "any", {}))
    flags = "--config", write(folder, config), "--kubeconfig", api.kubeconfig("default")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", WITH_CERTIFICATE, folder, program, *flags]
    with process(command, api.folder / "kueue.log") as child:
        probe = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "main", "image": "any"}]}}
        path = "/api/v1/namespaces/default/pods?dryRun=All"
        wait_for(lambda: child.poll() is not None or api.request("POST", path, probe)[0] < 300, "Kueue's webhooks")
        assert child.poll() is None, (api.folder / "kueue.log").read_text()
        yield


def document(kind: str, name: str, spec: dict) -> dict:
    return {"apiVersion": API.removeprefix("/apis/"), "kind": kind, "metadata": {"name": name}, "spec": spec}


def quotas(gpus: int, pods: int) -> list[dict]:
    amounts = {"pods": pods, "cpu": 1000, "memory": "1Ti", "nvidia.com/gpu": gpus, DRA_GPUS: gpus}
    resources = [{"name": name, "nominalQuota": amount} for name, amount in amounts.items()]
    return [{"coveredResources": list(amounts), "flavors": [{"name": "any", "resources": resources}]}]


class Queue:
    def __init__(self, api: ApiServer, namespace: str) -> None:
        self.api, self.namespace = api, namespace
        self.workloads = f"{API}/namespaces/{namespace}/workloads"
        spec = {
            "namespaceSelector": {},
            "preemption": {"withinClusterQueue": "LowerPriority"},
            "resourceGroups": quotas(gpus=0, pods=0),
        }
        api("POST", f"{API}/clusterqueues", document("ClusterQueue", namespace, spec))
        local = document("LocalQueue", NAME, {"clusterQueue": namespace})
        api("POST", f"{API}/namespaces/{namespace}/localqueues", local)

    def open(self, gpus: int) -> None:
        self.api("PATCH", f"{API}/clusterqueues/{self.namespace}", {"spec": {"resourceGroups": quotas(gpus, PODS)}})

    def reconcile(self) -> None:
        """Kueue does that by itself."""

    def path_of(self, pods: list[dict]) -> str:
        return f"{self.workloads}/{group_of(pods)}"

    def size_of(self, pods: list[dict]) -> Size:
        workload = self.api("GET", self.path_of(pods))
        usages = [each["resourceUsage"] for each in workload["status"]["admission"]["podSetAssignments"]]
        gpus = sum(int(usage.get(name, 0)) for usage in usages for name in ("nvidia.com/gpu", DRA_GPUS))
        return Size(gpus, len(usages), workload["spec"].get("maximumExecutionTimeSeconds"))

    def preempt(self, pods: list[dict]) -> None:
        """For a workload that takes all of the queue's pods, and goes once the victim has been evicted."""
        container = {"name": "main", "image": "any", "resources": {"requests": {"cpu": "1"}}}
        spec = {
            "queueName": NAME,
            "priority": 1000,
            "priorityClassRef": {"group": "kueue.x-k8s.io", "kind": "WorkloadPriorityClass", "name": "urgent"},
            "podSets": [{"name": "main", "count": PODS, "template": {"spec": {"containers": [container]}}}],
        }
        urgent = document("WorkloadPriorityClass", "urgent", {}) | {"value": 1000}
        self.api.request("POST", f"{API}/workloadpriorityclasses", urgent)
        self.api("POST", self.workloads, document("Workload", "urgent", spec))
        victim = f"/api/v1/namespaces/{self.namespace}/pods/{pods[0]['metadata']['name']}"
        wait_for(lambda: "deletionTimestamp" in self.api("GET", victim)["metadata"], "Kueue to preempt")
        self.api("DELETE", f"{self.workloads}/urgent")

    def deactivate(self, pods: list[dict]) -> None:
        self.api("PATCH", self.path_of(pods), {"spec": {"active": False}})

    def let_time_pass(self, pods: list[dict], seconds: int) -> None:
        self.api("PATCH", f"{self.path_of(pods)}/status", {"status": {"accumulatedPastExecutionTimeSeconds": seconds}})
