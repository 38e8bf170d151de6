"""A real API server, scheduler and controller for claims, with GPU nodes that are only objects.

`History` follows the cluster's jobs, pods and claims. `support.kubelets` makes the pods run.
"""

import contextlib
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.api_server import CRD, TOKEN, ApiServer, api_server, jobs_in, pods_in, process

ALLOCATIONS = ("dra", "devicePlugin", "direct")
DRA = "/apis/resource.k8s.io/v1"
DRIVER = "gpu.nvidia.com"
GPUS_PER_NODE = 8
NAMESPACE = "default"
JOBS, PODS, CLAIMS = jobs_in(NAMESPACE), pods_in(NAMESPACE), f"{DRA}/namespaces/{NAMESPACE}/resourceclaims"

Json = dict[str, Any]


def node_name(number: int) -> str:
    return f"node-{number}"


def add_node(api: ApiServer, number: int, allocation: str) -> None:
    """Its GPUs are offered in the way that `allocation` needs. Under dra, GPU number N is the device gpu-N."""
    name = node_name(number)
    room = {"cpu": "1000", "memory": "1000Gi", "pods": "1000"}
    if allocation == "devicePlugin":
        room["nvidia.com/gpu"] = str(GPUS_PER_NODE)
    labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.count": str(GPUS_PER_NODE)}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    api("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status})
    api("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})  # the API server taints each new node
    if allocation != "dra":
        return
    devices = []
    for index in range(GPUS_PER_NODE):
        uuid = f"GPU-{number:08x}-0000-0000-0000-{index:012x}"
        values = {"type": "gpu", "uuid": uuid, "pcieBusID": f"0000:{index:02x}:00.0"}
        devices.append({"name": f"gpu-{index}", "attributes": {key: {"string": each} for key, each in values.items()}})
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": devices}
    api("POST", f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})


@contextlib.contextmanager
def gpu_cluster(folder: Path, allocation: str, nodes: int, crd: Path = CRD) -> Iterator[ApiServer]:
    with api_server(folder, crd) as api, contextlib.ExitStack() as running:
        programs = [["kube-scheduler"]]
        if allocation == "dra":
            api("POST", f"{DRA}/deviceclasses", {"metadata": {"name": DRIVER}, "spec": {}})
            programs.append(["kube-controller-manager", "--controllers=resource-claim-controller"])
        for number in range(nodes):
            add_node(api, number, allocation)
        # Jobs here last for seconds, so the usual limits on requests would be most of what is measured.
        flags = f"""--kubeconfig={api.kubeconfig(NAMESPACE)} --leader-elect=false --secure-port=0
            --kube-api-qps=1000 --kube-api-burst=1000""".split()
        for program in programs:
            running.enter_context(process([*program, *flags], folder / f"{program[0]}.log"))
        yield api


@dataclass(frozen=True)
class Change:
    """One write to the API server. Revisions are etcd's, so they order the writes to objects of all kinds."""

    revision: int
    time: float  # when the watch delivered it, by time.monotonic()
    value: Json
    is_removal: bool = False


class History:
    """The namespace's present jobs, pods and claims, and then every change to them.

    `listener` may be called on any thread. A History does not outlast a change to the CRD, which ends its watch.
    """

    def __init__(self, api: ApiServer, listener: Callable[[Change], None] = lambda _: None) -> None:
        self._api, self._listener = api, listener
        self._changes: list[Change] = []
        self._error: Exception | None = None
        self._closed = False
        self._connections: dict[str, http.client.HTTPSConnection] = {}
        for path in (JOBS, PODS, CLAIMS):
            listed = api("GET", path)
            for item in listed["items"]:
                self._add({"type": "ADDED", "object": {"kind": listed["kind"].removesuffix("List"), **item}})
            revision = listed["metadata"]["resourceVersion"]
            threading.Thread(target=self._follow, args=(path, revision), daemon=True).start()

    def changes(self) -> list[Change]:
        """In the order of the writes. It raises if a watch has failed, since some would then be missing."""
        self.check()
        return sorted(self._changes, key=lambda change: change.revision)

    def check(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closed = True
        for connection in list(self._connections.values()):
            with contextlib.suppress(OSError, AttributeError):  # it is between two requests
                connection.sock.shutdown(socket.SHUT_RDWR)

    def _follow(self, path: str, revision: str) -> None:
        try:
            while not self._closed:
                with contextlib.closing(self._api.connect()) as connection:
                    self._connections[path] = connection
                    query = f"watch=true&allowWatchBookmarks=true&timeoutSeconds=60&resourceVersion={revision}"
                    connection.request("GET", f"{path}?{query}", headers={"Authorization": f"Bearer {TOKEN}"})
                    for event in map(json.loads, connection.getresponse()):
                        assert event.get("type", "ERROR") != "ERROR", event
                        revision = event["object"]["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._add(event)
        except Exception as error:
            self._error = None if self._closed else error

    def _add(self, event: Json) -> None:
        metadata = event["object"]["metadata"]
        metadata.pop("managedFields", None)
        change = Change(int(metadata["resourceVersion"]), time.monotonic(), event["object"], event["type"] == "DELETED")
        self._changes.append(change)
        self._listener(change)
