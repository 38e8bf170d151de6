"""The operator against a real API server: with a large job, with many, and with a long queue for GPUs."""

import argparse
import contextlib
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from support.api_server import TOKEN, api_server, jobs_in, pods_in, process
from support.gpu_cluster import GPUS_PER_NODE, JOBS, NAMESPACE, gpu_cluster, node_name
from support.jobs import job, wait_for
from support.kubelets import SilentSidecar, kubelets

PODS_PER_JOB = 10
CREATION_ROUNDS = 14
# Of a pod's spec. The Job controller sets the first, and the API server's admission adds the others.
NOT_IN_TEMPLATE = ("hostname", "preemptionPolicy", "priority", "tolerations")
# The allocation, and whether the jobs name their GPUs.
QUEUES = {
    "counted, devicePlugin": ("devicePlugin", False),
    "counted, dra": ("dra", False),
    "named, dra": ("dra", True),
    "named, direct": ("direct", True),
}
POD_ADDRESS = "127.0.94.10"  # of every pod: the benchmark answers there for the sidecars
ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
ONLY_METADATA_LIST = ONLY_METADATA.replace("Metadata", "MetadataList")


def training_job(name, pods, **options):
    return job(["python", "train.py"], name=name, workers=[{"cpuRanks": 1, "replicas": pods}], **options)


def pod_events(api, namespace, version):
    """The API server ends a watch that falls behind, so this resumes it."""
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": ONLY_METADATA}
    while True:
        with contextlib.closing(api.connect()) as connection:
            connection.request("GET", f"{pods_in(namespace)}?watch=true&resourceVersion={version}", headers=headers)
            for event in map(json.loads, connection.getresponse()):
                assert event["type"] == "ADDED", event
                version = event["object"]["metadata"]["resourceVersion"]
                yield event


def time_creation(api, namespace, path, document, pods, midway=lambda: None):
    """Seconds from sending the document until a watch has seen that many pods, each of them once."""
    version = api("GET", pods_in(namespace))["metadata"]["resourceVersion"]
    with contextlib.closing(pod_events(api, namespace, version)) as events:
        began = time.perf_counter()
        api("POST", path, document)
        indices = []
        while len(indices) < pods:
            labels = next(events)["object"]["metadata"]["labels"]
            indices.append(
                int(labels.get("gradkeel.io/node-rank") or labels["batch.kubernetes.io/job-completion-index"])
            )
            if len(indices) == pods // 10:
                midway()
        seconds = time.perf_counter() - began
    assert sorted(indices) == list(range(pods))
    return seconds


class PodCreation:
    """Times the operator and Kubernetes' Job controller. Each runs alone, and creates one pod before it is timed."""

    def __init__(self, api, pods):
        self.api, self.pods, self.count = api, pods, 0
        with api.operator("default", "--identity=benchmark"):
            (pod,) = self.api("GET", pods_in(self.by_operator(1)[0]))["items"]
        # Each controller adds its own labels.
        spec = {key: value for key, value in pod["spec"].items() if key not in NOT_IN_TEMPLATE}
        self.template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": spec}

    def namespace(self):
        self.count += 1
        return self.api.add_namespace(f"creation-{self.count}-{time.monotonic_ns()}")

    def by_operator(self, pods, midway=lambda: None):
        space = self.namespace()
        return space, time_creation(self.api, space, jobs_in(space), training_job("job", pods), pods, midway)

    def by_job_controller(self, pods):
        space = self.namespace()
        spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": self.template}
        document = {"metadata": {"name": "job"}, "spec": spec}
        return time_creation(self.api, space, f"/apis/batch/v1/namespaces/{space}/jobs", document, pods)

    @contextlib.contextmanager
    def operator(self):
        with self.api.operator("default", "--identity=benchmark"):
            self.by_operator(1)
            yield

    def gradkeel(self):
        with self.operator():
            return self.by_operator(self.pods)[1]

    def indexed_job(self):
        command = f"""kube-controller-manager --kubeconfig={self.api.kubeconfig("default")} --controllers=job-controller
            --leader-elect=false --secure-port=0 --kube-api-qps=100000 --kube-api-burst=100000"""
        with process(command.split(), self.api.folder / "controller.log"):
            self.by_job_controller(1)
            return self.by_job_controller(self.pods)

    def clear(self):
        """Removes every job and pod. Through the API server that would take longer than a round."""
        for resource in ("gradkeel.io/trainingjobs", "jobs", "pods"):
            command = f"etcdctl --endpoints=127.0.0.1:{self.api.etcd_port} del --prefix /registry/{resource}/"
            subprocess.run(command.split(), check=True, capture_output=True)
        cached = "/api/v1/pods?resourceVersion=0"
        wait_for(lambda: not self.api("GET", cached, Accept=ONLY_METADATA_LIST)["items"], "the pods to go")

    def in_turns(self, rounds=CREATION_ROUNDS):
        """The operator's seconds and the Job controller's, by round. They take turns to go first.

        One more round comes before these and is not counted, since a new API server is slower.
        """
        seconds = {self.gradkeel: [], self.indexed_job: []}
        for number in range(rounds + 1):
            for each in list(seconds)[:: -1 if number % 2 else 1]:
                self.clear()
                seconds[each].append(each())
        return seconds[self.gradkeel][1:], seconds[self.indexed_job][1:]

    def small_job_meanwhile(self):
        with self.operator(), ThreadPoolExecutor(1) as pool:
            small = []
            self.by_operator(self.pods, lambda: small.append(pool.submit(self.by_operator, 2)))
            return small[0].result()[1]


