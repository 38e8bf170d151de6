"""`gradkeel stacks`. tests/cluster/test_commands.py has it on a real cluster."""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from support import jobs
from support.jobs import gradkeel, job, started, wait_for, write
from support.process_tree import sidecars_of
from support.records import output_of, refusal

# Each rank ends up in the function that its argument names.
SCRIPT = """
import ctypes, os, sys, time
from gradkeel._client import connect

def load_batch():
    connect(); print(os.getpid(), os.environ["GRADKEEL_METRICS_URL"]); time.sleep(999)

def before_connecting():
    print(os.getpid(), "-"); time.sleep(999)

def holding_the_gil():
    connect(); print(os.getpid(), "-"); [ctypes.PyDLL(None).sleep(999) for _ in range(99)]

globals()[sys.argv[1 + int(os.environ["RANK"])]]()
"""


def command_for(folder, *functions):
    (folder / "train.py").write_text(SCRIPT)
    return [sys.executable, str(folder / "train.py"), *functions]


def ready(process, ranks):
    """Each rank's process id and metrics URL."""
    return {int(words[1][:-1]): words[2:] for words in (process.stdout.readline().split() for _ in range(ranks))}


def innermost(text):
    """For each merged stack, its ranks and the script's last function in it, or why there is none."""
    parts = re.split(r"^ranks? ([\d, -]+):", text, flags=re.M)[1:]
    return {
        ranks: [stack.strip(), *re.findall(r'train\.py", line \d+, in (\w+)', stack)][-1]
        for ranks, stack in zip(parts[::2], parts[1::2], strict=True)
    }


def wait_for_stacks(name, expected):
    """A rank may still be inside print()."""
    wait_for(lambda: innermost(output_of("stacks", name)) == expected, f"the stacks {expected}")


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_every_rank_is_shown_with_equal_stacks_merged_and_the_job_goes_on(tmp_path, strategy):
    functions = ["load_batch", "before_connecting", "load_batch", "holding_the_gil", "load_batch", "load_batch"]
    document = job(command_for(tmp_path, *functions), [2, 4], restartStrategy=strategy)
    with started(write(tmp_path, document), "--name", "mt") as process:
        ranks = ready(process, 6)
        psutil.Process(int(ranks[5][0])).suspend()
        expected = {"0, 2, 4": "load_batch", "1": "before_connecting", "3": "holding_the_gil"}
        wait_for_stacks("mt", {**expected, "5": "no stack (frozen by a signal or a debugger)"})
        psutil.Process(int(ranks[5][0])).resume()
        assert process.poll() is None
        assert all(psutil.pid_exists(int(pid)) for pid, _ in ranks.values())

        # The metrics port gives out no stack, even just after they were gathered.
        server = ranks[0][1].removesuffix("/metrics")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(f"{server}/stacks")
        assert not any(b"load_batch" in opener.open(server + path).read() for path in ("/metrics", "/late"))


def test_a_program_that_is_not_python_is_left_alone():
    with started("--cpu-ranks", 2, "--", *jobs.shell("echo up; exec sleep 999")) as process:
        process.stdout.readline(), process.stdout.readline()
        assert output_of("stacks", process.pid) == "ranks 0-1: no stack (not connected to the sidecar)\n"
        assert process.poll() is None


