"""Faults injected into real processes. `make soak` injects many more, and measures how soon each is noticed."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

from support import jobs
from support.faults import FaultyJob, send_signal
from support.jobs import C_RANK, job, run, shell, write

NODE = f"(node {socket.gethostname()})"


@pytest.fixture
def training(tmp_path):
    made = []

    def start(*layout, **spec):
        made.append(FaultyJob(tmp_path, layout, **spec))
        made[-1].await_training()
        return made[-1]

    yield start
    for each in made:
        each.close()


@pytest.fixture(params=[(3,), (1, 1, 1)], ids=["one-pod", "three-pods"])
def layout(request):
    return request.param


def fetch(running, path):
    url = next(re.search(r"http://\S+/", line)[0] for line in running.log if " has metrics at " in line)
    try:
        return urllib.request.urlopen(url + path).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"


def by_rank(running, metric):
    found = re.findall(rf'^{metric}{{.*rank="(\d+)".*}} (\S+)$', fetch(running, "metrics"), re.MULTILINE)
    return {int(rank): float(value) for rank, value in found}


@pytest.mark.parametrize(
    ("fault", "message"),
    [("reduction", "int32, max)"), ("group", "ranks disagree on the group, and would wait for each other")],
)
def test_a_disagreement_raises_on_every_rank_and_changes_no_tensor(training, layout, fault, message):
    running = training(*layout)
    running.inject(1, fault)
    ending = running.await_end()
    assert [(each.kind, message in each.text) for each in ending.errors.values()] == [("error", True)] * 3
    assert ending.cause.startswith("ranks disagree")


def test_a_killed_rank_is_the_cause_and_not_the_errors_that_follow(training, layout):
    running = training(*layout)
    send_signal(running.ranks[1])
    ending = running.await_end()
    assert (ending.cause, running.process.returncode) == ("rank 1 was killed by signal 9 (Killed)", 137)
    assert sorted(ending.errors) == [0, 2]


def test_a_rank_that_finishes_while_others_wait_fails_them(training, layout):
    running = training(*layout)
    running.inject(1, "exit 0")
    ending = running.await_end()
    assert re.match(rf"rank 1 {re.escape(NODE)} has exited, but rank . waits for it in allreduce #", ending.cause)
    assert sorted(ending.errors) == [0, 2]


def test_a_rank_that_skips_a_call_is_named_with_its_stack_and_output(training, layout):
    running = training(*layout, hangTimeoutSeconds=2)
    running.inject(1, "skip")
    cause = running.await_end().cause
    skipped = int(re.match(r"allreduce #(\d+) .* timed out after 2 s waiting for rank 1\n", cause)[1])
    assert f"Rank 1 {NODE} is running, but has not made the call" in cause
    assert re.search(rf"rank 1: \w+ #{skipped - 1}\b.*; ranks 0, 2: allreduce #{skipped} ", cause)
    assert re.search(r"Stack of rank 1:.*in hang\n +time.sleep.*output of rank 1:.*about to hang", cause, re.S)


def test_a_frozen_rank_is_named(training, layout):
    running = training(*layout, hangTimeoutSeconds=2)
    send_signal(running.ranks[2], signal.SIGSTOP)
    assert f"Rank 2 {NODE} is frozen" in running.await_end().cause


@pytest.mark.parametrize(
    ("layout", "message"), [((2,), "sidecar has not answered for 7 s"), ((1, 1), "the sidecar of worker 1 is frozen")]
)
def test_a_frozen_sidecar_is_named(training, layout, message):
    running = training(*layout, hangTimeoutSeconds=2, pod={"terminationGracePeriodSeconds": 1})
    send_signal(running.sidecars[-1], signal.SIGSTOP)
    assert message in running.await_end().cause


def test_a_killed_sidecar_fails_every_rank(training, layout):
    running = training(*layout)
    send_signal(running.sidecars[-1])
    ending = running.await_end()
    assert "sidecar" in ending.cause
    assert sorted(ending.errors) == [0, 1, 2]


def test_a_late_rank_is_reported_and_left_alone(training):
    running = training(2, 1, env={"GRADKEEL_LATE_SECONDS": "1"})
    send_signal(running.ranks[1], signal.SIGSTOP)
    running.read_until(lambda: any("warning: rank" in line for line in running.log), "the warning")
    late = r"503 rank . has waited 1 s in allreduce #.* for rank 1\n"
    jobs.wait_for(lambda: re.match(late, fetch(running, "late")), "the warning on worker 0")
    jobs.wait_for(lambda: max(by_rank(running, "gradkeel_rank_waiting_seconds").values()) >= 1, "the gauge")
    send_signal(running.ranks[1], signal.SIGCONT)
    running.await_progress()
    jobs.wait_for(lambda: fetch(running, "late") == "", "the warning to be lifted")
    assert not running.of_kind("error")


def test_lateness_is_counted_for_the_rank_that_others_wait_for(training):
    running = training(1, 1)
    before = by_rank(running, "gradkeel_rank_late_seconds_total")[0]
    for _ in range(4):
        running.inject(0, "delay")
    jobs.wait_for(lambda: by_rank(running, "gradkeel_rank_late_seconds_total")[0] > before + 0.6, "the counter")


def test_a_job_that_is_paused_as_a_whole_goes_on(training):
    running = training(1, 1, hangTimeoutSeconds=2)
    running.inject(0, "delay")
    for rank in (1, 0):
        send_signal(running.ranks[rank], signal.SIGSTOP)
    time.sleep(3)
    for rank in (0, 1):
        send_signal(running.ranks[rank], signal.SIGCONT)
    running.await_progress()
    assert not running.of_kind("error")


def test_a_job_in_which_nobody_waits_is_left_alone(tmp_path):
    document = job(shell(f"{C_RANK}; sleep 4; {C_RANK}"), hangTimeoutSeconds=3, startTimeoutSeconds=60)
    assert len(jobs.succeeded(run(write(tmp_path, document)))) == 6


def test_unauthenticated_connections_leak_no_descriptors(training):
    running = training(1, 1)
    running.await_progress()
    descriptors = running.sidecars[0].num_fds()
    idle = [socket.create_connection(("127.0.0.1", running.peer_port(0))) for _ in range(400)]
    running.send_garbage(0, b"\xff" * 1_000_000)
    running.await_progress()
    assert running.sidecars[0].num_fds() <= descriptors + 130
    for each in idle:
        each.close()
    jobs.wait_for(lambda: running.sidecars[0].num_fds() <= descriptors + 1, "the descriptors to close")
    assert not running.of_kind("error")


def test_a_rank_that_never_connects_is_named_at_the_start_timeout(tmp_path):
    document = job(shell(f"test $RANK = 2 && exec sleep 999; {C_RANK}"), hangTimeoutSeconds=1)
    result = run(write(tmp_path, document), "--start-timeout", 3)
    assert "timed out after 3 s waiting for rank 2" in result.stderr
    assert f"gradkeel: Rank 2 {NODE} has started, but has not reached init_process_group" in result.stderr


def test_a_forked_child_does_not_hide_its_parents_death():
    code = (
        "import os, sys, time; from gradkeel._client import *; from support.plain_rank import call\n"
        "world = Group(connect(), 'world', [0, 1], -1)\n"
        "if connect().rank == 1: time.sleep(999) if os.fork() == 0 else os._exit(0)\n"
        "call(world, 8)"
    )
    script = f'PYTHONPATH=$PYTHONPATH:{jobs.ROOT}/tests {sys.executable} -c "{code}" || exit; sleep 999'
    assert "has exited, but rank 0 waits" in run("--cpu-ranks", 2, "--", *shell(script)).stderr


@pytest.mark.parametrize(
    ("rank_1", "message"),
    [
        ("sys.exit()", "has exited, but rank 0 waits for it"),
        ("os.environ['WORLD_SIZE'] = '3'", "was told that this is rank 1 of 3, but in the job it is rank 1 of 2"),
    ],
)
def test_init_process_group_does_not_wait_for_a_rank_that_cannot_come(rank_1, message):
    code = f"import os, sys\nif os.environ['RANK'] == '1': {rank_1}\n{jobs.ALL_REDUCE}"
    result = run("--cpu-ranks", 2, "--", sys.executable, "-c", code)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("spec", "attempts", "code"),
    [({"backoffLimit": 5}, 3, 0), ({"backoffLimit": 1}, 2, 9), ({"backoffLimit": 5, "fatalExitCodes": [9]}, 1, 9)],
)
def test_a_job_file_is_restarted_within_its_limits(tmp_path, spec, attempts, code):
    script = f"echo attempt $GRADKEEL_ATTEMPT; {C_RANK} >/dev/null; test $RANK = 0 -o $GRADKEEL_ATTEMPT = 2 || exit 9"
    result = run(write(tmp_path, job(shell(script), [1, 1], **spec)))
    assert re.findall(r"\[rank 1\] attempt (\d)", result.stdout) == [str(each) for each in range(attempts)]
    assert result.returncode == code


def test_a_command_is_not_restarted_and_neither_is_an_interrupted_or_overdue_job(tmp_path):
    assert run("--cpu-ranks", 1, "--", *shell("echo up; false")).stdout.count("up") == 1
    document = job(shell("echo up; exec sleep 999"), [1], backoffLimit=3)
    with jobs.started(write(tmp_path, document)) as process:
        assert process.stdout.readline()
        process.terminate()
        assert (jobs.finish(process).stdout, process.returncode) == ("", 143)
    document["spec"]["activeDeadlineSeconds"] = 3
    result = run(write(tmp_path, document))
    assert (result.stdout.count("up"), result.returncode) == (1, 1)
    assert "activeDeadlineSeconds" in result.stderr


def test_a_short_soak_passes():
    environment = {**os.environ, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{jobs.ROOT}/tests"}
    command = [sys.executable, jobs.ROOT / "tests/soak/soak.py", "--faults", "12"]
    assert "12 faults, seed 1: all passed" in subprocess.check_output(command, env=environment, text=True)
