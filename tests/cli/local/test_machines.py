"""One `gradkeel run --worker` per machine. Loopback stands for the network; tests/cluster uses a real one."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from support import jobs
from support.jobs import finish, job, shell, started, succeeded, write


@pytest.fixture
def worker(tmp_path):
    """The arguments and options that start one worker of a job."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{reservation.getsockname()[1]}"

        files = itertools.count()

        def start(document, number, *flags, **variables):
            path = write(tmp_path, document, f"{next(files)}.json")
            environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), **variables}
            return started(path, "--worker", number, "--master", master, *flags, env=environment)

        yield start


def test_workers_that_share_a_home_folder_meet_in_any_order(worker, tmp_path):
    document = job([sys.executable, "-c", jobs.ALL_REDUCE], [1, 1, 1])
    with worker(document, 2) as third, worker(document, 1) as second, worker(document, 0) as first:
        for rank, process in enumerate([first, second, third]):
            assert succeeded(finish(process)) == [f"[rank {rank}] sum 6 of 3"]
    assert (tmp_path / "gradkeel/secret").stat().st_mode & 0o777 == 0o600


def test_a_failure_on_one_machine_stops_the_other(worker):
    document = job(shell("test $RANK = 1 && sleep 1 && exit 4; exec sleep 999"), [1, 1])
    with worker(document, 0) as first, worker(document, 1) as second:
        assert finish(second).returncode == 4
        result = finish(first)
    assert result.returncode == 1
    assert "rank 1 exited with code 4 on " in result.stderr


@pytest.mark.parametrize("repeat", range(5))  # the rank may fail before the sidecars have met
def test_the_cause_travels_with_its_output_and_every_machine_restarts(worker, repeat):
    script = "test $RANK$GRADKEEL_ATTEMPT = 10 && echo no data && exit 4; test $GRADKEEL_ATTEMPT = 1 || exec sleep 999"
    document = job(shell(script), [1, 1], backoffLimit=1)
    with worker(document, 0) as first, worker(document, 1) as second:
        results = finish(first), finish(second)
    assert [each.returncode for each in results] == [0, 0]
    assert "gradkeel: Its last output:\ngradkeel:   no data\ngradkeel: restart 1 of 1" in results[0].stderr


def test_a_signal_to_one_machine_reaches_every_rank_and_collectives_go_on(worker):
    document = job(
        shell(f"trap '{jobs.C_RANK}; exit $?' TERM; {jobs.C_RANK}; sleep 999 & wait"), [1, 2], backoffLimit=1
    )
    with worker(document, 0) as first, worker(document, 1) as second:
        assert all(each.stdout.readline() for each in (first, second, second))
        time.sleep(0.5)
        first.terminate()
        assert succeeded(finish(first)) == ["[rank 0] sum 3 6"]
        assert "stopped by signal 15" in finish(second).stderr


@pytest.mark.parametrize(
    "other",
    [job(["true"], [1, 2]), job(["false"], [1, 1]), job(["true"], [1, 1], aggregation={"placement": {"exclude": [0]}})],
)
def test_a_job_file_that_differs_fails_both_workers(worker, other):
    with worker(job(["true"], [1, 1]), 0) as first, worker(other, 1) as second:
        assert "give every worker the same job file" in finish(second).stderr
        assert "has a job file or placement flags that differ" in finish(first).stderr
        assert (first.returncode, second.returncode) == (1, 2)


def test_machines_meet_and_reduce_over_tls(worker):
    document = job([jobs.C_RANK], [1, 2], encryption="tls")
    with worker(document, 0) as first, worker(document, 1) as second:
        assert succeeded(finish(first)) == ["[rank 0] sum 3 6"]
        assert succeeded(finish(second)) == ["[rank 1] sum 3 6", "[rank 2] sum 3 6"]


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("encryption", ("tls", "none")),
        ("encryption", ("none", "tls")),
        ("compression", ("bfloat16", "none")),
        ("compression", ("none", "bfloat16")),
    ],
)
def test_workers_that_differ_in_a_setting_are_both_refused_before_any_rank_starts(worker, setting, values):
    document = job(["echo", "started"], [1, 1], startTimeoutSeconds=9999)
    with (
        worker(document, 0, f"--{setting}", values[0]) as first,
        worker(document, 1, f"--{setting}", values[1]) as second,
    ):
        results = finish(first), finish(second)
    assert [(each.returncode, each.stdout) for each in results] == [(1, ""), (2, "")]
    for result, own, other in zip(results, values, values[::-1], strict=True):
        assert f"has {setting}: {other} where this worker has {own}" in result.stderr


