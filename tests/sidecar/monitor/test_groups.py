"""Timeouts and deadlocks among groups, in real processes. tests/support/group_scenarios.py has what the ranks run."""

import re
import sys

import pytest

from support import jobs


@pytest.fixture
def run_scenario(tmp_path):
    def run(scenario, layout=(1, 1)):
        command = [sys.executable, "-m", "support.group_scenarios", *scenario.split()]
        document = jobs.job(command, layout, pod={"terminationGracePeriodSeconds": 1})
        result = jobs.run(jobs.write(tmp_path, document), cwd=jobs.ROOT / "tests")
        result.said = "".join(re.findall(r"^gradkeel: (.*\n)", result.stderr, re.M))
        return result

    return run


@pytest.mark.parametrize(
    ("then", "layout"), [("raises", (2,)), ("raises", (1, 1)), ("retries", (1, 1)), ("lingers", (2,))]
)
def test_a_timeout_that_is_not_dealt_with_ends_the_job_and_names_the_late_rank(run_scenario, then, layout):
    result = run_scenario(f"times_out {then}", layout)
    assert result.returncode == (143 if then == "lingers" else 1)
    cause = r"^barrier #0 timed out after 300 ms waiting for rank 1\n.*Stack of rank 1:.*in stuck_in_a_loader"
    assert re.search(cause, result.said, re.M | re.S), result.stderr
    assert "rank 0 exited" not in result.said


def test_a_timeout_that_was_caught_is_not_blamed_for_a_later_failure(run_scenario):
    result = run_scenario("times_out crashes")
    assert (result.returncode, "timed out" in result.said) == (7, False), result.stderr
    assert "rank 0 exited with code 7" in result.said


@pytest.mark.parametrize("layout", [(2,), (1, 1)])
def test_a_deadlock_is_named_when_no_thread_can_go_on(run_scenario, layout):
    assert (
        "would wait for each other for ever: rank 0 called barrier #0 among ranks 0-1; "
        "rank 1 called barrier #0 on another group of ranks 0-1"
    ) in run_scenario("deadlocks", layout).said


def test_ranks_that_wait_for_each_other_go_on_if_a_thread_has_yet_to_call(run_scenario):
    assert jobs.succeeded(run_scenario("looks_deadlocked")) == ["[rank 0] done", "[rank 1] done"]
