"""Measures how long `Checkpointer.save` blocks, and the sidecars' memory, for GPT-2 with AdamW under DDP.

It is compared with a plain copy of a rank's share, and with `torch.distributed.checkpoint.async_save`. At full size,
4 ranks need about 19 GiB of memory. `make bench PARTS=save` runs it with the defaults.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import reports

from gradkeel.bench import launch, results

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from support import jobs  # noqa: E402

PLAIN_COPY, ASYNC_SAVE, TUNED_ASYNC_SAVE = "Plain copy", "async_save", "Tuned async_save"
GOALS = {PLAIN_COPY: 1 / 1.5, ASYNC_SAVE: 5, TUNED_ASYNC_SAVE: 5}
MIB = 2**20


def measure(ranks, pods, options):
    work = f"{ranks} ranks in {pods} pod{'s' * (pods > 1)}"
    with tempfile.TemporaryDirectory(prefix="gradkeel-bench-") as folder:
        command = [sys.executable, HERE / "save_cost_rank.py", folder, work]
        command += [options.rounds, options.width, options.layers]
        document = jobs.job(map(str, command), [ranks // pods] * pods, restartStrategy="InPlace", warmStandby=False)
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        launch.run(["gradkeel", "run", str(jobs.write(Path(folder), document))], variables)
        return {"work": work, "pods": pods, **json.loads(Path(folder, "results.json").read_text())}


def memory_row(run):
    return [
        run["work"],
        f"{run['pod_share_bytes'] / MIB:.0f} MiB",
        f"{run['sidecar_bytes'] / MIB:.0f} MiB",
        f"{run['sidecar_bytes'] / run['pod_share_bytes']:.2f}",
        "2" if run["pods"] == 1 else "4",
        f"{statistics.median(run['copy_seconds']):.2f} s" if run["copy_seconds"] else "",
    ]


def report(arguments):
    """Runs the benchmark with these command-line arguments, and returns its tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", choices=[2, 4, 8], default=[2, 4])
    parser.add_argument("--rounds", type=reports.positive(int), default=5)
    parser.add_argument("--width", type=reports.model_width, default=768)
    parser.add_argument("--layers", type=reports.positive(int), default=12)
    parser.add_argument("--json", type=Path, default=Path("build/bench/save.json"))
    options = parser.parse_args(arguments)

    runs = [measure(ranks, pods, options) for pods in (1, 2) for ranks in options.ranks]
    reports.write_json(options.json, runs)
    timings = [results.Timing(**each) for run in runs for each in run["timings"]]
    goals = {(run["work"], "", peer): round(goal, 3) for run in runs for peer, goal in GOALS.items()}
    titles = ["Work", "A pod's share", "Largest sidecar", "In shares", "Goal", "Until the partner has it"]
    return "\n\n".join(
        [
            f"save, for {runs[0]['parameters']:,} parameters and {runs[0]['state_bytes'] / MIB:.0f} MiB of state",
            results.as_table(results.compare(timings, goals)),
            reports.table(titles, [memory_row(run) for run in runs]),
        ]
    )


if __name__ == "__main__":
    print(report(sys.argv[1:]))
