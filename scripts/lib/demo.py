"""What `make demo` shows once gradkeel is built: demo.py cluster|local.

Either needs four simulated GPUs: on node-0 of the cluster, or on this machine.
"""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil

import prometheus

HANG_FILE = "examples/hang.yaml"
JOB_FILE = "examples/digits.yaml"
WORKERS = 2
TIMEOUT_SECONDS = 600
KILL_AT = re.compile(r"epoch +5/")
# The first pod has one rank. Its standbys have another name.
KILL_THE_PODS_RANK = "kill -KILL $(grep -lsx python /proc/[0-9]*/comm | cut -d/ -f3)"

HANG_REPORT = re.compile(r"rank \d+ has waited ")
NEXT = f"""
Put scripts/dev before each command, or install gradkeel with `pip install .`

  Make the job hang again on this machine, and leave it running:
    scripts/dev --sim-gpus 4 gradkeel run {HANG_FILE}
  In a second terminal:
    gradkeel ls                    your runs, and your TrainingJobs
    gradkeel logs hang --rank 1    one rank's output, also after the run
    gradkeel stacks hang           where every rank is now
    gradkeel top                   memory and waiting, live

  Will a model fit? This also takes a Hugging Face model's folder:
    gradkeel plan examples/models/gpt2.yaml --devices 4 --precision bf16-mixed --capacity 16Gi

  Run your own script here, or send its folder to a cluster with no image to build:
    gradkeel run --gpus 2,3 -- python train.py
    gradkeel submit --image YOUR_PYTORCH_IMAGE --gpu-count 8 -- python train.py

README.md goes on from here."""


def say(text: str) -> None:
    print(f"==> {text}", flush=True)


def show(*command: str) -> None:
    say(" ".join(command))
    subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        print("   ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), flush=True)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", flush=True)


def show_hang(command: list[str], top: list[str]) -> None:
    """Prints the job's output up to the sidecar's report of the hang, shows `top`, and then ends the command."""
    say(" ".join(command))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        output = job.stdout
        assert output is not None
        printing = threading.Thread(target=print_lines, args=[output])
        try:
            for line in output:
                print(line, end="", flush=True)
                if HANG_REPORT.search(line):
                    break
            else:
                sys.exit("The job ended before its hang was reported")
            printing.start()
            time.sleep(0.5)  # so that the report's other lines come before the next heading
            say("The program has no gradkeel in it, yet the sidecar names the rank, its GPU and the line")
            show(*top)
            say("Stopping the job. Left alone, it would fail at its hangTimeoutSeconds, with the same report")
        finally:
            job.terminate()
        printing.join()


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


def follow_job(name: str, until: set[str]) -> Any:
    """Prints each change of the job's state, and returns its status once it is in one of these phases."""
    shown = ""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        status = json.loads(subprocess.check_output(["kubectl", "get", "tj", name, "-o", "json"])).get("status", {})
        if "phase" in status and shown != (shown := f"{status['phase']}: {status['message']}"):
            print(shown, flush=True)
        if status.get("phase") in until:
            return status
        if status.get("phase") == "Failed":
            break
        time.sleep(0.5)
    sys.exit(f"The job did not succeed. {shown}")


def print_metrics(server: prometheus.Prometheus, world_size: int) -> None:
    def highest(series: str, labels: str = "") -> dict[int, tuple[dict[str, str], float]]:
        return server.by_rank(f'max_over_time({series}{{training_job="digits",{labels}}}[1h])')

    say("Memory per rank, as Prometheus scraped it from the sidecars")
    used = highest("gradkeel_device_memory_used_bytes")
    buffers = highest("gradkeel_device_memory_bytes", 'holder="aggregation"')
    reduced = highest("gradkeel_collective_bytes_total", 'op="allreduce"')
    if len(reduced) != world_size:
        sys.exit(f"Prometheus has scraped {len(reduced)} of the {world_size} ranks")
    rows = [
        [rank, used[rank][0]["node"], *(f"{series[rank][1] / 2**20:.1f} MiB" for series in (used, buffers, reduced))]
        for rank in range(world_size)
    ]
    print_table([["RANK", "NODE", "MEMORY", "OF IT, SHARED BUFFERS", "ALL-REDUCED"], *rows])


def hang_on_cluster() -> None:
    show("kubectl", "apply", "-f", HANG_FILE)
    pod = follow_job("hang", until={"Running"})["ranks"][0]["pod"]
    show_hang(["kubectl", "logs", "--follow", pod], top=["gradkeel", "top", "hang", "--namespace", "default", "--once"])
    show("kubectl", "delete", "trainingjob", "hang", "--wait=false")


def hang_locally() -> None:
    show("gradkeel", "gpus")
    show_hang(["gradkeel", "run", HANG_FILE], top=["gradkeel", "top", "hang", "--once"])


def train_on_cluster() -> None:
    with prometheus.running(prometheus.sidecars_in_cluster()) as server:
        show("kubectl", "apply", "-f", JOB_FILE)
        status = follow_job("digits", until={"Running", "Succeeded"})
        say(f"The ranks, which meet at {status['masterAddr']}:{status['masterPort']}")
        print_table([["RANK", "POD", "NODE"], *([each["rank"], each["pod"], each["node"]] for each in status["ranks"])])
        pod = status["ranks"][0]["pod"]
        say(f"kubectl logs --follow {pod}")
        with subprocess.Popen(["kubectl", "logs", "--follow", pod], stdout=subprocess.PIPE, text=True) as logs:
            assert logs.stdout is not None
            follow_training(logs.stdout, lambda: kill_in_pod(pod))
        follow_job("digits", until={"Succeeded"})
        show("kubectl", "get", "trainingjob", "digits")
        print_metrics(server, status["worldSize"])


def train_locally() -> None:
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


def main(place: str) -> None:
    hang, train = {"cluster": (hang_on_cluster, train_on_cluster), "local": (hang_locally, train_locally)}[place]
    print(flush=True)
    say("Part 1 of 2: a job asks for GPUs 3, 1 and 2 by name, and then hangs. The GPUs are simulated")
    hang()
    print(flush=True)
    say("Part 2 of 2: PyTorch trains on CPUs, loses a rank, and goes on from its last step")
    train()
    print(flush=True)
    say("What to try next")
    print(NEXT, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
