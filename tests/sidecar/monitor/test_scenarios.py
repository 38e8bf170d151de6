"""Faults that take a script of their own, on both backends. tests/support/scenarios.py has what the ranks run."""

import re
import sys

import pytest

from support import jobs
from support.gpus import Machine


@pytest.fixture
def run_scenario(tmp_path):
    def run(scenario, workers, grace=1, **spec):
        command = [sys.executable, "-m", "support.scenarios", *scenario.split()]
        document = jobs.job(command, workers=workers, pod={"terminationGracePeriodSeconds": grace}, **spec)
        return jobs.run(jobs.write(tmp_path, document), env=Machine(tmp_path, 2).env(), cwd=jobs.ROOT / "tests")

    return run


@pytest.fixture(params=[[{"gpuCount": 2}], [{"gpuCount": 1, "replicas": 2}]], ids=["one-pod", "two-pods"])
def gpus(request):
    return request.param


def test_gpu_calls_that_differ_fail_on_every_rank_and_change_nothing(run_scenario, gpus):
    lines = sorted(run_scenario("gpu_calls_differ", gpus, grace=30).stdout.splitlines())
    assert len(lines) == 2
    for line in lines:
        assert re.search(
            r"\[7, 7\] gradkeel: ranks disagree: rank 0 called .*1 x int32.*rank 1 called .*2 x int32", line
        )


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("dies", r"rank 1 was killed by signal 9.*GPU"),
        ("exits", r"rank 1 \(node .*GPU-.*\) has exited, but rank 0 waits for it in allreduce"),
        ("freezes", r"Rank 1 \(node .*GPU-.*\) is frozen"),
    ],
)
def test_a_rank_that_is_blocked_in_cuda_is_ended_and_its_stream_never_finishes(run_scenario, gpus, how, cause):
    result = run_scenario(f"gpu_rank_is_absent {how}", gpus, hangTimeoutSeconds=2 if how == "freezes" else 999)
    assert re.search(cause, result.stderr), result.stderr
    assert "rank 0 did not stop when asked, and was killed" in result.stderr
    assert (result.stdout, result.returncode != 0) == ("", True)


def test_a_later_collective_on_the_cpu_does_not_hide_a_stuck_gpu(run_scenario):
    result = run_scenario("stuck_stream_behind_a_cpu_call", [{"gpuCount": 2}], hangTimeoutSeconds=2)
    assert re.search(r"Rank 1 .* has made the call, but its GPU is still at the work ahead", result.stderr)


def test_a_chain_of_waits_ends_at_a_worker_that_gives_no_answer(run_scenario):
    result = run_scenario("chain_to_a_lost_worker", [{"cpuRanks": 1, "replicas": 4}], hangTimeoutSeconds=4)
    assert re.search(r"held up in turn by rank 2\n.*Rank 2 .* gives no answer", result.stderr), result.stderr


@pytest.mark.parametrize(("batches", "code", "said"), [(3, 0, "warning: every rank has exited with 0"), (9999, 1, "")])
def test_a_loop_that_swallows_errors_cannot_hide_them(run_scenario, batches, code, said):
    result = run_scenario(f"skips_batches {batches}", [{"cpuRanks": 2}])
    assert re.search(f"^gradkeel: {said}.*ranks disagree", result.stderr, re.M), result.stderr
    assert result.returncode == code


@pytest.mark.parametrize("workers", [[{"cpuRanks": 4}], [{"cpuRanks": 2, "replicas": 2}]], ids=["one-pod", "two-pods"])
def test_a_job_in_which_every_rank_is_stuck_fails_with_their_merged_stacks(run_scenario, workers):
    result = run_scenario("every_rank_is_stuck", workers, stallTimeoutSeconds=3)
    assert (result.returncode, result.stdout.count("stuck")) == (1, 4), result.stderr
    stacks = r"Stacks:\nrank 2:\n.*in write_a_checkpoint\n.*\nranks 0-1, 3:\n.*in wait_for_a_lock\n"
    said = "".join(re.findall(r"^gradkeel: (.*\n)", result.stderr, re.M))
    assert re.search(rf"^no collective has finished for 3 s\n.*{stacks}", said, re.M | re.S), result.stderr


def test_a_stall_names_the_rank_that_others_wait_for_and_is_restarted_in_place(run_scenario):
    spec = {"stallTimeoutSeconds": 3, "restartStrategy": "InPlace", "backoffLimit": 1}
    result = run_scenario("stuck_in_the_first_attempt", [{"cpuRanks": 1, "replicas": 3}], **spec)
    assert jobs.succeeded(result) == [f"[rank {rank}] trained" for rank in range(3)]
    assert "no collective has finished for 3 s: rank 0 waits in barrier #1 for rank 1" in result.stderr
    assert re.search(r"Stacks:\n[^\n]*rank 1:\n.*in write_a_checkpoint\n.*ranks 0, 2:", result.stderr, re.S)


def test_a_rank_that_finishes_while_others_wait_is_named_in_a_job_that_restarts_in_place(run_scenario):
    workers = [{"cpuRanks": 1, "replicas": 3}]
    result = run_scenario("leaves_in_the_first_attempt", workers, restartStrategy="InPlace", backoffLimit=1)
    jobs.succeeded(result)
    assert re.search(r"rank 1 \(node .*\) has exited, but rank . waits for it in barrier #1", result.stderr)


def test_collectives_outlast_a_signal_to_every_process(run_scenario):
    result = run_scenario("every_process_is_signalled", [{"cpuRanks": 1, "replicas": 2}], grace=30)
    assert jobs.succeeded(result) == ["[rank 0] saved", "[rank 1] saved"]
