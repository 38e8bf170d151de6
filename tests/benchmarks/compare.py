"""Measures gradkeel beside its peers, for docs/performance.md. `make bench` runs it.

python tests/benchmarks/compare.py EXTRAS FOLDER [PART...]

EXTRAS is the folder of the programs of tests/benchmarks/bench.extra.yml. The table, the JSON and the plot go to FOLDER.
"""

import argparse
import functools
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import goodput
import operator_scale
import psutil
import save_cost
import shaped_link

from gradkeel.bench import launch, results
from gradkeel.bench.results import OURS, Timing

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
import cpu_quota  # noqa: E402

from support import jobs  # noqa: E402
from support.api_server import api_server  # noqa: E402

KIB, MIB = 2**10, 2**20
ROUNDS = 9
MAX_STOLEN, TRIES = 0.03, 2
SIZES = [4 * KIB, MIB, 25 * MIB, 128 * MIB]
START_UP = "From the command to the first collective"
PODS = "From applying a job until its 1,000 pods exist"


def goals():
    wanted = {
        ("2 pods of 2 ranks, 25 MiB", "", "Gloo"): 2,
        ("2 pods of 2 ranks at 1 Gbit/s, 25 MiB", "", "Line rate"): 0.9,
        ("DDP step of VGG-11", "", "Gloo"): 1,
        ("DDP step of VGG-11", "share_buckets", "Gloo"): 1,
        ("KVStore.pushpull of GPT-2", "", "Gloo"): 3,
        ("BalancedOptimizer step of VGG-11", "", "ZeRO"): 1.5,
        (START_UP, "", "torchrun"): 1.5,
        (PODS, "", "Indexed Job"): 1,
    }
    for ranks in ["2 ranks", "4 ranks"]:
        wanted[f"{ranks}, 4 KiB", "", "Gloo"] = 8
        for work in (f"{ranks}, {size} MiB" for size in [1, 25, 128]):
            wanted |= {(work, "", "Gloo"): 3, (work, "shared", "Gloo"): 6}
        for work in (f"{ranks}, {size} MiB" for size in [25, 128]):
            wanted |= {(work, "", "Open MPI"): 1, (work, "shared", "Open MPI"): 2}
    return wanted


def one_pod(extras):
    timings = []
    for ranks in [2, 4]:
        cases = [*(("float32", size) for size in SIZES), ("bfloat16", 25 * MIB)]
        setting = f"{ranks} ranks"
        timings += launch.time_one_pod(["--cpu-ranks", str(ranks)], setting, ROUNDS, cases)
        timings += launch.time_open_mpi(f"{extras}/mpirun", f"{extras}/python", ranks, setting, ROUNDS, SIZES)
    return timings


def four_ranks(prefix, setting):
    cases = [("float32", 4 * KIB), ("float32", 25 * MIB)]
    start = [*prefix, "gradkeel", "run", "--cpu-ranks", "4", "--"]
    return launch.collect(lambda path: [*start, *launch.torch_ranks(path, setting, 5, cases)])


def one_cpu():
    return four_ranks(["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))], "4 ranks on 1 CPU")


def quota():
    try:
        with cpu_quota.limited(0.5) as prefix:
            return four_ranks(prefix, "4 ranks limited to 0.5 CPU")
    except cpu_quota.CannotLimit as error:
        print(f"This host cannot limit CPU time, so that part is left out: {error}", file=sys.stderr)
        return []


def two_pods():
    def command(path):
        rank = launch.torch_ranks(path, "2 pods of 2 ranks", ROUNDS, [("float32", 4 * KIB), ("float32", 25 * MIB)])
        return ["gradkeel", "run", str(jobs.write(path.parent, jobs.job(rank, [2, 2])))]

    return launch.collect(command)


def link():
    try:
        return launch.collect(lambda path: [sys.executable, str(HERE / "shaped_link.py"), str(path)])
    except launch.BenchError as error:
        if error.code != shaped_link.CANNOT_SHAPE:
            raise
        print(f"This host cannot shape a link, so that part is left out: {error}", file=sys.stderr)
        return []


def training(work):
    start = ["gradkeel", "run", "--cpu-ranks", "2", "--", sys.executable, str(HERE / "training.py")]
    return launch.collect(lambda path: [*start, str(path), work])


def start_up():
    def torchrun():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # A fixed port spares it the rendezvous of --standalone.
        return ["torchrun", "--nproc-per-node", "2", "--master-port", str(port), script, "gloo"]

    def gradkeel():
        return ["gradkeel", "run", "--cpu-ranks", "2", "--", sys.executable, script, "gradkeel"]

    script = str(HERE / "first_collective.py")
    timings = {gradkeel: Timing(START_UP, OURS, "", []), torchrun: Timing(START_UP, "torchrun", "", [])}
    for _ in range(5):
        for command, timing in timings.items():
            words, start = command(), time.monotonic()
            lines = launch.run(words, {"GLOO_SOCKET_IFNAME": "lo"}).splitlines()
            (end,) = (float(line.split()[-1]) for line in lines if "finished at" in line)
            timing.seconds.append(end - start)
    return list(timings.values())


def pod_creation():
    with tempfile.TemporaryDirectory() as folder, api_server(Path(folder)) as api:
        creation = operator_scale.PodCreation(api, 1000)
        ours, theirs = zip(*((creation.gradkeel(), creation.indexed_job()) for _ in range(5)), strict=True)
    return [Timing(PODS, OURS, "", list(ours)), Timing(PODS, "Indexed Job", "", list(theirs))]


def with_little_steal_time(part, tries=TRIES):
    """Returns its result, and the share of the CPUs' time that a hypervisor gave to other machines meanwhile."""
    for _ in range(tries):
        start, before = time.monotonic(), psutil.cpu_times().steal
        result = part()
        stolen = (psutil.cpu_times().steal - before) / (time.monotonic() - start) / os.cpu_count()
        if stolen <= MAX_STOLEN:
            break
    return result, stolen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("extras")
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    options = parser.parse_args()
    parts = {
        "one-pod": functools.partial(one_pod, options.extras),
        "crowded": one_cpu,
        "quota": quota,
        "two-pods": two_pods,
        "link": link,
        **{work: functools.partial(training, work) for work in ["ddp", "store", "optimizer"]},
        "start-up": start_up,
        "operator": pod_creation,
    }
    # These have tables and JSON of their own, and take too long to repeat.
    reports = {"save": save_cost.report, "goodput": goodput.report}
    names = [*parts, *reports]
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(names)}")

    machine = launch.describe_machine()
    print(machine)
    everything, tables = [], []
    for name in options.parts or names:
        if name in reports:
            arguments = ["--json", str(options.folder / f"{name}.json")]
            table, stolen = with_little_steal_time(functools.partial(reports[name], arguments), tries=1)
        else:
            timings, stolen = with_little_steal_time(parts[name])
            comparisons = results.compare(timings, goals())
            everything += comparisons
            table = results.as_table(comparisons) if comparisons else ""
        if table:
            tables.append(f"{table}\n\nStolen CPU time: {stolen:.1%}")
            print(f"\n{tables[-1]}", flush=True)
    options.folder.mkdir(parents=True, exist_ok=True)
    report, plot = options.folder / "results.json", options.folder / "results.svg"
    report.write_text(results.as_json(everything, machine))
    (options.folder / "results.md").write_text("\n\n".join([machine, *tables]) + "\n")
    if everything:
        launch.run([f"{options.extras}/python", "-m", "gradkeel.bench.plot", str(report), str(plot)], {})
    print(f"\nThe results are in {options.folder}")


if __name__ == "__main__":
    main()
