"""`gradkeel run --wait`, on a simulated machine."""

import contextlib
import signal
import subprocess

import psutil
import pytest

from support.gpus import Machine
from support.jobs import finish, run, shell, started, succeeded, wait_for
from support.records import recorded_runs, refusal, state_of

HOLD = shell("echo $CUDA_VISIBLE_DEVICES; test $RANK != 0 || read line; true")


@pytest.fixture
def sim(tmp_path):
    return Machine(tmp_path, 3)


@pytest.fixture
def start(sim):
    with contextlib.ExitStack() as stack:

        def start(name, *flags):
            arguments = ["--name", name, "--wait", *flags, "--", *HOLD]
            return stack.enter_context(started(*arguments, env=sim.env(), stdin=subprocess.PIPE))

        yield start


def queued(process):
    """The first GPU that is in its way."""
    assert process.stderr.readline() == "gradkeel: waiting for GPUs:\n"
    return process.stderr.readline().strip()


def test_runs_get_the_gpus_in_turn_and_a_small_one_does_not_overtake(sim, start):
    first = start("first", "--gpus", 0)
    first.stdout.readline()
    large = start("large", "--gpus", "0,1")
    assert queued(large).startswith(f"GPU 0 is in use by another gradkeel run (process {first.pid} ")
    small = start("small", "--gpus", 1)
    assert queued(small).startswith(f"GPU 1 is kept for a gradkeel run that waits (process {large.pid} ")
    # Nor does a run that does not wait. A GPU that nobody waits for is free to all.
    assert "GPU 1 is kept for" in refusal("run", "--gpu-count", 2, "--", "true", env=sim.env())
    assert succeeded(finish(start("apart", "--gpu-count", 1), "\n")) == [f"[rank 0] {sim.uuids(2)}"]
    assert "is waiting for GPUs" in refusal("stacks", "large")

    finish(first, "\n")
    assert large.stdout.readline().split()[-1] == sim.uuids(0, 1)
    assert (state_of("large"), state_of("small")) == ("Running", "Waiting")
    finish(large, "\n")
    assert succeeded(finish(small, "\n")) == [f"[rank 0] {sim.uuids(1)}"]
    runs = recorded_runs()
    assert (
        runs["first"]["endedMs"] <= runs["large"]["startedMs"] < runs["large"]["endedMs"] <= runs["small"]["startedMs"]
    )


def test_a_run_that_is_killed_or_suspended_holds_up_nobody(start):
    first = start("first", "--gpu-count", 3)
    first.stdout.readline()
    waiting = {}
    for name in ("killed", "suspended", "last"):
        waiting[name] = start(name, "--gpu-count", 3)
        queued(waiting[name])
    waiting["killed"].kill()
    suspended = psutil.Process(waiting["suspended"].pid)
    suspended.send_signal(signal.SIGSTOP)
    wait_for(lambda: suspended.status() == psutil.STATUS_STOPPED, "the run to stop")
    finish(first, "\n")
    assert len(succeeded(finish(waiting["last"], "\n"))) == 3
    suspended.resume()
    assert len(succeeded(finish(waiting["suspended"], "\n"))) == 3
    assert state_of("killed") == "Stopped"


def test_it_waits_for_other_programs_too_but_not_for_the_impossible(tmp_path):
    sim = Machine(tmp_path, 2, foreign_mib={0: 4000})
    with started("--wait", "--gpus", 0, "--", "true", env=sim.env()) as process:
        assert queued(process).startswith("GPU 0 is in use by process ")
    assert "but this machine has GPUs 0-1" in refusal("run", "--wait", "--gpu-count", 3, "--", "true", env=sim.env())
    assert "--wait has no effect" in run("--wait", "--cpu-ranks", 1, "--", "true").stderr
