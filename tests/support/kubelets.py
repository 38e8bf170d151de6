"""Stand-ins for the kubelets of a `gpu_cluster`, and for what would run in its pods.

A pod that has a node starts. One that is deleted or past its deadline takes a moment to end. A job trains while all
its pods run, or under InPlace all its members, and they succeed once it has done its work. It keeps its progress when
it is stopped, as if it wrote a checkpoint. One thread does all this, and other threads hand it their requests.
"""

import contextlib
import json
import math
import os
import queue
import sched
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.api_server import ApiServer
from support.gpu_cluster import PODS, Change, History, Json

START_SECONDS = 0.1
STOP_SECONDS = 0.2
METRICS_PORT = 9410
JOB_ENDED = 'gradkeel-exit {"attempt": 0, "counts": {"failures": 0, "byCause": {}}, "end": "Succeeded"}'


def job_of(pod: Json) -> str:
    return str(pod["metadata"]["labels"]["gradkeel.io/job"])


def has_ended(pod: Json) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def must_stop(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"] or "activeDeadlineSeconds" in pod["spec"]


def training_pods(pods: Collection[Json], size: int | None) -> list[Json]:
    """Those of one job's pods that train. `size` is how many it needs, or None if it follows a list of members."""
    running = {pod["metadata"]["name"]: pod for pod in pods if pod["status"]["phase"] == "Running"}
    running = {name: pod for name, pod in running.items() if not must_stop(pod)}
    if size is not None:
        attempts = {pod["metadata"]["labels"]["gradkeel.io/attempt"] for pod in running.values()}
        return list(running.values()) if len(running) == size and len(attempts) == 1 else []
    for pod in running.values():
        listed = json.loads(pod["metadata"].get("annotations", {}).get("gradkeel.io/members", "{}"))
        names = [member[0] for member in listed.get("members", [])]
        if names and not listed.get("withdrawn") and running.keys() >= set(names):
            return [running[name] for name in names]
    return []


def size_of(job: Json) -> int | None:
    """For training_pods()."""
    if job["spec"].get("restartStrategy") == "InPlace":
        return None
    return sum(entry.get("replicas", 1) for entry in job["spec"]["workers"])


@dataclass
class Training:
    size: int | None = 0
    work: float = math.inf  # that is left, in seconds times pods
    since: float = 0
    pods: dict[str, Json] = field(default_factory=dict)
    active: list[Json] = field(default_factory=list)
    end: sched.Event | None = None


class SilentSidecar(BaseHTTPRequestHandler):
    """Its answers are empty, so the operator goes by the pods' statuses alone."""

    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


class Kubelets:
    def __init__(self, api: ApiServer, pod_address: str) -> None:
        self.api, self.pod_address = api, pod_address
        self.phases: dict[str, str] = {}  # of the jobs, for any thread to read
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._timers = sched.scheduler()
        self._jobs: dict[str, Training] = defaultdict(Training)
        self._started: set[str] = set()
        self._stopping: set[str] = set()
        self._ended: set[str] = set()
        self._error: Exception | None = None
        self.history = History(api, lambda change: self._requests.put(partial(self._follow, change)))
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def set_work(self, job: str, pod_seconds: float) -> None:
        """Until this is called, a job trains without end."""
        self._requests.put(partial(self._update, job, pod_seconds))

    def check(self) -> None:
        """Raises what has stopped the stand-ins, if anything has."""
        self.history.check()
        if self._error:
            raise self._error

    def close(self) -> None:
        self.history.close()
        self._requests.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                with contextlib.suppress(queue.Empty):
                    if not (request := self._requests.get(timeout=self._timers.run(blocking=False))):
                        return
                    request()
        except Exception as error:
            self._error = error

    def _follow(self, change: Change) -> None:
        value, name = change.value, change.value["metadata"]["name"]
        if value["kind"] == "TrainingJob":
            self.phases[name] = value.get("status", {}).get("phase", "")
            self._jobs[name].size = size_of(value)
            self._update(name)
        elif value["kind"] == "Pod":
            pods = self._jobs[job_of(value)].pods
            pods[name] = value
            if change.is_removal:
                del pods[name]
            elif "nodeName" in value["spec"]:
                self._follow_pod(value)
            self._update(job_of(value))

    def _follow_pod(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if has_ended(pod):
            if "deletionTimestamp" in pod["metadata"]:
                self._write("DELETE", pod, "", {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})
        elif must_stop(pod):
            if uid not in self._stopping:
                self._stopping.add(uid)
                self._timers.enter(STOP_SECONDS, 0, self._end, (pod, 143))
        elif pod["status"]["phase"] == "Pending" and uid not in self._started:
            self._started.add(uid)
            self._timers.enter(START_SECONDS, 0, self._start, (pod,))

    def _update(self, name: str, work: float | None = None) -> None:
        job, now = self._jobs[name], time.monotonic()
        job.work = job.work - len(job.active) * (now - job.since) if work is None else work
        job.since, job.active = now, training_pods(job.pods.values(), job.size)
        if job.end:
            self._timers.cancel(job.end)
            job.end = None
        if job.active and job.work < math.inf:
            job.end = self._timers.enter(max(job.work, 0) / len(job.active), 0, self._succeed, (job,))

    def _succeed(self, job: Training) -> None:
        job.end = None
        for pod in job.active:
            self._end(pod, 0, JOB_ENDED if job.size is None else "")

    def _start(self, pod: Json) -> None:
        if pod["metadata"]["uid"] not in self._stopping:
            self._report(pod, {"phase": "Running", "podIP": self.pod_address}, {"running": {"startedAt": timestamp()}})

    def _end(self, pod: Json, code: int, message: str = "") -> None:
        if pod["metadata"]["uid"] in self._ended:
            return
        self._ended.add(pod["metadata"]["uid"])
        status = {"phase": "Failed" if code else "Succeeded"}
        if "activeDeadlineSeconds" in pod["spec"]:
            status["reason"] = "DeadlineExceeded"
        ended = {"exitCode": code, "reason": "Error" if code else "Completed", "message": message}
        self._report(pod, status, {"terminated": {**ended, "startedAt": timestamp(), "finishedAt": timestamp()}})

    def _report(self, pod: Json, status: Json, state: Json) -> None:
        containers = [{"name": container["name"], "state": state} for container in pod["spec"]["containers"]]
        patch = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": {**status, "containerStatuses": containers}}
        self._write("PATCH", pod, "/status", patch)

    def _write(self, method: str, pod: Json, part: str, body: Json) -> None:
        code, answer = self.api.request(method, f"{PODS}/{pod['metadata']['name']}{part}", body)
        assert code < 300 or code in (404, 409), answer.decode()  # the pod has gone meanwhile


def timestamp() -> str:
    return time.strftime("%FT%TZ", time.gmtime())


@contextlib.contextmanager
def kubelets(api: ApiServer) -> Iterator[Kubelets]:
    """All pods have one loopback address, which no other process's stand-ins use."""
    address = ".".join(map(str, (127, *(os.getpid() | 1 << 23).to_bytes(3))))
    with ThreadingHTTPServer((address, METRICS_PORT), SilentSidecar) as sidecars:
        threading.Thread(target=sidecars.serve_forever, daemon=True).start()
        try:
            with contextlib.closing(Kubelets(api, address)) as running:
                yield running
        finally:
            sidecars.shutdown()
