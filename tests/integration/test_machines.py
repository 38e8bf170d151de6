"""One `gradkeel run --worker` per machine. Loopback stands for the network; tests/cluster uses a real one."""

import os
import socket
import sys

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

        def start(document, number, **variables):
            path = write(tmp_path, document, f"{number}.json")
            environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), **variables}
            return started(path, "--worker", number, "--master", master, env=environment)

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


def test_a_worker_with_another_secret_or_job_is_refused_and_the_right_one_admitted(worker):
    document = job(["true"], [1, 1])
    with worker(document, 0, GRADKEEL_SECRET="a" * 16) as master:
        for other, secret, message in [
            (document, "b" * 16, "has a different secret; set GRADKEEL_SECRET"),
            (job(["true"], [1, 2]), "a" * 16, "give every worker the same job file"),
            (job(["true"], [1, 1], aggregation={"placement": {"exclude": [0]}}), "a" * 16, "and placement flags"),
            (document, "short", "at least 16 characters"),
        ]:
            with worker(other, 1, GRADKEEL_SECRET=secret) as process:
                result = finish(process)
            assert result.returncode == 2
            assert message in result.stderr
        with worker(document, 1, GRADKEEL_SECRET="a" * 16) as process:
            assert finish(process).returncode == finish(master).returncode == 0
