"""A real API server, scheduler and controllers for quotas and claims, which teams share.

The tests write what kubelets and autoscalers would.
"""

import contextlib
import time
import uuid

from support.api_server import api_server, jobs_in, pods_in, process
from support.gpu_cluster import DRA
from support.jobs import job, wait_for
from support.kubelets import has_ended

RUNNING = {"phase": "Running", "containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}


def ended(exit_code):
    state = {"terminated": {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed"}}
    return {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [{"name": "trainer", "state": state}]}


@contextlib.contextmanager
def shared_cluster(folder):
    with api_server(folder) as server, contextlib.ExitStack() as running:
        server("POST", f"{DRA}/deviceclasses", {"metadata": {"name": "gpu.nvidia.com"}, "spec": {}})
        flags = ["--kubeconfig", server.kubeconfig("default"), "--leader-elect=false", "--secure-port=0"]
        controllers = "--controllers=resourcequota,resource-claim-controller"
        for command in (["kube-scheduler"], ["kube-controller-manager", controllers]):
            running.enter_context(process([*command, *flags], folder / f"{command[0]}.log"))
        yield server


class TeamWithNodes:
    """A namespace with an operator and nodes of its own."""

    def __init__(self, api):
        self.api, self.name = api, api.add_namespace(f"team-{uuid.uuid4().hex[:8]}")
        self.core = f"/api/v1/namespaces/{self.name}"
        self.queue = None  # of Kueue's

    def operator(self, allocation="auto", **options):
        flags = f"--watch-namespace={self.name}", f"--gpu-allocation={allocation}", "--identity=only"
        return self.api.operator(self.name, *flags, **options)

    def add_node(self, kind, gpus=4):
        """Its GPUs are offered by `kind`: dra or devicePlugin."""
        name = f"{self.name}-{kind.lower()}"
        room = {"cpu": "99", "memory": "99Gi", "pods": "99", "nvidia.com/gpu": str(gpus * (kind != "dra"))}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        labels = {"team": self.name, "kind": kind}
        self.api("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
        self.api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
        if kind == "dra":
            devices = []
            for index in range(gpus):
                values = {"type": "gpu", "uuid": f"GPU-{uuid.uuid4()}", "pcieBusID": f"0000:0{index}:00.0"}
                attributes = {key: {"string": value} for key, value in values.items()}
                devices.append({"name": f"gpu-{index}", "attributes": attributes})
            pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": "gpu.nvidia.com", "nodeName": name, "pool": pool, "devices": devices}
            self.api("POST", f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})
        return name

    def add_quota(self, name, hard):
        path = f"{self.core}/resourcequotas"
        self.api("POST", path, {"metadata": {"name": name}, "spec": {"hard": hard}})
        wait_for(lambda: self.api("GET", f"{path}/{name}")["status"].get("used", {}).keys() == hard.keys(), "the quota")

    def apply(self, name="job", labels=None, nodes=None, pod=None, **spec):
        pod = {"nodeSelector": {"team": self.name, **(nodes or {})}, **(pod or {})}
        document = job(["true"], name=name, pod=pod, **{"workers": [{"gpuCount": 2, "replicas": 2}], **spec})
        document["metadata"]["labels"] = labels
        self.api("POST", jobs_in(self.name), document)

    def edit(self, name="job", **spec):
        self.api("PATCH", f"{jobs_in(self.name)}/{name}", {"spec": spec})

    def all_pods(self, name=None):
        return self.api("GET", f"{pods_in(self.name)}?labelSelector=gradkeel.io/job{f'={name}' if name else ''}")[
            "items"
        ]

    def end_pods(self):
        """As kubelets do with the pods that have been stopped or deleted."""
        for pod in self.all_pods():
            path, is_deleted = f"{pods_in(self.name)}/{pod['metadata']['name']}", "deletionTimestamp" in pod["metadata"]
            if (is_deleted or "activeDeadlineSeconds" in pod["spec"]) and not has_ended(pod):
                self.api.request("PATCH", f"{path}/status", {"status": {"phase": "Failed"}})
            if is_deleted:
                self.api.request("DELETE", f"{path}?gracePeriodSeconds=0")

    def until(self, condition, what):
        def check():
            self.end_pods()
            if self.queue:
                self.queue.reconcile()
            return condition()

        return wait_for(check, what)

    def status(self, name="job"):
        status = self.api("GET", f"{jobs_in(self.name)}/{name}").get("status", {})
        return {"message": "", "reason": status.get("conditions", [{}])[0].get("reason"), **status}

    def wait(self, name="job", says="", **fields):
        def check():
            status = self.status(name)
            return status if status.items() >= fields.items() and says in status["message"] else None

        return self.until(check, f"{name} to have {fields} and say {says!r}")

    def pods(self, name="job", count=2, scheduled=True, other_than=()):
        def check():
            old = {pod["metadata"]["uid"] for pod in other_than}
            pods = [pod for pod in self.all_pods(name) if pod["metadata"]["uid"] not in old]
            pods = [pod for pod in pods if ("nodeName" in pod["spec"]) == scheduled and not has_ended(pod)]
            return pods if len(pods) == count else None

        return self.until(check, f"{count} pods of {name}")

    def report(self, pods, status):
        for pod in pods:
            self.api("PATCH", f"{pods_in(self.name)}/{pod['metadata']['name']}/status", {"status": status})

    def start(self, name="job", **options):
        pods = self.pods(name, **options)
        self.report(pods, RUNNING)
        if "inPlace" in self.status(name):  # with no sidecars to meet, it is never Running
            self.until(lambda: all(pod.get("uid") for pod in self.status(name)["inPlace"]["pods"]), "the pods")
        else:
            self.wait(name, phase="Running")
        return pods

    def add_event(self, pod, kind, reason, message):
        now = time.strftime("%FT%TZ", time.gmtime())
        about = {"kind": "Pod", **{key: pod["metadata"][key] for key in ("name", "namespace", "uid")}}
        event = {"involvedObject": about, "type": kind, "reason": reason, "message": message, "lastTimestamp": now}
        self.api("POST", f"{self.core}/events", {"metadata": {"generateName": "event-"}, **event})

    def secret_of(self, pod):
        containers = pod["spec"]["initContainers"] + pod["spec"]["containers"]
        (variable,) = (each for one in containers for each in one.get("env", []) if each["name"] == "GRADKEEL_SECRET")
        return f"{self.core}/secrets/{variable['valueFrom']['secretKeyRef']['name']}"


@contextlib.contextmanager
def team_in(api):
    """Prints what a failed test needs at its end."""
    team = TeamWithNodes(api)
    yield team
    print((api.folder / "operator.log").read_text()[-3000:])
    for each in api("GET", jobs_in(team.name))["items"]:
        print(each.get("status"))
