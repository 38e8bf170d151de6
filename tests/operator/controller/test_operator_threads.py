"""Many jobs at once, so that all of the operator's threads work together. make test repeats it under ThreadSanitizer.

The API server is real, and the operator reaches it over TLS. The tests act as scheduler, kubelets and sidecars.
"""

import contextlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from support.api_server import ApiServer, api_server, jobs_in, pods_in
from support.jobs import TIMEOUT, job, wait_for

GPUS = 4
JOBS = 3 * GPUS
PODS = 5  # enough for the operator to create them in parallel


class Sidecar(BaseHTTPRequestHandler):
    """Rank 0 has a GPU, and rank 1 is late."""

    def do_GET(self) -> None:
        gpus = json.dumps({"gpus": [{"rank": 0, "uuid": "GPU-a"}]})
        self.send_response(200 if self.path == "/gpus" else 503)
        self.end_headers()
        self.wfile.write((gpus if self.path == "/gpus" else "rank 1 is late").encode())

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def sidecar_port() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Sidecar) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class Job:
    def __init__(self, api: ApiServer, name: str, gpu: int) -> None:
        self.api, self.name = api, name
        workers = [{"node": "node", "gpus": [gpu]}, {"cpuRanks": 1, "replicas": PODS - 1}]
        api("POST", jobs_in("team"), job(["true"], name=name, workers=workers))

    def status(self) -> dict[str, Any]:
        return self.api("GET", f"{jobs_in('team')}/{self.name}").get("status", {})

    def pods(self) -> list[str]:
        pods = self.api("GET", f"{pods_in('team')}?labelSelector=gradkeel.io/job={self.name}")["items"]
        return [pod["metadata"]["name"] for pod in pods]

    def report(self, phase: str, state: dict[str, Any]) -> None:
        status = {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": [{"name": "trainer", "state": state}]}
        for pod in self.pods():
            self.api("PATCH", f"{pods_in('team')}/{pod}/status", {"status": status})

    def wait_for_pods(self) -> None:
        wait_for(lambda: len(self.pods()) == PODS, f"the pods of {self.name}")

    def start(self, port: int) -> None:
        """Returns once the operator has asked its sidecars for their GPUs and for late ranks."""
        for pod in self.pods():
            path = f"{pods_in('team')}/{pod}"
            self.api("PATCH", path, {"metadata": {"annotations": {"gradkeel.io/metrics-port": str(port)}}})
            self.api("POST", f"{path}/binding", {"metadata": {"name": pod}, "target": {"name": "node"}})
        self.report("Running", {"running": {}})
        wait_for(lambda: "GPU-a" in json.dumps(self.status().get("ranks", [])[:1]), f"the GPU of {self.name}")
        wait_for(lambda: "rank 1 is late" in self.status()["message"], f"the late rank of {self.name}")


def test_jobs_that_want_the_same_gpus_take_turns_while_it_is_scraped_and_it_stops_cleanly(tmp_path: Path) -> None:
    with api_server(tmp_path) as api, sidecar_port() as port:
        capacity = {"capacity": {"nvidia.com/gpu": GPUS}}
        api("POST", "/api/v1/nodes", {"metadata": {"name": "node"}, "status": capacity})
        in_use = [threading.Lock() for _ in range(GPUS)]

        def run(number: int) -> None:
            gpu = number % GPUS
            each = Job(api, f"job-{number}", gpu)
            each.wait_for_pods()
            assert in_use[gpu].acquire(blocking=False), f"two jobs have pods for GPU {gpu}"
            each.start(port)
            in_use[gpu].release()
            each.report("Succeeded", {"running": None, "terminated": {"exitCode": 0}})
            wait_for(lambda: each.status()["phase"] == "Succeeded", f"the end of {each.name}")

        with api.operator(api.add_namespace("team"), "--gpu-allocation=direct") as operator:
            with ThreadPoolExecutor(JOBS) as pool:
                runs = [pool.submit(run, number) for number in range(JOBS)]
                while wait(runs, timeout=0.05).not_done:
                    operator.metrics()
                for each in runs:
                    each.result()
            succeeded = 'jobs{namespace="team",phase="Succeeded"}'
            wait_for(lambda: operator.metrics().get(succeeded) == JOBS, "the metrics")

            last = Job(api, "last", 0)
            last.wait_for_pods()
            last.start(port)
            operator.process.terminate()
            assert operator.process.wait(TIMEOUT) == 0
