"""Measures goodput: the useful steps of a job whose ranks keep being killed, as a share of an undisturbed job's.

`gradkeel run --max-restarts` with a Checkpointer that saves every step is compared with `torchrun --max-restarts` and
`torch.save` at its best interval. `make bench PARTS=goodput` runs it with the defaults.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import reports

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from support.jobs import wait_for  # noqa: E402

RANKS = 2
WARM_UP_STEPS = 5
GOAL = 0.95
GRADKEEL, TORCHRUN = "gradkeel run", "torchrun"
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Without it, torchrun's restarted ranks read the addresses of the ranks before them, and Gloo cannot connect.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


@dataclasses.dataclass(frozen=True)
class Setup:
    launcher: str
    saver: str = "nothing"
    interval: int = 1  # in steps

    def __str__(self):
        every = "every step" if self.interval == 1 else f"every {self.interval} steps"
        return f"{self.launcher}, " + ("no saves" if self.saver == "nothing" else f"{self.saver} {every}")


@dataclasses.dataclass
class Run:
    setup: Setup
    kills: list[float]  # when each was
    steps: list[dict]  # the first rank's notes, from the start of the measurement to its end

    @property
    def useful_steps(self):
        return self.steps[-1]["step"] - self.steps[0]["step"]

    @property
    def rate(self):
        return self.useful_steps / (self.steps[-1]["time"] - self.steps[0]["time"])

    @property
    def repeated_steps(self):
        """Those that were finished twice. The step that a kill interrupts is not among them."""
        return len(self.steps) - 1 - self.useful_steps

    def restart_seconds(self):
        """From each kill to the end of the next process's first step."""
        starts = [now for before, now in zip(self.steps, self.steps[1:], strict=False) if now["pid"] != before["pid"]]
        return [start["time"] - kill for kill, start in zip(self.kills, starts, strict=True)]


class Job:
    def __init__(self, process, folder):
        self._process, self._notes = process, folder / "steps"
        self._notes.touch()

    def steps(self, rank=0):
        assert self._process.poll() is None, "the job has ended"
        notes = map(json.loads, self._notes.read_text().split("\n")[:-1])
        return [each for each in notes if each["rank"] == rank]

    def await_step_after(self, moment, rank=0):
        time.sleep(max(0, moment - time.monotonic()))
        return wait_for(lambda: next((each for each in self.steps(rank) if each["time"] > moment), None), "a step")

    def await_standbys(self):
        def are_ready():
            time.sleep(0.5)
            with contextlib.suppress(psutil.NoSuchProcess):
                names = [each.name() for each in psutil.Process(self._process.pid).children(recursive=True)]
                return names.count("standby") >= RANKS and "standby-loading" not in names
            return False

        wait_for(lambda: are_ready() and are_ready(), "the standbys")

    def await_starts(self, count):
        """The process of each rank, once that many processes of each have finished a step."""

        def processes():
            started = [list(dict.fromkeys(each["pid"] for each in self.steps(rank))) for rank in range(RANKS)]
            assert max(map(len, started)) <= count, "the job has restarted without a kill"
            return min(map(len, started)) == count and [psutil.Process(pids[-1]) for pids in started]

        return wait_for(processes, "a restart")


@contextlib.contextmanager
def running(setup, options):
    restarts = 0 if setup.saver == "nothing" else options.kills
    launcher = {
        GRADKEEL: ["gradkeel", "run", "--cpu-ranks", RANKS, "--max-restarts", restarts, "--", sys.executable],
        TORCHRUN: ["torchrun", "--standalone", "--nproc-per-node", RANKS, "--max-restarts", restarts],
    }[setup.launcher]
    with tempfile.TemporaryDirectory(prefix="gradkeel-bench-") as folder, tempfile.TemporaryFile("w+") as log:
        script = [HERE / "goodput_rank.py", folder, setup.saver, setup.interval]
        command = [str(word) for word in (*launcher, *script, options.width, options.layers, options.batch)]
        environment = {**os.environ, **VARIABLES}
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
            try:
                yield Job(process, Path(folder))
            except AssertionError as error:
                log.seek(0)
                error.add_note(log.read()[-4000:])
                raise
            finally:
                process.terminate()


def kill_times(options):
    """One in the middle third of each period, so that they are in phase with neither the steps nor the saves."""
    chance = random.Random(options.seed)
    return [(number + chance.uniform(1 / 3, 2 / 3)) * options.period for number in range(options.kills)]


def measure(setup, seconds, options, kill_at=()):
    print(f"{setup}: {seconds:g} s with {len(kill_at)} kills", file=sys.stderr, flush=True)
    with running(setup, options) as job:
        wait_for(lambda: len(job.steps()) >= WARM_UP_STEPS, "the first steps")
        if setup.saver == "Checkpointer":
            job.await_standbys()
        first, kills = job.await_step_after(time.monotonic()), []
        for number, offset in enumerate(kill_at):
            time.sleep(max(0, first["time"] + offset - time.monotonic()))
            job.await_starts(number + 1)[number % RANKS].kill()
            kills.append(time.monotonic())
        time.sleep(max(0, first["time"] + seconds - time.monotonic()))
        job.await_starts(len(kills) + 1)
        last = job.await_step_after(time.monotonic())
        return Run(setup, kills, [each for each in job.steps() if first["time"] <= each["time"] <= last["time"]])


