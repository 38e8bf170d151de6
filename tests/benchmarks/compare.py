"""Measures gradkeel beside its peers, for docs/performance.md. `make bench` runs it.

python tests/benchmarks/compare.py EXTRAS FOLDER [PART...] [OPTION...]

EXTRAS is the folder of the programs of tests/benchmarks/bench.extra.yml. The table, the JSON and the plot go to FOLDER.
"""

import argparse
import functools
import itertools
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))
import collective_times
import goodput
import operator_scale
import psutil
import save_cost
import shaped_link
import sweep
from reports import positive

from gradkeel.bench import launch, results
from gradkeel.bench.__main__ import parse_sizes
from gradkeel.bench.results import OURS, Timing
from support.api_server import api_server

HERE = Path(__file__).resolve().parent
MAX_STOLEN, TRIES = 0.03, 2
START_UP = "From the command to the first collective"
PODS = "From applying a job until its 1,000 pods exist"
COLLECTIVES = {
    "c": collective_times.from_c,
    "one-pod": collective_times.one_pod,
    "collectives": collective_times.collectives,
    "crowded": collective_times.one_cpu,
    "quota": collective_times.quota,
    "two-pods": collective_times.two_pods,
}
ADJUSTABLE = [*COLLECTIVES, "sweep"]


def goals():
    """The least ratio that is wanted, by work, gradkeel's variant and peer."""
    wanted = {
        ("2 ranks from C, 4 KiB", "", "Open MPI"): 0.8,
        ("2 ranks, 4 KiB", "", "Open MPI"): 1 / 6,
        ("2 pods of 2 ranks, 25 MiB", "", "Gloo"): 2,
        ("2 pods of 2 ranks at 1 Gbit/s, 25 MiB", "", "Line rate"): 0.9,
        ("2 pods of 2 ranks at 1 Gbit/s with bfloat16, 25 MiB", "", "Uncompressed"): 1.8,
        ("2 pods of 2 ranks at 1 Gbit/s with tls, 25 MiB", "", "Line rate"): 0.9,
        ("2 pods of 1 rank at 1 Gbit/s with 10 ms of delay, 128 MiB", "", "Line rate"): 0.9,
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
        wanted[f"{ranks}, 1 MiB", "", "Open MPI"] = 1
        for operation, size, peer in itertools.product(
            collective_times.OTHER_OPERATIONS, [1, 25], ["Gloo", "Open MPI"]
        ):
            wanted[f"{ranks}, {operation} of {size} MiB", "", peer] = 1
    return wanted | {("2 ranks, 25 MiB", "", "Gloo"): 8, ("4 ranks, 25 MiB", "", "Gloo"): 6}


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
        ours, theirs = operator_scale.PodCreation(api, 1000).in_turns()
    print(f"\n{PODS}. {operator_scale.describe_paired_ratio(ours, theirs)}")
    return [Timing(PODS, OURS, "", ours), Timing(PODS, "Indexed Job", "", theirs)]


def with_little_steal_time(part, tries=TRIES):
    """Returns its result, and the share of the CPUs' time that a hypervisor gave to other machines meanwhile."""
    for _ in range(tries):
        start, before = time.monotonic(), psutil.cpu_times().steal
        result = part()
        stolen = (psutil.cpu_times().steal - before) / (time.monotonic() - start) / os.cpu_count()
        if stolen <= MAX_STOLEN:
            break
    return result, stolen


def rank_counts(text):
    if not set(text.split(",")) <= {"2", "4", "8", "16"}:
        raise argparse.ArgumentTypeError(f"must be a list of 2, 4, 8 or 16, not {text}")
    return [int(word) for word in text.split(",")]


def peer_names(text):
    names = () if text == "none" else tuple(text.split(","))
    if not set(names) <= set(collective_times.PEERS):
        raise argparse.ArgumentTypeError(f"must be none, or a list of gloo and mpi, not {text}")
    return names


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("extras", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*")
    shorter = parser.add_argument_group(f"options for a shorter run of {', '.join(ADJUSTABLE)}")
    shorter.add_argument("--rounds", type=positive(int), metavar="N")
    shorter.add_argument("--ranks", type=rank_counts, metavar="LIST", help="in all pods together, such as 2 or 2,4")
    shorter.add_argument("--sizes", type=parse_sizes, metavar="LIST", help="such as 4Ki,1Mi")
    shorter.add_argument("--peers", type=peer_names, metavar="LIST", help="of gloo and mpi, or none")
    return parser


def main():
    parser = make_parser()
    options = parser.parse_intermixed_args()
    given = {name: getattr(options, name) for name in ["rounds", "ranks", "sizes", "peers"]}
    given = {name: value for name, value in given.items() if value is not None}
    chosen = collective_times.Options(options.extras, **given)
    parts = {
        **{name: functools.partial(part, chosen) for name, part in COLLECTIVES.items()},
        "link": link,
        **{work: functools.partial(training, work) for work in ["ddp", "store", "optimizer"]},
        "start-up": start_up,
        "operator": pod_creation,
    }
    # These have tables and JSON of their own, and take too long to repeat.
    reports = {
        "sweep": functools.partial(sweep.report, chosen, options.folder),
        "save": functools.partial(save_cost.report, ["--json", str(options.folder / "save.json")]),
        "goodput": functools.partial(goodput.report, ["--json", str(options.folder / "goodput.json")]),
    }
    names = [*parts, *reports]
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(names)}")
    if given and not set(options.parts or names) <= set(ADJUSTABLE):
        parser.error(f"--{next(iter(given))} is only for these parts, so name some: {', '.join(ADJUSTABLE)}")

    machine = launch.describe_machine()
    print(machine)
    everything, tables = [], []
    for name in options.parts or names:
        if name in reports:
            table, stolen = with_little_steal_time(reports[name], tries=1)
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
