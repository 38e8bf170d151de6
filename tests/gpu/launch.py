"""Starts the tests' jobs with `gradkeel run`, keeps their output, and ends them at a deadline.

The runner's main thread calls everything. Each command has a thread that only reads its output.
"""

import contextlib
import ctypes
import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from verdicts import Ending

BUNDLE = Path(__file__).resolve().parent
GRADKEEL = BUNDLE / "bin/gradkeel"
C_RANK = BUNDLE / "bin/allreduce_gpu_in_c"
GRACE_SECONDS = 2  # between a failed job's SIGTERM and its SIGKILL
QUERY_SECONDS = 30
OLDEST_NCCL = 22706  # that the sidecar accepts
RECORDS = tempfile.TemporaryDirectory(prefix="gradkeel-state-")  # of the runs, in place of the user's home


class CannotRun(Exception):
    """A test cannot go on, for the reason in its text."""


def list_gpus():
    listing = subprocess.run([GRADKEEL, "gpus", "-o", "json"], capture_output=True, text=True, timeout=QUERY_SECONDS)
    if listing.returncode != 0:
        raise CannotRun(listing.stderr.strip())
    return json.loads(listing.stdout)["gpus"]


def nccl_version(file):
    version = ctypes.c_int()
    ctypes.CDLL(str(Path(file).resolve())).ncclGetVersion(ctypes.byref(version))
    return version.value


class Job:
    """Commands that run side by side. Leaving its `with` block kills those that still run."""

    def __init__(self, name, commands, log):
        """`commands` are pairs of arguments and variables to add to the environment."""
        self._processes, self._readers, self._lines = [], [], []
        for number, (arguments, variables) in enumerate(commands):
            process = subprocess.Popen(
                list(map(str, arguments)),
                env={**os.environ, "XDG_STATE_HOME": RECORDS.name, **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            self._processes.append(process)
            self._lines.append(lines := [])
            self._readers.append(
                threading.Thread(target=self._read, args=(process, lines, log, f"{name}/{number}"), daemon=True)
            )
            self._readers[-1].start()

    @staticmethod
    def _read(process, lines, log, label):
        with process.stdout:
            for line in process.stdout:
                lines.append((time.time(), line.rstrip("\n")))
                log(f"{label}: {lines[-1][1]}")

    def has_ended(self):
        return any(process.poll() is not None for process in self._processes)

    def finish(self, deadline):
        """Waits for the commands until that time.monotonic()."""
        for process in self._processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
        codes = [process.poll() for process in self._processes]
        if None in codes:
            for process in self._processes:
                process.send_signal(signal.SIGUSR1)  # the ranks print their stacks
            time.sleep(0.5)
        self.kill()
        return Ending(codes, [line for lines in self._lines for line in lines])

    def kill(self):
        """No process outlives `gradkeel run`. One that is stuck in the driver may take long to go, and is left."""
        for process in self._processes:
            process.kill()
        deadline = time.monotonic() + 2 * GRACE_SECONDS
        while self._readers:
            self._readers.pop().join(max(0, deadline - time.monotonic()))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class Machine:
    """Where the jobs run: one worker with all the GPUs, or two workers that share the only one or have none."""

    def __init__(self, gpus, nccl, folder, log, slower):
        self.gpus, self.folder, self.log, self.slower = gpus, folder, log, slower
        self.kind = "cuda" if gpus else "cpu"
        self.nccl_version = nccl_version(nccl) if nccl else None
        self.nccl_is_too_old = bool(nccl) and self.nccl_version < OLDEST_NCCL
        self.shares_gpu = len(gpus) == 1
        self.size = max(2, len(gpus))
        # A folder of its own, so that nothing that lies beside the library comes along.
        libraries = self.new_folder()
        if nccl:
            (libraries / "libnccl.so.2").symlink_to(Path(nccl).resolve())
        self.library_path = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def used_memory(self):
        """Each GPU's bytes in use, whoever holds them."""
        listing = {gpu["uuid"]: gpu for gpu in list_gpus()} if self.gpus else {}
        return [listing[gpu["uuid"]]["memory"]["used"] for gpu in self.gpus]

    def start(self, name, command, variables=None, sidecar_variables=None, **spec):
        def listed(values):
            return [{"name": key, "value": str(value)} for key, value in values.items()]

        nodes = "a" if len(self.gpus) > 1 else "ab"
        indices = [gpu["index"] for gpu in self.gpus]
        trainer = {
            "name": "trainer",
            "command": list(map(str, command)),
            "env": listed({"NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"), **(variables or {})}),
        }
        spec = {
            "workers": [{"node": node, "gpus": indices} if indices else {"cpuRanks": 1} for node in nodes],
            "backoffLimit": 0,
            "sidecar": {
                "env": listed(
                    {"LD_LIBRARY_PATH": self.library_path, "GRADKEEL_LOG_LEVEL": "info", **(sidecar_variables or {})}
                )
            },
            "template": {"spec": {"containers": [trainer], "terminationGracePeriodSeconds": GRACE_SECONDS}},
            **spec,
        }
        file = self.new_folder() / "job.json"
        head = {"apiVersion": "gradkeel.io/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "test-gpu"}}
        file.write_text(json.dumps({**head, "spec": spec}))
        if len(nodes) == 1:
            return Job(name, [([GRADKEEL, "run", file], {})], self.log)

        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            master = f"127.0.0.1:{probe.getsockname()[1]}"
        shared = {"GRADKEEL_SECRET": secrets.token_hex(16), "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
        shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        commands = [
            ([GRADKEEL, "run", file, "--worker", worker, "--master", master], {**shared, "NCCL_HOSTID": node})
            for worker, node in enumerate(nodes)
        ]
        return Job(name, commands, self.log)
