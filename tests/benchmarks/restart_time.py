"""Times restarts: from a fault until both ranks of ddp_with_adam.py have finished a step again.

The part `local` compares `gradkeel run --max-restarts` with `torchrun --max-restarts`. The part `cluster` compares
InPlace with Recreate on the private cluster, with a pod on each node. It starts one, unless GRADKEEL_CLUSTER names one.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
import uuid
from collections.abc import Callable
from pathlib import Path

import psutil
from processes import logged_process

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS)]
from support.cluster import CLUSTER, ON_EACH_NODE, Namespace, request, state_folder  # noqa: E402
from support.jobs import TIMEOUT, job, wait_for  # noqa: E402
from support.rank_records import process_of  # noqa: E402

SCRIPT = TESTS / "benchmarks/ddp_with_adam.py"
RANKS = 2
STAGES = {"started": "first line", "imported": "imports", "met": "rendezvous", "stepped": "step"}
STEADY_SECONDS = 2  # of training before each fault
# The faults of a row follow each other within seconds, which gradkeel would take for a crash loop.
NO_BACKOFF = {"GRADKEEL_BACKOFF_SECONDS": "0"}
TORCHRUN, STANDBY = "torchrun --max-restarts", "gradkeel run --max-restarts"


@dataclasses.dataclass
class Running:
    notes: Path
    ancestor: psutil.Process  # of its ranks and standbys
    has_standbys: bool
    delete_pod_of: Callable[[int], object] | None = None

    def await_start(self, number):
        """What each rank noted after its first step in the job's start with this number, by rank."""

        def read():
            lines = self.notes.read_text().split("\n")[:-1]
            assert len(lines) <= (number + 1) * RANKS, "the job has restarted without a fault"
            return len(lines) == (number + 1) * RANKS and [json.loads(line) for line in lines[-RANKS:]]

        return {each["rank"]: types.SimpleNamespace(**each) for each in wait_for(read, "a step")}

    def await_steady_state(self):
        def standbys_are_ready():
            time.sleep(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                names = [each.name() for each in self.ancestor.children(recursive=True)]
                return names.count("standby") >= RANKS and "standby-loading" not in names
            return False

        time.sleep(STEADY_SECONDS)
        if self.has_standbys:
            wait_for(lambda: standbys_are_ready() and standbys_are_ready(), "the standbys")


def measure(running, rounds, deletes=False):
    """For each round, the seconds from the fault until the slower rank has passed each stage."""
    results = []
    for number in range(rounds):
        victim = number % RANKS
        rank = process_of(running.await_start(number)[victim])
        running.await_steady_state()
        fault_time = time.monotonic()
        if deletes:
            running.delete_pod_of(victim)
        else:
            rank.kill()
        ranks = running.await_start(number + 1).values()
        results.append({stage: max(each.times[stage] for each in ranks) - fault_time for stage in STAGES})
    return results


@contextlib.contextmanager
def local_job(launcher, variables, has_standbys=False):
    with (
        tempfile.NamedTemporaryFile() as notes,
        logged_process([*launcher.split(), SCRIPT, notes.name], variables) as process,
    ):
        yield Running(Path(notes.name), psutil.Process(process.pid), has_standbys)


def local_rows(rounds):
    torchrun = f"torchrun --standalone --nproc-per-node {RANKS} --max-restarts {rounds}"
    gradkeel = f"gradkeel run --cpu-ranks {RANKS} --max-restarts {rounds}"
    jobs = {
        # Without the variable, restarted ranks read the addresses of the ranks before them, and Gloo cannot connect.
        TORCHRUN: local_job(torchrun, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}),
        f"{STANDBY} --no-standby": local_job(f"{gradkeel} --no-standby -- python", NO_BACKOFF),
        STANDBY: local_job(f"{gradkeel} -- python", NO_BACKOFF, has_standbys=True),
    }
    for name, each in jobs.items():
        with each as running:
            results = measure(running, rounds)
        yield name, results


