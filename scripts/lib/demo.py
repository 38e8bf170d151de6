"""What `make demo` shows once gradkeel is built: demo.py cluster|local."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

import prometheus

JOB_FILE = "examples/digits.yaml"
WORKERS = 2
TIMEOUT_SECONDS = 600
KILL_AT = re.compile(r"epoch +5/")
# The first pod has one rank. Its standbys have another name.
KILL_THE_PODS_RANK = "kill -KILL $(grep -lsx python /proc/[0-9]*/comm | cut -d/ -f3)"


def say(text: str) -> None:
    print(f"==> {text}", flush=True)


def show(*command: str) -> None:
    say(" ".join(command))
    subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        print("   ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)


def follow_training(lines: Iterable[str], kill_rank_0: Callable[[], None]) -> None:
    """Prints the ranks' output, and kills one of them part of the way through."""
    killed = False
    for line in lines:
        print(line, end="", flush=True)
        if not killed and KILL_AT.search(line):
            say("Killing rank 0. Nothing has been written to disk: the sidecars hold the training state")
            kill_rank_0()
            killed = True


def kill_in_pod(pod: str) -> None:
    command = ["kubectl", "exec", pod, "--container", "trainer", "--", "sh", "-c", KILL_THE_PODS_RANK]
    subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)


def kill_under(run: int) -> None:
    for process in psutil.Process(run).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.name() == "python" and process.environ().get("RANK") == "0":
                process.kill()


def follow_job(until: set[str]) -> Any:
    """Prints each change of the job's state, and returns its status once it is in one of these phases."""
    shown = ""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        status = json.loads(subprocess.check_output(["kubectl", "get", "tj/digits", "-o", "json"])).get("status", {})
        if "phase" in status and shown != (shown := f"{status['phase']}: {status['message']}"):
            print(shown, flush=True)
        if status.get("phase") in until:
            return status
        if status.get("phase") == "Failed":
            break
        time.sleep(0.5)
    sys.exit(f"The job did not succeed. {shown}")


def print_metrics(server: prometheus.Prometheus, world_size: int) -> None:
    def highest(selector: str) -> dict[int, tuple[dict[str, str], float]]:
        return server.by_rank(f"max_over_time({selector}[1h])")

    say("Memory per rank, as Prometheus scraped it from the sidecars")
    used = highest("gradkeel_device_memory_used_bytes")
    buffers = highest('gradkeel_device_memory_bytes{holder="aggregation"}')
    reduced = highest('gradkeel_collective_bytes_total{op="allreduce"}')
    if len(reduced) != world_size:
        sys.exit(f"Prometheus has scraped {len(reduced)} of the {world_size} ranks")
    rows = [
        [rank, used[rank][0]["node"], *(f"{series[rank][1] / 2**20:.1f} MiB" for series in (used, buffers, reduced))]
        for rank in range(world_size)
    ]
    print_table([["RANK", "NODE", "MEMORY", "OF IT, SHARED BUFFERS", "ALL-REDUCED"], *rows])


def on_cluster() -> None:
    with prometheus.running(prometheus.sidecars_in_cluster()) as server:
        show("kubectl", "apply", "-f", JOB_FILE)
        status = follow_job(until={"Running", "Succeeded"})
        say(f"The ranks, which meet at {status['masterAddr']}:{status['masterPort']}")
        print_table([["RANK", "POD", "NODE"], *([each["rank"], each["pod"], each["node"]] for each in status["ranks"])])
        pod = status["ranks"][0]["pod"]
        say(f"kubectl logs --follow {pod}")
        with subprocess.Popen(["kubectl", "logs", "--follow", pod], stdout=subprocess.PIPE, text=True) as logs:
            assert logs.stdout is not None
            follow_training(logs.stdout, lambda: kill_in_pod(pod))
        follow_job(until={"Succeeded"})
        show("kubectl", "get", "trainingjobs")
        print_metrics(server, status["worldSize"])


def locally() -> None:
    say(f"gradkeel run {JOB_FILE}")
    command = ["gradkeel", "run", JOB_FILE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        assert run.stdout is not None
        urls: list[str] = []
        while len(urls) < WORKERS and (line := run.stdout.readline()):
            print(line, end="", flush=True)
            urls += re.findall(r"has metrics at (\S+)", line)
        with prometheus.running(prometheus.sidecars_at(urls)) as server:
            follow_training(run.stdout, lambda: kill_under(run.pid))
            if run.wait() != 0:
                sys.exit(run.returncode)
            print_metrics(server, world_size=3)


if __name__ == "__main__":
    {"cluster": on_cluster, "local": locally}[sys.argv[1]]()
