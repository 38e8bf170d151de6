"""Starts the ranks of each implementation, and collects the timings that their first rank writes to a file.

The command and tests/benchmarks call it. It runs one job at a time, and waits for it to end.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import results
from .results import Timing

# Open MPI's own choice is not always its fastest. The numbers are those of coll_tuned_allreduce_algorithm.
_MPI_ALGORITHMS = {"its own choice": 0, "ring": 4, "segmented ring": 5, "Rabenseifner": 6}


class BenchError(RuntimeError):
    """An implementation's command has failed. `code` is 2 if it refused its input, as for GPUs that cannot be had."""

    def __init__(self, program: str, code: int, output: str) -> None:
        super().__init__(f"{program} exited with code {code}:\n{output.rstrip()}")
        self.code = 2 if code == 2 else 1


def usable_cpus() -> int:
    """Within the container's limit, if there is one."""
    cpus = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else os.uname().machine
    return f"{processor}, {usable_cpus()} CPUs, PyTorch {importlib.metadata.version('torch')}"


def run(command: Sequence[str], variables: Mapping[str, str]) -> str:
    """Returns what it printed."""
    done = subprocess.run(
        command,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != 0:
        raise BenchError(command[0], done.returncode, done.stdout)
    return done.stdout


def collect(command: Callable[[Path], Sequence[str]], variables: Mapping[str, str] | None = None) -> list[Timing]:
    """`command` is given the file that its first rank is to write, in a folder that also takes the run's record."""
    with tempfile.TemporaryDirectory(prefix="gradkeel-bench-") as folder:
        path = Path(folder, "timings.json")
        run(command(path), {"GLOO_SOCKET_IFNAME": "lo", "XDG_STATE_HOME": folder, **(variables or {})})
        return results.load(path)


def torch_ranks(path: Path, setting: str, rounds: int, cases: Sequence[tuple[str, int]]) -> list[str]:
    described = [f"{dtype}:{size}" for dtype, size in cases]
    return [sys.executable, "-m", "gradkeel.bench.torch_ranks", str(path), setting, str(rounds), *described]


def time_one_pod(flags: Sequence[str], setting: str, rounds: int, cases: Sequence[tuple[str, int]]) -> list[Timing]:
    return collect(lambda path: ["gradkeel", "run", *flags, "--", *torch_ranks(path, setting, rounds, cases)])


def time_open_mpi(
    mpirun: str, python: str, ranks: int, setting: str, rounds: int, sizes: Sequence[int]
) -> list[Timing]:
    """Over shared memory, with each of its algorithms."""
    is_oversubscribed = ranks > usable_cpus()
    variables = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": str(int(is_oversubscribed)),
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
        # Or its temporary buffers would be faulted in again at each call.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**32),
    }
    start = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", str(ranks)]
    program = [python, "-m", "gradkeel.bench.mpi_ranks"]

    def time_algorithm(name: str, number: int) -> list[Timing]:
        return collect(
            lambda path: [*start, *program, str(path), setting, str(rounds), name, *map(str, sizes)],
            {**variables, "OMPI_MCA_coll_tuned_allreduce_algorithm": str(number)},
        )

    return [timing for algorithm in _MPI_ALGORITHMS.items() for timing in time_algorithm(*algorithm)]
