"""GPU jobs on the private cluster, and the records that its simulated machines keep of their GPUs' use."""

import contextlib
import functools
import json
import re

import machine
from support.cluster import SYSTEM, in_cluster, lease_holder, state_folder
from support.jobs import ROOT, TIMEOUT, job, shell, wait_for

NODES = ("node-0", "node-1")


@functools.cache
def machine_of(node):
    return state_folder() / node / "gpus"


def gpus(node, *indices):
    return [machine.read(machine_of(node))[index] for index in indices]


def uuids(node, *indices):
    return [gpu.uuid for gpu in gpus(node, *indices)]


def records():
    return {node: machine.records(machine_of(node)) for node in NODES}


def records_since(before, kind):
    return [each for node, now in records().items() for each in now[len(before[node]) :] if each["kind"] == kind]


class GpuJobs:
    """Jobs whose ranks run a script, and then hold their GPUs until the test lets them finish."""

    def __init__(self, namespace, folder):
        self.namespace, self.folder = namespace, folder

    def apply(self, workers, script="true", name="job", others=(), pod=None, trainer=None, **spec):
        paths = {"finish": self.folder, "built": ROOT / "build/release/tests"}
        document = job(
            shell(f"{script} && echo done && until [ -e /finish/{name} ]; do sleep 0.3; done"),
            name=name,
            workers=workers,
            trainer={"volumeMounts": [{"name": name, "mountPath": f"/{name}", "readOnly": True} for name in paths]},
            pod={"volumes": [{"name": name, "hostPath": {"path": str(path)}} for name, path in paths.items()]},
            **spec,
        )
        document["spec"]["template"]["spec"].update(pod or {})
        document["spec"]["template"]["spec"]["containers"][0].update(trainer or {})
        document["spec"]["template"]["spec"]["containers"] += others
        self.namespace.apply(document)

    def wait_until(self, condition, name="job"):
        def check():
            status = self.namespace.status(name)
            assert status.get("phase") != "Failed", status["message"]
            return status if status and condition(status) else None

        return wait_for(check, f"the status of {name}")

    def running(self, name="job"):
        """Its status, once every rank runs and has a UUID."""
        return self.wait_until(
            lambda status: status["phase"] == "Running" and all("uuid" in rank for rank in status["ranks"]), name
        )

    def waiting(self, text, name="job"):
        status = self.wait_until(lambda status: text in status["message"], name)
        assert status["phase"] == "Pending"
        return status

    def finish(self, name="job"):
        (self.folder / name).touch()
        return self.wait_until(lambda status: status["phase"] == "Succeeded", name)

    def output(self, name="job"):
        """The first line of each rank, in rank order."""
        text = self.namespace.logs_with(f"gradkeel.io/job={name}")
        lines = {int(rank): line for rank, line in reversed(re.findall(r"^\[rank (\d+)\] (.*)$", text, re.M))}
        return [line for _, line in sorted(lines.items())]

    def pods(self, name):
        return self.namespace.pods(name)

    def claimed(self):
        """The pool and the name of the devices in each claim that has any."""
        statuses = (claim["status"] for claim in self.namespace.get("resourceclaims")["items"])
        return [
            {(result["pool"], result["device"]) for result in status["allocation"]["devices"]["results"]}
            for status in statuses
            if "allocation" in status
        ]


def places(status):
    return [(rank["node"], rank.get("gpu"), rank["uuid"]) for rank in status["ranks"]]


def places_of(node, *indices):
    return [(node, gpu.index, gpu.uuid) for gpu in gpus(node, *indices)]


def replace_operator(*command):
    """Runs a command that replaces the operator's pod, and waits for the new one to lead."""
    old = [pod["metadata"]["name"] for pod in SYSTEM.pods()]
    in_cluster(*command)
    SYSTEM.kubectl("wait", "--for=delete", "pod", *old, f"--timeout={TIMEOUT}s")

    def leads():
        holder = lease_holder()
        return holder and holder.split("_")[0] not in old

    wait_for(leads, "the new operator")


def restart_operator():
    replace_operator("kubectl", "-n", SYSTEM.name, "delete", "pods", "--all")


def set_allocation(value):
    chart = ROOT / "charts/gradkeel"
    replace_operator("helm", "upgrade", "gradkeel", chart, "-n", SYSTEM.name, f"--set=gpuAllocation={value}")


@contextlib.contextmanager
def changed(kind, name, change):
    """Changes the spec of a cluster-wide object for a while."""

    def put(path, value):
        SYSTEM.kubectl(
            "patch", kind, name, "--type=json", "-p", json.dumps([{"op": "add", "path": path, "value": value}])
        )

    original, copy = (SYSTEM.get(kind, name, "--show-managed-fields") for _ in range(2))
    change(copy["spec"])
    put("/spec", copy["spec"])
    try:
        yield
    finally:
        put("/spec", original["spec"])
        # Otherwise Helm would find that its fields are now somebody else's.
        put("/metadata/managedFields", original["metadata"]["managedFields"])
