"""Runs seeded random GPU jobs through a real API server, scheduler and operator, and audits what became of them.

Only the kubelets are stand-ins. Meanwhile jobs are suspended and resumed, and the operator is killed.
docs/performance.md has the method. The exit code is 1 if the audit finds a fault.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scheduling_audit import PRIORITIES, Audit, Job

from support.api_server import CRD
from support.gpu_cluster import ALLOCATIONS, GPUS_PER_NODE, JOBS, NAMESPACE, Change, Json, gpu_cluster, node_name
from support.jobs import ROOT, job, wait_for
from support.kubelets import kubelets
from support.release import build_release

SECONDS_BETWEEN_JOBS = 0.1
JOBS_BETWEEN_KILLS = 25
# GPUs in each pod, pods, and how many jobs in a hundred have that shape.
SHAPES = [(1, 1, 20), (2, 1, 15), (4, 1, 12), (8, 1, 8), (2, 2, 10), (4, 2, 12), (4, 3, 6), (8, 2, 11), (8, 4, 6)]


@dataclass(frozen=True)
class Settings:
    allocation: str
    jobs: int = 200
    seed: int = 1
    nodes: int = 12
    start_timeout: int = 10
    stall_seconds: float = 180  # the run is given up when no job has finished for so long
    operator: str = "gradkeel-operator"
    crd: Path = CRD


@dataclass(frozen=True)
class Step:
    time: float
    action: str  # submit, suspend, resume or kill
    document: Json | None = None
    work: float = 0  # in seconds times pods


def random_job(draw: random.Random, name: str, settings: Settings) -> tuple[Json, float]:
    """It draws the same numbers under every allocation, so a seed gives jobs of the same sizes and lengths."""
    gpus, pods, _ = draw.choices(SHAPES, [share for *_, share in SHAPES])[0]
    pods = min(pods, settings.nodes)
    priority = draw.choices(list(PRIORITIES), [25, 60, 10, 5])[0]
    seconds, is_named, is_elastic = draw.uniform(1, 4), draw.random() < 0.15, draw.random() < 0.3
    named = []
    for node in draw.sample(range(settings.nodes), pods):
        first = draw.randrange(0, GPUS_PER_NODE, gpus)
        named.append({"node": node_name(node), "gpus": list(range(first, first + gpus))})
    spec: Json = {"workers": [{"gpuCount": gpus, "replicas": pods}], "startTimeoutSeconds": settings.start_timeout}
    if settings.allocation == "direct" or (settings.allocation == "dra" and is_named):
        spec["workers"] = named
    elif is_elastic and pods > 1:
        spec["workers"][0]["minReplicas"] = (pods + 1) // 2
    if is_elastic and pods > 1:
        spec["restartStrategy"] = "InPlace"
    pod = {"priorityClassName": priority} if priority else {}
    return job(["train"], name=name, pod=pod, **spec), seconds * pods


def random_steps(settings: Settings) -> list[Step]:
    draw, steps, now = random.Random(settings.seed), [], 0.0
    span = settings.jobs * SECONDS_BETWEEN_JOBS
    for number in range(settings.jobs):
        document, work = random_job(draw, f"job-{number:03}", settings)
        steps.append(Step(now, "submit", document, work))
        if draw.random() < 0.1:
            # Some are suspended soon after they arrive, and others once the line has had time to reach them.
            suspended = now + draw.uniform(0, draw.choice([2, 2 * span]))
            steps += [Step(suspended, "suspend", document), Step(suspended + draw.uniform(0.5, 3), "resume", document)]
        now += draw.expovariate(1 / SECONDS_BETWEEN_JOBS)
    kills = max(settings.jobs // JOBS_BETWEEN_KILLS, 1)
    steps += [Step(draw.uniform(0.1, 3) * span, "kill") for _ in range(kills)]
    return sorted(steps, key=lambda step: step.time)


def run(settings: Settings, folder: Path) -> list[Change]:
    """Returns the API server's record. The programs' logs are left in `folder`."""
    with (
        gpu_cluster(folder, settings.allocation, settings.nodes, settings.crd) as api,
        kubelets(api) as nodes,
        contextlib.ExitStack() as running,
    ):
        for name, value in PRIORITIES.items():
            if name:
                policy = "Never" if name == "patient" else "PreemptLowerPriority"
                document = {"metadata": {"name": name}, "value": value, "preemptionPolicy": policy}
                api("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", document)
        # With the same identity it leads again at once, as when its container is restarted.
        flags = (f"--gpu-allocation={settings.allocation}", "--identity=soak")
        operator = running.enter_context(api.operator(NAMESPACE, *flags, program=settings.operator))
        wait_for(lambda: operator.get("/readyz"), "the operator")

        def check() -> None:
            nodes.check()
            assert operator.process.poll() is None, f"the operator has exited: see {folder}/operator.log"

        began = time.monotonic()
        for step in random_steps(settings):
            time.sleep(max(began + step.time - time.monotonic(), 0))
            check()
            if step.document is None:
                running.close()
                operator = running.enter_context(api.operator(NAMESPACE, *flags, program=settings.operator))
            elif step.action == "submit":
                nodes.set_work(step.document["metadata"]["name"], step.work)
                api("POST", JOBS, step.document)
            else:
                patch = {"spec": {"suspend": step.action == "suspend"}}
                api("PATCH", f"{JOBS}/{step.document['metadata']['name']}", patch)

        finished, since = 0, time.monotonic()
        while finished < settings.jobs and time.monotonic() < since + settings.stall_seconds:
            time.sleep(0.05)
            check()
            if (count := sum(phase in ("Succeeded", "Failed") for phase in list(nodes.phases.values()))) > finished:
                if count // 25 > finished // 25:
                    print(f"  {count} have finished after {time.monotonic() - began:.0f} s", flush=True)
                finished, since = count, time.monotonic()
        return nodes.history.changes()


def figures(audit: Audit, changes: list[Change]) -> dict[str, float]:
    def waits(chosen: Callable[[Job], bool]) -> list[float]:
        return [(job.first_trained or audit.now) - job.created for job in audit.jobs.values() if chosen(job)] or [0]

    seconds = audit.now - audit.began
    offered = seconds * audit.nodes * GPUS_PER_NODE
    statuses = [(change.value["metadata"]["name"], change.value.get("status", {})) for change in changes]
    return {
        "jobs that succeeded": sum(job.status.get("phase") == "Succeeded" for job in audit.jobs.values()),
        "GPUs given out twice": len(audit.given_twice),
        "jobs passed over": len(audit.passed_over),
        "seconds until all had finished": seconds,
        "% of GPU time spent training": 100 * audit.trained / offered,
        "% held by pods that did not train": 100 * (audit.held - audit.trained) / offered,
        "median wait, s": statistics.median(waits(lambda _: True)),
        "longest wait, s": max(waits(lambda _: True)),
        "median wait at a raised priority, s": statistics.median(waits(lambda job: job.order[0] < 0)),
        "median wait for 1 or 2 GPUs, s": statistics.median(waits(lambda job: job.gpus <= 2)),
        "median wait for 16 or more, s": statistics.median(waits(lambda job: job.gpus >= 16)),
        "longest time first in line, s": audit.longest_first,
        "requeues": len({(name, status["attempt"]) for name, status in statuses if status.get("requeued")}),
        "preemptions by the operator": sum(
            job.status.get("queue", {}).get("preemptions", 0) for job in audit.jobs.values()
        ),
        "evictions by the scheduler": sum(
            job.status.get("restartsByCause", {}).get("Evicted", 0) for job in audit.jobs.values()
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocation", choices=ALLOCATIONS, action="append", help="default: each in turn")
    parser.add_argument("--jobs", type=int, default=Settings.jobs)
    parser.add_argument("--seed", type=int, default=Settings.seed)
    parser.add_argument("--start-timeout", type=int, default=Settings.start_timeout, help="the jobs', in seconds")
    parser.add_argument("--operator", default=Settings.operator, help="the program to run")
    parser.add_argument("--crd", type=Path, default=CRD, help="the one that goes with that program")
    parser.add_argument("--last-release", action="store_true", help="build its operator, and use that and its CRD")
    parser.add_argument("--output", type=Path, default=ROOT / "build/soak-scheduling", help="for logs and records")
    arguments = parser.parse_args()
    if arguments.last_release:
        release = build_release("gradkeel-operator")
        arguments.operator, arguments.crd = str(release.operator), release.crd

    results, has_faults = {}, False
    for allocation in arguments.allocation or ALLOCATIONS:
        settings = Settings(
            allocation,
            arguments.jobs,
            arguments.seed,
            start_timeout=arguments.start_timeout,
            operator=arguments.operator,
            crd=arguments.crd,
        )
        folder = arguments.output.resolve() / (allocation + "-released" * arguments.last_release)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        print(f"{allocation}: {settings.jobs} jobs from seed {settings.seed}, with logs in {folder}", flush=True)
        changes = run(settings, folder)
        shutil.rmtree(folder / "etcd")
        (folder / "record.jsonl").write_text("".join(json.dumps(vars(change)) + "\n" for change in changes))
        audit = Audit(changes, settings.nodes)
        for fault in audit.faults():
            has_faults = True
            print(f"  {fault}", flush=True)
        results[allocation] = figures(audit, changes)
    print(f"\n{'':38}", *(f"{allocation:>12}" for allocation in results))
    for name in next(iter(results.values())):
        print(f"{name:38}", *(f"{round(each[name], 1):12}" for each in results.values()))
    sys.exit(has_faults)


if __name__ == "__main__":
    main()
