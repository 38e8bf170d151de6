"""Kills ranks that save every step, at random instants and with no disk. The seed fixes the ranks and the instants.

No kill may cost more than two steps. After every step, each rank must have the same bits as in an unbroken run. The
sidecars must not hold more at the end than at the start. The jobs run one after another.
"""

import argparse
import collections
import contextlib
import os
import random
import tempfile
from pathlib import Path

from in_place_soak import check_for_leaks

from support.checkpointed import INSTANTS, LocalTraining

# Each job's ranks in each worker, its script's options, and its aggregation. With three workers the order of a sum
# depends on DDP's buckets, which a restart would change for one step.
JOBS = {
    "two-workers": ((1, 2), [], "sidecar"),
    "three-workers": ((1, 1, 1), ["--fixed-buckets"], "sidecar"),
    "gloo": ((1, 1), ["--backend", "gloo"], "none"),
}
EXTRA_STATE = ["--extra-mib", 4]  # so that one buffer that is never freed is a leak, and copies take a while


def shared_memory(process):
    """The bytes of the memfds that it has open, which count even if it has never touched them."""
    sizes = {}
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:"):
                status = link.stat()
                sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def sample(sidecars):
    memory = [each.memory_info() for each in sidecars]
    return {
        ("sidecars", "bytes"): sum(each.rss - each.shared for each in memory),
        ("sidecars' shared memory", "bytes"): sum(map(shared_memory, sidecars)),
        ("sidecars", "descriptors"): sum(each.num_fds() for each in sidecars),
        ("sidecars", "threads"): sum(each.num_threads() for each in sidecars),
    }


def soak(name, kills, rng, folder):
    layout, options, mode = JOBS[name]
    options, aggregation = [*options, *EXTRA_STATE], {"mode": mode}
    spec = {"aggregation": aggregation, "restartStrategy": "InPlace", "backoffLimit": kills + 1}
    repeated, samples = collections.Counter(), []
    with LocalTraining(folder / "killed", layout, *options, **spec) as job:
        attempt = job.records.await_saves()
        sidecars = job.sidecars()
        while attempt < kills:
            # Each instant once, in an order in which a `restore` has been counted before one is cut short.
            instant = INSTANTS[attempt] if attempt < len(INSTANTS) else rng.choice(INSTANTS)
            old, attempt = attempt, job.records.kill_at_random(attempt, instant, rng)
            assert attempt == old + (2 if instant == "restore" else 1), "a kill has cost more than one restart"
            repeated[job.records.check_goes_on(old, attempt)] += 1
            assert job.records.restored(attempt) >= job.records.last_whole_save(old)
            samples.append(sample(sidecars))
        compared = check_for_leaks(samples)
        for each in samples:
            copies = each["sidecars' shared memory", "bytes"] / (sum(layout) * EXTRA_STATE[1] * 2**20)
            assert 4 <= copies < 4.5, "each rank's part should be in two slots of its pod, and in two of its partner"
        steps = job.finish()
    with LocalTraining(folder / "unbroken", layout, *options, "--steps", steps, aggregation=aggregation) as unbroken:
        unbroken.await_success()
    job.records.check_same_bits(unbroken.records)

    faults = [each.text for number in range(attempt) for each in job.records.of(number, "fault").values()]
    inside = {phase: [each for each in faults if each.startswith(f"in {phase}")] for phase in ("save", "restore")}
    print(f"{name}: {attempt} kills in {steps} steps, and the same bits as an unbroken run")
    for phase, places in inside.items():
        print(f"  kills inside {phase}: {len(places)}, at {len(set(places))} different lines")
    for count, times in sorted(repeated.items()):
        print(f"  restarts with {count} steps repeated: {times}")
    for (role, unit), (early, late) in compared.items():
        print(f"  {unit} of the {role}: at most {early:,} at first, and at least {late:,} in the end", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300, help="for all jobs together")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            soak(name, -(-arguments.kills // len(arguments.jobs)), rng, Path(folder))
    print(f"seed {arguments.seed}: all passed")


if __name__ == "__main__":
    main()
