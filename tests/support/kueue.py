"""A stand-in for Kueue's pod integration, with one queue, against a real API server.

It follows Kueue's source at commit ff69552e (pkg/controller/jobs/pod, pkg/controller/jobframework and pkg/dra), and
knows nothing of gradkeel. Its workloads live in memory. The webhook runs on threads of its own; the rest happens
when a test calls a Queue. `support.real_kueue` offers the same with Kueue itself.
"""

import base64
import collections
import contextlib
import dataclasses
import json
import ssl
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support.api_server import ApiServer, pods_in
from support.kubelets import has_ended
from support.scripted_api import make_certificate

NAME = "gpus"  # of the queue
QUEUE = "kueue.x-k8s.io/queue-name"
GROUP = "kueue.x-k8s.io/pod-group-name"
MAX_SECONDS = "kueue.x-k8s.io/max-exec-time-seconds"
GATE = {"name": "kueue.x-k8s.io/admission"}
FINALIZER = "kueue.x-k8s.io/managed"
MAX_ROLES = 18
# The reason and the message of a workload's condition Evicted.
DEACTIVATED = ("Deactivated", "The workload is deactivated")
OUT_OF_TIME = (
    "DeactivatedDueToMaximumExecutionTimeExceeded",
    "The workload is deactivated due to exceeding the maximum execution time",
)
PREEMPTED = ("Preempted", "Preempted to accommodate a workload")


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        pod = review["request"]["object"]
        response = {"uid": review.pop("request")["uid"], "allowed": True}
        if QUEUE in pod["metadata"].get("labels", {}):
            gates = [*pod["spec"].get("schedulingGates", []), GATE]
            patch = [
                {"op": "add", "path": "/spec/schedulingGates", "value": gates},
                {"op": "add", "path": "/metadata/finalizers", "value": [FINALIZER]},
            ]
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({**review, "response": response}).encode())

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def installed(api: ApiServer) -> Iterator[None]:
    """Gates every new pod that has the queue label."""
    certificate, key = make_certificate(api.folder, "kueue")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        authority = base64.b64encode(certificate.read_bytes()).decode()
        hook = {
            "name": "mpod.kb.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}/", "caBundle": authority},
            "objectSelector": {"matchExpressions": [{"key": QUEUE, "operator": "Exists"}]},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        }
        hooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
        api("POST", hooks, {"metadata": {"name": "kueue"}, "webhooks": [hook]})
        try:
            yield
        finally:
            server.shutdown()


def role_of(pod: dict) -> str:
    spec = pod["spec"]
    containers = spec.get("initContainers", []) + spec["containers"]
    shape = [(each["resources"].get("requests"), each.get("ports")) for each in containers]
    fields = ("nodeSelector", "affinity", "tolerations", "runtimeClassName", "priority", "resourceClaims")
    return json.dumps([shape, *map(spec.get, fields)], sort_keys=True)


def group_of(pods: list[dict]) -> str:
    return pods[0]["metadata"]["labels"][GROUP]


def is_gated(pod: dict) -> bool:
    return GATE in pod["spec"].get("schedulingGates", [])


class Size(NamedTuple):
    """What Kueue has counted for an admitted workload."""

    gpus: int
    roles: int
    max_seconds: int | None


@dataclasses.dataclass
class Workload:
    roles: collections.Counter[str]
    gpus: int
    max_seconds: int | None
    admitted_at: float | None = None
    is_evicted: bool = False


