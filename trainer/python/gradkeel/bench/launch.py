"""Starts the ranks of each implementation, and collects the timings that their first rank writes to a file.

The command and tests/benchmarks call it. Each call returns when its jobs have ended.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from . import results, turns
from .plan import Plan
from .results import Timing

# Every implementation gets the same kind of memory.
MEMORY = {
    # NumPy asks for huge pages, and PyTorch does not.
    "NUMPY_MADVISE_HUGEPAGE": "0",
    # Or the peers' temporary buffers would be faulted in again at each call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """Its command is given two more words: the file that its first rank is to write, and its socket for turns."""

    command: Sequence[str]
    ranks: int
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)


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


def job_variables(folder: str) -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": "lo", "XDG_STATE_HOME": folder}


def collect(command: Callable[[Path], Sequence[str]], variables: Mapping[str, str] | None = None) -> list[Timing]:
    """`command` is given the file that its first rank is to write, in a folder that also takes the run's record."""
    with tempfile.TemporaryDirectory(prefix="gradkeel-bench-") as folder:
        path = Path(folder, "timings.json")
        run(command(path), {**job_variables(folder), **(variables or {})})
        return results.load(path)


def torch_ranks(plan: Plan) -> list[str]:
    return [sys.executable, "-m", "gradkeel.bench.torch_ranks", plan.as_json()]


def mpi_ranks(python: str, plan: Plan) -> list[str]:
    # Under `-m mpi4py`, one rank's exception ends all ranks.
    return [python, "-m", "mpi4py", "-m", "gradkeel.bench.mpi_ranks", plan.as_json()]


def open_mpi_job(mpirun: str, ranks: int, program: Sequence[str], variables: Mapping[str, str] | None = None) -> Job:
    """Over shared memory. Like those of `gradkeel run`, its ranks are not bound to CPUs."""
    settings = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": str(int(ranks > usable_cpus())),
        "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    }
    start = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(ranks)]
    return Job([*start, *program], ranks, {**settings, **(variables or {})})


def time_alone(command: Sequence[str], variables: Mapping[str, str] | None = None) -> list[Timing]:
    """The command is as a job's."""
    return collect(lambda path: [*command, str(path), ""], {**MEMORY, **(variables or {})})


@dataclasses.dataclass
class _StartedJob:
    program: str
    process: subprocess.Popen[bytes]
    ranks: turns.Ranks
    folder: Path

    def await_success(self) -> None:
        if self.process.wait() != 0:
            raise BenchError(self.program, self.process.returncode, (self.folder / "output").read_text())


@contextlib.contextmanager
def _started(job: Job) -> Iterator[_StartedJob]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gradkeel-bench-")))
        ranks = stack.enter_context(contextlib.closing(turns.Ranks(str(folder / "turns"), job.ranks)))
        process = subprocess.Popen(
            [*job.command, str(folder / "timings.json"), str(folder / "turns")],
            env={**os.environ, **job_variables(str(folder)), **MEMORY, **job.variables},
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context((folder / "output").open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        yield _StartedJob(job.command[0], process, ranks, folder)


def time_in_turns(jobs: Sequence[Job]) -> list[list[Timing]]:
    """Starts all the jobs, and lets each make one round in turn. Returns each job's timings."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(_started(job)) for job in jobs]
        running = collections.deque(started)
        for each in started:
            if not each.ranks.await_start(each.process):
                each.await_success()
                running.remove(each)
        while running:
            each = running.popleft()
            if each.ranks.give_turn():
                running.append(each)
            else:
                each.await_success()
        return [results.load(each.folder / "timings.json") for each in started]