@contextlib.contextmanager
def cluster_job(space, strategy, rounds):
    def delete_pod_of(rank):
        request("DELETE", f"/api/v1/namespaces/{space.name}/pods/{space.status()['ranks'][rank]['pod']}")

    with tempfile.NamedTemporaryFile() as notes:
        paths = {"script": SCRIPT, "notes": notes.name}
        document = job(
            ["python", "/script/train.py", "/notes/notes"],
            workers=ON_EACH_NODE,
            restartStrategy=strategy,
            backoffLimit=rounds,
            aggregation={"mode": "none"},
            sidecar={"env": [{"name": name, "value": value} for name, value in NO_BACKOFF.items()]},
            trainer={
                "volumeMounts": [
                    {"name": "script", "mountPath": "/script/train.py"},
                    {"name": "notes", "mountPath": "/notes/notes"},
                ]
            },
            pod={"volumes": [{"name": name, "hostPath": {"path": str(path)}} for name, path in paths.items()]},
        )
        space.apply(document)
        try:
            cluster = psutil.Process(int((state_folder() / "pid").read_text()))
            yield Running(Path(notes.name), cluster, strategy == "InPlace", delete_pod_of)
        except AssertionError as error:
            error.add_note(json.dumps(space.status(), indent=1))
            raise
        finally:
            space.kubectl("delete", "tj", "job", "--cascade=foreground", f"--timeout={TIMEOUT}s")


def cluster_rows(rounds):
    with contextlib.ExitStack() as stack:
        if "GRADKEEL_CLUSTER" not in os.environ:
            os.environ["GRADKEEL_CLUSTER"] = "bench"
            stack.callback(subprocess.run, [CLUSTER, "down"])
            subprocess.run([CLUSTER, "up"], check=True)
        space = Namespace(f"restart-time-{uuid.uuid4().hex[:8]}")
        space.create()
        stack.callback(space.kubectl, "delete", "namespace", space.name, "--wait=false")
        for fault, deletes in (("a rank is killed", False), ("a pod is deleted", True)):
            results = []
            for _ in range(rounds):  # a job for each, since the operator's back-off cannot be turned off
                with cluster_job(space, "Recreate", 1) as running:
                    results += measure(running, 1, deletes)
            yield f"Recreate, {fault}", results
            with cluster_job(space, "InPlace", rounds) as running:
                results = measure(running, rounds, deletes)
            yield f"InPlace, {fault}", results


def median(results, stage="stepped"):
    return statistics.median(each[stage] for each in results)


def print_row(name, results):
    totals = [each["stepped"] for each in results]
    stages = "".join(f"{median(results, stage):12.2f}" for stage in STAGES)
    print(f"{name:42}{stages}   {min(totals):.2f} to {max(totals):.2f}", flush=True)


def print_goals(rows):
    def say(found, goal, met):
        print(f"{found}. The goal is {goal}: {'met' if met else 'MISSED'}")

    if STANDBY in rows:
        ratio = median(rows[TORCHRUN]) / median(rows[STANDBY])
        say(f"gradkeel run is {ratio:.1f} times as fast as torchrun", "10 times", ratio >= 10)
    for name, limit in (("InPlace, a rank is killed", 1), ("InPlace, a pod is deleted", 5)):
        if name in rows:
            say(f"{name}: {median(rows[name]):.2f} s", f"under {limit} s", median(rows[name]) < limit)


def main():
    parts = {"local": local_rows, "cluster": cluster_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="by default, both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, default=Path("build/bench/restart.json"))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    print(f"Seconds from the fault until both ranks have passed each stage: the median of {arguments.rounds} rounds")
    print(f"{'':42}{''.join(f'{title:>12}' for title in STAGES.values())}   range of the step", flush=True)
    rows = {}
    for part in arguments.parts or parts:
        for name, results in parts[part](arguments.rounds):
            rows[name] = results
            print_row(name, results)
    print_goals(rows)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