def describe_paired_ratio(ours, theirs):
    """The geometric mean of the rounds' ratios, with Student's 95% confidence interval. It needs 5 rounds or more."""
    logs = [math.log(peer / own) for own, peer in zip(ours, theirs, strict=True)]
    freedom, z = len(logs) - 1, statistics.NormalDist().inv_cdf(0.975)
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Cornish-Fisher's series
    mean, margin = statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
    low, middle, high = (math.exp(mean + each) for each in (-margin, 0, margin))
    return f"Ratio over {len(logs)} paired rounds: {middle:.2f} (95% confidence interval {low:.2f} to {high:.2f})"


def meanwhile(api, pods):
    creation = PodCreation(api, pods)
    seconds = sorted(creation.small_job_meanwhile() for _ in range(3))
    print(f"Seconds for a job of 2 pods while one of {pods} is made:", *(f"{each:.2f}" for each in seconds))
    return {"pods": pods, "seconds": seconds}


def peak_mib(operator):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{operator.process.pid}/status").read_text())[1]) / 1024


def cpu_seconds(operator):
    return sum(psutil.Process(operator.process.pid).cpu_times()[:2])


def writes(api):
    lines = api.request("GET", "/metrics")[1].decode().splitlines()
    resources = "trainingjobs|pods|services|secrets|events"
    written = f'apiserver_request_total.*resource="({resources})".*verb="(POST|PUT|PATCH|DELETE)"'
    return sum(int(float(line.split()[-1])) for line in lines if re.match(written, line))


def wait_for_jobs(operator, space, phase, jobs):
    def done():
        time.sleep(0.2)
        figures = operator.metrics()
        return figures.get(f'jobs{{namespace="{space}",phase="{phase}"}}') == jobs and figures["queue_depth"] == 0

    wait_for(done, f"{jobs} jobs to be {phase}", timeout=1800)


def start_pods(api, space, pool):
    """Writes the status that a kubelet would."""
    started = {"running": {"startedAt": "2030-01-01T00:00:00Z"}}
    container = {"image": "image", "imageID": "sha256:" + "0" * 64, "ready": True, "state": started}
    conditions = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    status = {
        "phase": "Running",
        "podIP": POD_ADDRESS,
        "conditions": [{"type": each, "status": "True"} for each in conditions],
        "containerStatuses": [{"name": "trainer", **container}],
        "initContainerStatuses": [{"name": "gradkeel-sidecar", **container}],
    }
    pods = api("GET", pods_in(space), Accept=ONLY_METADATA_LIST)["items"]
    paths = [f"{pods_in(space)}/{pod['metadata']['name']}/status" for pod in pods]
    return len(list(pool.map(lambda path: api("PATCH", path, {"status": status}, Accept=ONLY_METADATA) and 0, paths)))