def test_a_job_file_that_differs_in_its_encryption_has_that_named(worker):
    with worker(job(["true"], [1, 1]), 0) as first, worker(job(["true"], [1, 1], encryption="tls"), 1) as second:
        assert "has encryption: tls where this worker has none" in finish(first).stderr
        assert "has encryption: none where this worker has tls" in finish(second).stderr


def test_two_machines_with_one_number_fail_the_rendezvous(worker):
    document = job(["true"], [1, 1, 1])
    with worker(document, 0) as first, worker(document, 1) as second, worker(document, 1) as duplicate:
        for process in (first, second, duplicate):
            assert "two machines were started as --worker 1" in finish(process).stderr


def test_a_worker_that_never_arrives_is_named(worker):
    with worker(job(["true"], [1, 1], startTimeoutSeconds=1), 0) as first:
        errors = finish(first).stderr
    assert "worker 1 did not arrive in time" in errors
    assert "warning" not in errors


def test_a_worker_0_that_is_not_the_master_is_warned(tmp_path):
    offline = ["unshare", "--map-root-user", "--net", "sh", "-c", '"$0" -c "$1" && shift && exec "$@"']
    offline += [sys.executable, jobs.LOOPBACK_UP]
    if subprocess.run([*offline, "true"]).returncode != 0:
        pytest.skip("this host allows no user namespaces")
    path = write(tmp_path, job(["true"], [1, 1], startTimeoutSeconds=1))
    environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    for master, is_warned in [("192.0.2.1", True), ("localhost", False)]:
        errors = jobs.run(path, "--worker", 0, "--master", master, prefix=offline, env=environment).stderr
        assert "worker 1 did not arrive in time" in errors
        assert (f"--master {master} does not seem to be this machine" in errors) == is_warned


def test_a_worker_with_another_secret_or_name_is_refused_and_the_right_one_admitted(worker):
    document = job(["true"], [1, 1])
    with worker(document, 0, GRADKEEL_SECRET="a" * 16) as master:
        for other, secret, message in [
            (document, "b" * 16, "has a different secret; set GRADKEEL_SECRET"),
            (job(["true"], [1, 1], name="other"), "a" * 16, "belongs to a different job"),
            (document, "short", "at least 16 characters"),
        ]:
            with worker(other, 1, GRADKEEL_SECRET=secret) as process:
                result = finish(process)
            assert result.returncode == 2
            assert message in result.stderr
        with worker(document, 1, GRADKEEL_SECRET="a" * 16) as process:
            assert finish(process).returncode == finish(master).returncode == 0


def in_place(script, **spec):
    return job(shell(script), [1, 1], restartStrategy="InPlace", backoffLimit=2, **spec)


def test_machines_restart_in_place_together(worker):
    script = f"{jobs.C_RANK} || exit; test $RANK$GRADKEEL_ATTEMPT != 10 || exit 4; echo $GRADKEEL_METRICS_URL"
    with worker(in_place(script), 0) as first, worker(in_place(script), 1) as second:
        for result in finish(first), finish(second):
            assert succeeded(result)
            assert re.search(r"rank 1 exited with code 4 on .*restart 1 of 2 \(in place\)", result.stderr, re.S)
            assert result.stderr.count("has metrics at") == 1


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_signal_to_one_machine_ends_a_job_that_restarts_in_place(worker, stopped):
    document = in_place("echo up; exec sleep 999")
    with worker(document, 0) as first, worker(document, 1) as second:
        assert all(each.stdout.readline() for each in (first, second))
        (first, second)[stopped].terminate()
        for result in finish(first), finish(second):
            assert result.returncode != 0
            assert "stopped by signal 15" in result.stderr
            assert "restart" not in result.stderr


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_machines_meet_again_once_the_first_ones_sidecar_is_lost(worker, fault):
    document = in_place("echo up $GRADKEEL_ATTEMPT; test $GRADKEEL_ATTEMPT = 1 || exec sleep 999", hangTimeoutSeconds=1)
    with worker(document, 0) as first, worker(document, 1) as second:
        assert all(each.stdout.readline() for each in (first, second))
        descendants = psutil.Process(first.pid).children(recursive=True)
        next(each for each in descendants if "serve" in each.cmdline()).send_signal(fault)
        assert [succeeded(finish(each)) for each in (first, second)] == [["[rank 0] up 1"], ["[rank 1] up 1"]]