def best_interval(save_seconds, step_seconds, period):
    """In steps. Saving every n steps costs a save for each n steps, and loses half an interval in each period."""

    def lost_share(steps):
        return save_seconds / (steps * step_seconds) + steps * step_seconds / 2 / period

    return min(range(1, math.ceil(period / step_seconds) + 1), key=lost_share)


def median_save(run):
    return statistics.median(each["save_seconds"] for each in run.steps)


def largest_loss_difference(runs):
    """Between any two executions of one step. It is 0 if every restore gave back the very state."""
    losses = {}
    for each in (step for run in runs for step in run.steps):
        losses.setdefault(each["step"], []).append(each["loss"])
    return max(max(each) - min(each) for each in losses.values())


def row(run, plain_rate, undisturbed):
    cells = [str(run.setup), str(len(run.kills)), f"{run.rate:.3f}", f"{run.rate / plain_rate:.1%}"]
    if not run.kills:
        return [*cells, "", "", ""]
    same = undisturbed.get(run.setup)
    restarts = run.restart_seconds()
    return [
        *cells,
        f"{run.rate / same.rate:.1%}" if same else "",
        f"{run.repeated_steps / len(run.kills):.1f}",
        f"{statistics.median(restarts):.2f} s, at most {max(restarts):.2f}",
    ]


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    count, seconds = reports.positive(int), reports.positive(float)
    parser.add_argument("--kills", type=count, default=7, help="in each disturbed run")
    parser.add_argument("--period", type=seconds, default=30, help="mean seconds between kills")
    parser.add_argument("--undisturbed", type=seconds, default=30, help="seconds of each undisturbed run")
    parser.add_argument("--no-neighbours", action="store_true", help="do not try half and twice torch.save's interval")
    parser.add_argument("--width", type=reports.model_width, default=256, help="of the model")
    parser.add_argument("--layers", type=count, default=4, help="of the model")
    parser.add_argument("--batch", type=count, default=4, help="sequences of 128 tokens on each rank")
    parser.add_argument("--seed", type=int, default=0, help="of the kills' times")
    parser.add_argument("--json", type=Path, default=Path("build/bench/goodput.json"), help="gets every step's time")
    return parser.parse_args(arguments)


def report(arguments):
    """Runs the benchmark with these command-line arguments, and returns its table."""
    options, runs = parse(arguments), []

    def run(setup, seconds=options.undisturbed, kill_at=()):
        runs.append(measure(setup, seconds, options, kill_at))
        reports.write_json(options.json, [dataclasses.asdict(each) for each in runs])
        return runs[-1]

    def run_with_kills(setup):
        return run(setup, options.kills * options.period, kill_times(options))

    # The two runs that do not save come on either side of gradkeel's, so that a drift in the machine's speed shows.
    ours = Setup(GRADKEEL, "Checkpointer")
    before, saving, killed, after = run(Setup(GRADKEEL)), run(ours), run_with_kills(ours), run(Setup(TORCHRUN))
    plain_rate = max(before.rate, after.rate)

    save_seconds = median_save(run(Setup(TORCHRUN, "torch.save"), options.undisturbed / 3))
    interval = best_interval(save_seconds, 1 / plain_rate, options.period)
    run(Setup(TORCHRUN, "torch.save", interval))
    intervals = {interval} if options.no_neighbours else {max(1, interval // 2), interval, 2 * interval}
    rivals = [run_with_kills(Setup(TORCHRUN, "torch.save", each)) for each in sorted(intervals)]

    undisturbed = {each.setup: each for each in runs if not each.kills}
    # Noise only ever slows a run, so against any slower one a disturbed run would look too good.
    plain_rate = max(each.rate for each in undisturbed.values())
    titles = [
        "Run",
        "Kills",
        "Useful steps/s",
        "Of the fastest",
        "Of its own saves",
        "Repeated/kill",
        "Kill to next step",
    ]
    goodput, rival = killed.rate / plain_rate, max(each.rate for each in rivals) / plain_rate
    return "\n\n".join(
        [
            f"Goodput, for {before.steps[0]['parameters']:,} parameters on {RANKS} ranks, with a kill every "
            f"{options.period:g} s. A step takes {1 / plain_rate:.3f} s, Checkpointer.save "
            f"{median_save(saving) * 1e3:.1f} ms and torch.save {save_seconds * 1e3:.1f} ms, "
            f"whose best interval by those costs is {interval} steps.",
            reports.table(titles, [row(each, plain_rate, undisturbed) for each in runs]),
            f"gradkeel keeps {goodput:.1%}, and torchrun at best {rival:.1%}. The goal is {GOAL:.0%}: "
            f"{'met' if goodput >= GOAL else 'MISSED'}. "
            f"The loss of a step differs by at most {largest_loss_difference(runs):g} between runs.",
        ]
    )


if __name__ == "__main__":
    print(report(sys.argv[1:]))