def test_one_machine_shows_the_ranks_of_all(tmp_path, store):
    path = write(tmp_path, job(command_for(tmp_path, "load_batch", "before_connecting"), [1, 1]))
    with socket.socket() as reservation, contextlib.ExitStack() as stack:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{reservation.getsockname()[1]}"
        workers = [stack.enter_context(started(path, "--worker", each, "--master", master)) for each in (0, 1)]
        for each in workers:
            ready(each, 1)
        wait_for_stacks("job-1", {"0": "load_batch", "1": "before_connecting"})
        (sidecar,) = sidecars_of(workers[1])
        sidecar.suspend()
        stacks = innermost(output_of("stacks", workers[0].pid))
        sidecar.resume()
        assert stacks == {"0": "load_batch", "1": "no stack (the sidecar does not answer)"}

        # A run that the shared home knows of, but that has no process here.
        record = json.loads((store / "job-1/worker-0/run.json").read_text())
        (store / "far/worker-0").mkdir(parents=True)
        (store / "far/worker-0/alive").symlink_to(store / "job-1/worker-0/alive")
        write(store / "far/worker-0", {**record, "host": "gpu-7", "slurmStep": "12.0"}, "run.json")
        assert "is on gpu-7; run this command there, as with: srun --overlap --jobid 12 " in refusal("stacks", "far")


@contextlib.contextmanager
def cluster_with(folder, training_job, pods):
    """Yields the kubeconfig of a server that has just these."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_job = self.path.endswith("/trainingjobs/job")
            body = json.dumps(training_job if is_job else {"items": pods if "/pods" in self.path else [training_job]})
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u", "namespace": "team"}}],
            "clusters": [{"name": "k", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
        }
        try:
            yield str(write(folder, config, "kubeconfig"))
        finally:
            server.shutdown()


def test_a_training_jobs_stacks_come_from_the_launcher_in_a_running_pod(tmp_path, monkeypatch):
    """A local run stands for the pods, and a script for kubectl, whose first pod does not answer."""
    document = job(command_for(tmp_path, "load_batch"), [1, 1, 1])
    rendered = json.loads(output_of("render", "-o", "json", write(tmp_path, document)))["items"]
    pods = [each for each in rendered if each["kind"] == "Pod"]
    document["metadata"]["namespace"] = "team"
    names = [each["metadata"]["name"] for each in pods]
    launcher = pods[0]["spec"]["containers"][0]["command"]
    socket_path = re.search(r"/gradkeel/[\w/]+\.sock", " ".join(launcher))[0]

    with (
        cluster_with(tmp_path, document, pods) as kubeconfig,
        started("--cpu-ranks", 1, "--", *command_for(tmp_path, "load_batch")) as process,
    ):
        monkeypatch.setenv("KUBECONFIG", kubeconfig)
        assert "TrainingJob job has no running pod (Pending)" in refusal("stacks", "job")
        out_of_range = refusal("logs", "job", "--rank", 3)
        assert "job has ranks 0 to 2, not 3" in out_of_range
        assert "no run called" not in out_of_range
        for pod in pods[1:]:
            pod["spec"]["containers"].insert(0, {"name": "mesh-proxy"})
            pod["status"] = {"containerStatuses": [{"name": "trainer", "state": {"running": {}}}]}
        assert "need kubectl" in refusal("stacks", "job", env={**os.environ, "PATH": str(jobs.DIST / "bin")})

        local_socket = psutil.Process(int(ready(process, 1)[0][0])).environ()["GRADKEEL_SOCKET"]
        (tmp_path / "kubectl").write_text(
            f'#!/bin/sh\necho "$@" >&2\ncase "$*" in *pod/{names[1]}*) exit 1;; esac\n'
            f"exec gradkeel-launcher --stacks {local_socket}\n"
        )
        (tmp_path / "kubectl").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        result = gradkeel("stacks", "job")
        assert innermost(result.stdout) == {"0": "load_batch"}
        assert result.stderr.splitlines() == [
            f"--namespace=team exec --container=trainer pod/{name} -- {launcher[0]} --stacks {socket_path}"
            for name in names[1:]
        ]

        # Runs and jobs share one list, and a cluster that has gone does not hide the runs.
        assert re.search(r"\ntrain-1 .* Running .*\njob +namespace team ", output_of("ls"))
    without = gradkeel("ls")
    assert (without.returncode, len(without.stdout.splitlines())) == (0, 2)
    assert "warning: TrainingJobs are left out: cannot reach the cluster" in without.stderr