class Queue:
    """It admits nothing until it is opened."""

    def __init__(self, api: ApiServer, namespace: str) -> None:
        self.api, self.namespace, self.quota = api, namespace, -1
        self.workloads: dict[str, Workload] = {}

    def open(self, gpus: int) -> None:
        self.quota = gpus

    def size_of(self, pods: list[dict]) -> Size:
        workload = self.workloads[group_of(pods)]
        return Size(workload.gpus, len(workload.roles), workload.max_seconds)

    def preempt(self, pods: list[dict]) -> None:
        self.evict(group_of(pods), *PREEMPTED)

    def deactivate(self, pods: list[dict]) -> None:
        self.evict(group_of(pods), *DEACTIVATED)

    def let_time_pass(self, pods: list[dict], seconds: int) -> None:
        self.workloads[group_of(pods)].admitted_at -= seconds

    def groups(self) -> dict[str, list[dict]]:
        groups = collections.defaultdict(list)
        for pod in self.api("GET", f"{pods_in(self.namespace)}?labelSelector={QUEUE}")["items"]:
            if FINALIZER in pod["metadata"].get("finalizers", []):
                groups[pod["metadata"]["labels"].get(GROUP, pod["metadata"]["name"])].append(pod)
        return groups

    def change(self, method: str, pod: dict, body: dict | None = None, part: str = "") -> None:
        status, answer = self.api.request(method, f"{pods_in(self.namespace)}/{pod['metadata']['name']}{part}", body)
        assert status < 300 or status == 404, answer

    def gpus_of(self, pod: dict) -> int:
        """Fails the test where Kueue would never admit the pod."""
        containers = pod["spec"]["containers"]
        gpus = sum(int(each["resources"].get("requests", {}).get("nvidia.com/gpu", 0)) for each in containers)
        for claim in pod["spec"].get("resourceClaims", []):
            assert "resourceClaimName" not in claim, "Kueue supports only claim templates"
            templates = f"/apis/resource.k8s.io/v1/namespaces/{self.namespace}/resourceclaimtemplates"
            template = self.api("GET", f"{templates}/{claim['resourceClaimTemplateName']}")
            for request in template["spec"]["spec"]["devices"]["requests"]:
                assert request.get("exactly", {}).get("allocationMode") == "ExactCount", "Kueue cannot count this"
                gpus += request["exactly"]["count"]
        return gpus

    def reconcile(self) -> None:
        groups = self.groups()
        self.workloads = {name: workload for name, workload in self.workloads.items() if name in groups}
        for name, pods in groups.items():
            # A pod that is deleted before it has a node can never run.
            active = [
                pod
                for pod in pods
                if not has_ended(pod) and (pod["spec"].get("nodeName") or "deletionTimestamp" not in pod["metadata"])
            ]
            if active:
                self.follow(name, active)
                continue
            for pod in pods:
                self.change("PATCH", pod, {"metadata": {"finalizers": None}})

    def follow(self, name: str, pods: list[dict]) -> None:
        metadata = pods[0]["metadata"]
        limits = {pod["metadata"]["labels"].get(MAX_SECONDS) for pod in pods}
        assert len(limits) == 1, "Kueue would delete the workload"
        if name not in self.workloads:
            if len(pods) < int(metadata["annotations"].get("kueue.x-k8s.io/pod-group-total-count", 1)):
                return
            roles, limit = collections.Counter(map(role_of, pods)), limits.pop()
            assert len(roles) <= MAX_ROLES
            self.workloads[name] = Workload(roles, sum(map(self.gpus_of, pods)), int(limit) if limit else None)
        workload = self.workloads[name]
        used = sum(each.gpus for each in self.workloads.values() if each.admitted_at)
        if not workload.admitted_at and used + workload.gpus <= self.quota:
            workload.admitted_at = time.monotonic()
        if not workload.admitted_at or workload.is_evicted:
            return
        for pod in filter(is_gated, pods):
            if role_of(pod) in workload.roles:
                gates = [gate for gate in pod["spec"]["schedulingGates"] if gate != GATE]
                self.change("PATCH", pod, {"spec": {"schedulingGates": gates}})
        if workload.max_seconds and time.monotonic() > workload.admitted_at + workload.max_seconds:
            self.evict(name, *OUT_OF_TIME)

    def evict(self, name: str, reason: str, message: str) -> None:
        self.workloads[name].is_evicted = True
        for pod in self.groups()[name]:
            if is_gated(pod) or has_ended(pod) or "deletionTimestamp" in pod["metadata"]:
                continue
            condition = {"type": "TerminationTarget", "status": "True", "reason": f"WorkloadEvictedDueTo{reason}"}
            conditions = [*pod["status"].get("conditions", []), {**condition, "message": message}]
            self.change("PATCH", pod, {"status": {"conditions": conditions}}, "/status")
            self.change("DELETE", pod)
            regarding = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
            event = {
                "metadata": {"generateName": "kueue-"},
                "eventTime": time.strftime("%FT%T.000000Z", time.gmtime()),
                "reportingController": "kueue",
                "reportingInstance": "kueue",
                "type": "Normal",
                "reason": "Stopped",
                "action": "Stopped",
                "note": message,
                "regarding": regarding,
            }
            self.api("POST", f"/apis/events.k8s.io/v1/namespaces/{self.namespace}/events", event)
