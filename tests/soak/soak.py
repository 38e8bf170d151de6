"""Injects random faults into running jobs, and checks what follows each. The seed fixes the faults and their order.

No fault may end in a hang, a wrong result, an orphaned process, a wrong cause, or a leak of memory or descriptors.
The ranks make the collectives of tests/support/random_collectives.py, which the seed fixes too.
"""

import argparse
import collections
import contextlib
import random
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from soak_settings import draw_settings

from support.faults import FaultyJob, send_signal
from support.jobs import wait_for

LAYOUTS = [(2,), (3,), (1, 2), (2, 2), (2, 1, 1), (1, 1, 1, 1)]
HANG_TIMEOUT = 2
MAX_MEMORY_GROWTH = 4 << 20


# Each fatal fault returns its time, and a pattern for its cause.


def kill_rank(job, rank, worker):
    return send_signal(job.ranks[rank]), f"rank {rank} was killed by signal 9"


def crash(job, rank, worker):
    return job.inject(rank, "exit 3"), f"rank {rank} exited with code 3"


def quit_early(job, rank, worker):
    return job.inject(rank, "exit 0"), rf"rank {rank} \(node "


def kill_sidecar(job, rank, worker):
    return send_signal(job.sidecars[worker]), "sidecar"


def disagrees(rank):
    return rf"ranks disagree: (.*; )?rank {rank} called "


def other_count(job, rank, worker):
    return job.inject(rank, "count"), disagrees(rank)


def other_reduction(job, rank, worker):
    return job.inject(rank, "reduction"), disagrees(rank)


def other_operation(job, rank, worker):
    return job.inject(rank, "operation"), disagrees(rank)


def other_group(job, rank, worker):
    return job.inject(rank, "group"), "ranks disagree on the group"


def skip_call(job, rank, worker):
    return job.inject(rank, "skip"), f"Stack of rank {rank}:"


def freeze_rank(job, rank, worker):
    return send_signal(job.ranks[rank], signal.SIGSTOP), rf"Rank {rank} \(node \S+\) is frozen"


def freeze_sidecar(job, rank, worker):
    return send_signal(job.sidecars[worker], signal.SIGSTOP), " answer"


def pause(process, rng):
    process.suspend()
    time.sleep(rng.uniform(0, 0.4))
    process.resume()


def pause_rank(job, rank, worker, rng):
    pause(job.ranks[rank], rng)


def pause_sidecar(job, rank, worker, rng):
    pause(job.sidecars[worker], rng)


def delay_rank(job, rank, worker, rng):
    job.inject(rank, "delay")


def send_garbage(job, rank, worker, rng):
    for _ in range(20):
        job.send_garbage(worker, rng.randbytes(rng.choice([0, 10, 96, 100_000])))


# Each fault's weight in the random choice. The last three are slow, as they wait out the hang timeout.
FATAL = {
    **dict.fromkeys([kill_rank, crash, quit_early, kill_sidecar], 3),
    **dict.fromkeys([other_count, other_reduction, other_operation, other_group], 3),
    **dict.fromkeys([skip_call, freeze_rank, freeze_sidecar], 1),
}
HARMLESS = dict.fromkeys([pause_rank, pause_sidecar, delay_rank, send_garbage], 3)


def descriptors_of(sidecar):
    """Without those of shared memory, which a group may get at any call."""
    count = 0
    for path in Path(f"/proc/{sidecar.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            count += not str(path.readlink()).startswith("/memfd:")
    return count


def check_harmless(job, fault, *arguments):
    job.await_progress()
    before = [descriptors_of(each) for each in job.sidecars]
    fault(job, *arguments)
    job.await_progress()
    assert not job.of_kind("error"), job.tail()
    # A sidecar may still be making the connections of its ring.
    spare = len(job.layout) - 1
    wait_for(
        lambda: all(descriptors_of(each) <= n + spare for each, n in zip(job.sidecars, before, strict=True)),
        "descriptors to close",
    )


def check_fatal(job, fault, rank, worker):
    """Returns the seconds until the last exception, if there was one, and until training went on."""
    began, expected = fault(job, rank, worker)
    ending = job.await_restart()
    assert re.search(expected, ending.cause), f"{fault.__name__} of rank {rank} was explained as:\n{ending.cause}"
    if expected.startswith("ranks disagree"):
        assert [each.kind for each in ending.errors.values()] == ["error"] * job.size, job.tail()
    errors = [each.time - began for each in ending.errors.values()]
    return max(errors, default=None), job.await_training() - began


def soak(settings, count, rng, times):
    layout, program = settings.layout, ["random_rank.py", settings.rank_argument()]
    faults = {**FATAL, **HARMLESS}
    spec = {"backoffLimit": count, "hangTimeoutSeconds": HANG_TIMEOUT, "pod": {"terminationGracePeriodSeconds": 5}}
    spec |= settings.spec()
    no_backoff = {"GRADKEEL_BACKOFF_SECONDS": "0"}
    with tempfile.TemporaryDirectory() as folder, FaultyJob(Path(folder), layout, no_backoff, program, **spec) as job:
        job.await_training()
        run = psutil.Process(job.process.pid)
        descriptors, memory = run.num_fds(), run.memory_info().rss
        for fault in rng.choices(list(faults), list(faults.values()), k=count):
            rank, worker = rng.randrange(job.size), rng.randrange(len(layout))
            time.sleep(rng.uniform(0, 0.05))
            if fault in HARMLESS:
                check_harmless(job, fault, rank, worker, random.Random(rng.random()))
                times[fault.__name__].append((None, None))
            else:
                times[fault.__name__].append(check_fatal(job, fault, rank, worker))
            assert run.num_fds() == descriptors, "gradkeel run has kept a descriptor"
            assert run.memory_info().rss < memory + MAX_MEMORY_GROWTH, "gradkeel run has kept memory"


def summary(seconds):
    known = [each for each in seconds if each is not None]
    return f"{statistics.median(known):6.2f} {max(known):6.2f}" if known else f"{'-':>6} {'-':>6}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng, times = random.Random(arguments.seed), collections.defaultdict(list)
    for number, settings in enumerate(draw_settings(LAYOUTS, rng)):
        count = len(range(number, arguments.faults, len(LAYOUTS)))
        print(f"{count} faults, with {settings}", flush=True)
        soak(settings, count, rng, times)
    print(f"\nSeconds, median and worst; the hang timeout is {HANG_TIMEOUT}")
    print(f"{'fault':16} {'count':>5} {'to the error':>14} {'to training':>14}")
    for name, pairs in sorted(times.items()):
        errors, restarts = zip(*pairs, strict=True)
        print(f"{name:16} {len(pairs):5}  {summary(errors)}  {summary(restarts)}")
    print(f"{sum(map(len, times.values()))} faults, seed {arguments.seed}: all passed")


if __name__ == "__main__":
    main()
