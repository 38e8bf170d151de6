"""The parts of compare.py that time single collectives. In each, gradkeel's job and Open MPI's take turns."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cpu_quota

from gradkeel.bench import launch, plan, results
from gradkeel.bench.plan import Case, Plan
from gradkeel.bench.results import OURS
from support import jobs

KIB, MIB = 2**10, 2**20
PEERS = ("gloo", "mpi")
OTHER_OPERATIONS = [plan.ALL_GATHER, plan.REDUCE_SCATTER, plan.BROADCAST, plan.ALL_TO_ALL]


@dataclasses.dataclass(frozen=True)
class Options:
    """What is None is the part's own choice."""

    extras: Path  # the programs of bench.extra.yml
    rounds: int | None = None
    ranks: list[int] | None = None  # in all pods together
    sizes: list[int] | None = None
    peers: tuple[str, ...] = PEERS

    def cases(self, sizes, **fields):
        return [Case(size, with_peer="gloo" in self.peers, **fields) for size in self.sizes or sizes]


def in_one_pod(options, ranks, ours, theirs):
    """Times the first plan through torch.distributed, and the second through mpi4py."""
    started = [launch.Job(["gradkeel", "run", "--cpu-ranks", str(ranks), "--", *launch.torch_ranks(ours)], ranks)]
    if "mpi" in options.peers:
        program = launch.mpi_ranks(str(options.extras / "python"), theirs)
        started.append(launch.open_mpi_job(str(options.extras / "mpirun"), ranks, program))
    return [timing for timings in launch.time_in_turns(started) for timing in timings]


def in_two_pods(ranks_each, ours):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "timings.json")
        job = jobs.write(Path(folder), jobs.job([*launch.torch_ranks(ours), str(path), ""], [ranks_each] * 2))
        launch.run(["gradkeel", "run", str(job)], launch.job_variables(folder) | launch.MEMORY)
        return results.load(path)


def two_pods_setting(ranks_each):
    return f"2 pods of {ranks_each} rank{'s' * (ranks_each > 1)}"


def one_pod(options):
    cases = options.cases([4 * KIB, MIB, 25 * MIB, 128 * MIB])
    halves = [] if options.sizes else options.cases([25 * MIB], dtype="bfloat16")
    timings = []
    for ranks in options.ranks or [2, 4]:
        theirs = Plan(f"{ranks} ranks", cases, options.rounds or 9)
        timings += in_one_pod(options, ranks, dataclasses.replace(theirs, cases=cases + halves), theirs)
    return timings


def collectives(options):
    cases = [case for each in OTHER_OPERATIONS for case in options.cases([MIB, 25 * MIB], operation=each)]
    timings = []
    for ranks in options.ranks or [2, 4]:
        if uneven := [case.size for case in cases if case.size % (4 * ranks)]:
            sys.exit(f"{uneven[0]} bytes cannot be cut into {ranks} equal parts of float32")
        # Shorter rounds than usual, since each call needs an output of its own.
        both = Plan(f"{ranks} ranks", cases, options.rounds or 7, round_seconds=0.008)
        timings += in_one_pod(options, ranks, both, both)
    return timings


def compile_c(program, prefix, *flags):
    """Builds all_reduce_time.c against the headers and the library under `prefix`."""
    source, libraries = Path(__file__).with_name("all_reduce_time.c"), prefix / "lib"
    command = [os.environ["CC"], "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", program, f"-I{prefix}/include"]
    subprocess.run([*command, f"-L{libraries}", f"-Wl,-rpath,{libraries}", *flags], check=True)
    return str(program)


def from_c(options):
    sizes = options.sizes or [4, 4 * KIB, MIB]
    arguments = [str(each) for each in [options.rounds or 9, plan.ROUND_SECONDS, *sizes]]
    parameter, algorithms = plan.MPI_ALGORITHMS[plan.ALL_REDUCE]
    timings = []
    with tempfile.TemporaryDirectory() as folder:
        ours = compile_c(Path(folder, "gradkeel"), jobs.DIST, "-lgradkeel")
        if "mpi" in options.peers:
            theirs = compile_c(Path(folder, "mpi"), options.extras.parent, "-DWITH_MPI", "-lmpi")
        for ranks in options.ranks or [2]:
            started = {
                (OURS, ""): launch.Job(["gradkeel", "run", "--cpu-ranks", str(ranks), "--", ours, *arguments], ranks)
            }
            for name, number in algorithms.items() if "mpi" in options.peers else ():
                forced = {f"OMPI_MCA_{parameter}": str(number)}
                mpirun = str(options.extras / "mpirun")
                started["Open MPI", name] = launch.open_mpi_job(mpirun, ranks, [theirs, *arguments], forced)
            for (name, variant), unnamed in zip(started, launch.time_in_turns(list(started.values())), strict=True):
                for each in unnamed:
                    work = Case(each.size).work(f"{ranks} ranks from C")
                    timings.append(dataclasses.replace(each, work=work, implementation=name, variant=variant))
    return timings


def with_few_cpus(options, prefix, limit, round_seconds):
    timings = []
    for ranks in options.ranks or [4]:
        ours = Plan(f"{ranks} ranks {limit}", options.cases([4 * KIB, 25 * MIB]), options.rounds or 5, round_seconds)
        timings += launch.time_alone(
            [*prefix, "gradkeel", "run", "--cpu-ranks", str(ranks), "--", *launch.torch_ranks(ours)]
        )
    return timings


def one_cpu(options):
    prefix = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    return with_few_cpus(options, prefix, "on 1 CPU", plan.ROUND_SECONDS)


def quota(options):
    try:
        with cpu_quota.limited(0.5) as prefix:
            # A round lasts for several of the quota's periods, or it might never be throttled.
            return with_few_cpus(options, prefix, "limited to 0.5 CPU", 10 * cpu_quota.PERIOD_US / 1e6)
    except cpu_quota.CannotLimit as error:
        print(f"This host cannot limit CPU time, so that part is left out: {error}", file=sys.stderr)
        return []


def two_pods(options):
    timings = []
    for ranks in options.ranks or [4]:
        ours = Plan(two_pods_setting(ranks // 2), options.cases([4 * KIB, 25 * MIB]), options.rounds or 9)
        timings += in_two_pods(ranks // 2, ours)
    return timings