def at_scale(api, jobs):
    space = api.add_namespace(f"scale-{jobs}")
    flags = ("--identity=benchmark", f"--watch-namespace={space}")
    with api.operator(space, *flags) as operator, ThreadPoolExecutor(4) as pool:
        wait_for(lambda: operator.get("/readyz"), "the operator")
        result = {"jobs": jobs, "idle_mib": peak_mib(operator)}
        began = time.perf_counter()
        documents = [training_job(f"job-{each}", PODS_PER_JOB, pod={"nodeName": "node"}) for each in range(jobs)]
        list(pool.map(lambda document: api("POST", jobs_in(space), document), documents))
        wait_for_jobs(operator, space, "Starting", jobs)
        result |= {"create_seconds": time.perf_counter() - began, "create_cpu_seconds": cpu_seconds(operator)}
        assert start_pods(api, space, pool) == jobs * PODS_PER_JOB
        wait_for_jobs(operator, space, "Running", jobs)
        result["peak_mib"] = peak_mib(operator)
        time.sleep(1)
    before, began = writes(api), time.perf_counter()
    assert before > jobs * PODS_PER_JOB
    with api.operator(space, *flags) as operator:
        wait_for_jobs(operator, space, "Running", jobs)
        result["takeover_seconds"] = time.perf_counter() - began
        cpu = cpu_seconds(operator)
        time.sleep(20)
        result["steady_percent_of_a_core"] = (cpu_seconds(operator) - cpu) / 20 * 100
        result |= {"takeover_peak_mib": peak_mib(operator), "writes_since_takeover": writes(api) - before}
    return result


def side_by_side(results):
    for name in results[0]:
        print(f"{name:26}", *(f"{each[name]:9.2f}" for each in results))
    return results


def scale(api, jobs):
    api("POST", "/api/v1/nodes", {"metadata": {"name": "node"}})
    with ThreadingHTTPServer((POD_ADDRESS, 9410), SilentSidecar) as sidecars:
        threading.Thread(target=sidecars.serve_forever, daemon=True).start()
        results = [at_scale(api, size) for size in (jobs // 10, jobs)]
        sidecars.shutdown()
    return side_by_side(results)


def hand_overs(api, allocation, are_named, waiting):
    """Each job has one GPU in each of two pods, and 8 jobs run. Those end one by one, with no pause in between."""

    def document(number):
        named = [{"node": node_name(node), "gpus": [number % GPUS_PER_NODE]} for node in range(2)]
        workers = named if are_named else [{"gpuCount": 1, "replicas": 2}]
        return job(["python", "train.py"], name=f"job-{number:04}", workers=workers)

    def running():
        nodes.check()
        return sorted(name for name, phase in list(nodes.phases.items()) if phase == "Running")

    def hand_over(name):
        began = time.monotonic()
        nodes.set_work(name, 0)
        wait_for(lambda: name not in (now := running()) and len(now) == GPUS_PER_NODE, "the next job to run")
        seen = {}
        for change in nodes.history.changes():
            if change.value["kind"] == "Pod":
                seen.setdefault(change.value["metadata"]["uid"], change.time)
        _, last = sorted(each for each in seen.values() if each > began)
        return last - began

    flags = ("--identity=benchmark", f"--gpu-allocation={allocation}")
    with kubelets(api) as nodes, api.operator(NAMESPACE, *flags) as operator:
        wait_for(lambda: operator.get("/readyz"), "the operator")
        for number in range(GPUS_PER_NODE + waiting):
            api("POST", JOBS, document(number))
        wait_for(lambda: len(running()) == GPUS_PER_NODE, "the first jobs to run")
        wait_for_jobs(operator, NAMESPACE, "Pending", waiting)
        cpu, written = cpu_seconds(operator), writes(api)
        seconds = [hand_over(name) for name in running()]
        return {
            "waiting_jobs": waiting,
            "median_seconds": statistics.median(seconds),
            "longest_seconds": max(seconds),
            "cpu_seconds_each": (cpu_seconds(operator) - cpu) / len(seconds),
            "writes_each": (writes(api) - written) / len(seconds),
        }


def gpu_queue(waiting):
    results = {}
    for name, (allocation, are_named) in QUEUES.items():
        with tempfile.TemporaryDirectory() as folder, gpu_cluster(Path(folder), allocation, nodes=2) as api:
            results[name] = hand_overs(api, allocation, are_named, max(waiting, GPUS_PER_NODE))
        print(f"A hand-over takes {results[name]['median_seconds']:.2f} s: {name}", flush=True)
    print("In that order, from left to right:")
    side_by_side(list(results.values()))
    return results


def on_new_server(part, size):
    with tempfile.TemporaryDirectory() as folder, api_server(Path(folder)) as api:
        return part(api, size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["meanwhile", "scale", "queue"])
    parser.add_argument(
        "--size", type=int, default=1000, help="pods of the large job, and jobs at scale and in the queue"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench/operator.json"))
    arguments = parser.parse_args()
    parts = {"meanwhile": partial(on_new_server, meanwhile), "scale": partial(on_new_server, scale), "queue": gpu_queue}
    results = {name: parts[name](arguments.size) for name in ([arguments.only] if arguments.only else parts)}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {arguments.json}")


if __name__ == "__main__":
    main()
