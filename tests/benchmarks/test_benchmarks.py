"""The benchmarks' checks and arithmetic. No test here depends on a speed."""

import functools
import itertools
import sys
from pathlib import Path

import collective_times
import compare
import numpy as np
import pytest
import sweep

from gradkeel.bench import launch, plan, results, timer
from gradkeel.bench.results import OURS, Timing
from gradkeel.bench.workload import Arrays, Workload

RANKS, COUNT = 4, 120
ARRAYS = Arrays(functools.partial(np.empty, dtype=np.float32), np.array, lambda a, b, _: np.array_equal(a, b), 0.0)
# Each rank's output, from all ranks' inputs.
DEFINITIONS = {
    plan.ALL_REDUCE: lambda inputs: [sum(inputs)] * RANKS,
    plan.ALL_GATHER: lambda inputs: [np.concatenate(inputs)] * RANKS,
    plan.REDUCE_SCATTER: lambda inputs: np.split(sum(inputs), RANKS),
    plan.BROADCAST: lambda inputs: [inputs[0]] * RANKS,
    plan.ALL_TO_ALL: lambda inputs: np.hstack([each.reshape(RANKS, -1) for each in inputs]),
}


def verdicts(operation, calls, skipped=None):
    """What each rank's check says of a round, in which the last rank's output is not written in the skipped call."""
    workloads = [Workload(operation, COUNT, rank, RANKS, ARRAYS) for rank in range(RANKS)]
    listed = []
    implementations = [each.implementation("", "", listed.append) for each in workloads]
    for each in implementations:
        assert each.set_calls(calls) >= calls
        each.prepare()
        each.run()
    for number, outputs in enumerate(zip(*listed, strict=True)):
        inputs = outputs if operation == plan.ALL_REDUCE else [each.input for each in workloads]
        for rank, result in enumerate(DEFINITIONS[operation](inputs)):
            if (number, rank) != (skipped, RANKS - 1):
                outputs[rank][:] = result
    return [each.is_right() for each in implementations]


@pytest.mark.parametrize("operation", DEFINITIONS)
def test_a_fault_in_any_call_of_a_long_round_is_found(operation):
    assert verdicts(operation, 200) == [True] * RANKS
    for skipped in [0, 47, 100, 199]:
        assert not verdicts(operation, 200, skipped)[-1]


def test_each_implementation_makes_as_many_calls_as_fill_a_round(monkeypatch):
    clock, calls = [0], {}
    monkeypatch.setattr(timer.time, "monotonic", lambda: clock[0])

    def taking(seconds):
        def run():
            clock[0] += seconds * calls[seconds]

        def set_calls(count):
            calls[seconds] = count
            return count

        return timer.Implementation("", "", run, lambda: None, lambda: True, set_calls)

    rounds = timer.RoundRobinTimer(lambda: None, lambda value: [value], rounds=2, round_seconds=1000)
    timings = rounds.time("work", [taking(2), taking(600)])
    assert calls == {2: 500, 600: 1}
    assert [each.seconds for each in timings] == [[2, 2], [600, 600]]


def job_that_logs(log, name, turns, code=0):
    script = f"""
import sys
from gradkeel.bench import turns
with turns.waiting(sys.argv[2]) as await_turn, open({str(log)!r}, "ab", 0) as log:
    for _ in range({turns}):
        await_turn()
        log.write(b"{name}")
open(sys.argv[1], "w").write("[]")
print("the last words of {name}")
sys.exit({code})
"""
    return launch.Job([sys.executable, "-c", script], ranks=1)


def test_jobs_take_turns_until_each_has_ended(tmp_path):
    log = tmp_path / "log"
    assert launch.time_in_turns([job_that_logs(log, "a", 2), job_that_logs(log, "b", 4)]) == [[], []]
    assert log.read_text() == "ababbb"


@pytest.mark.parametrize("turns", [0, 1])
def test_a_job_that_fails_ends_the_others_and_is_quoted(tmp_path, turns):
    jobs = [job_that_logs(tmp_path / "log", "a", 10**9), job_that_logs(tmp_path / "log", "b", turns, code=3)]
    with pytest.raises(launch.BenchError, match="code 3:\nthe last words of b"):
        launch.time_in_turns(jobs)


def test_the_row_from_c_is_measured_and_has_its_goal():
    options = collective_times.Options(Path(), rounds=2, sizes=[4096], peers=())
    (row,) = results.compare(collective_times.from_c(options), compare.goals())
    assert (row.name, len(row.ours.seconds), row.goals) == ("2 ranks from C, 4 KiB", 2, {"Open MPI": 0.8})


def test_the_sweep_has_the_sizes_on_both_sides_of_each_hand_over():
    sizes = sweep.all_sizes()
    assert (sizes[0], sizes[-1]) == (4, 128 * 2**20)
    assert {each + step for each, step in itertools.product(sweep.HAND_OVERS, [-4, 0, 4])} <= set(sizes)


def curve(seconds_by_size):
    return [Timing("", OURS, "", seconds, size) for size, seconds in seconds_by_size.items()]


@pytest.mark.parametrize(
    ("seconds_by_size", "factor"),
    [
        ({100: [1], 200: [2]}, 1),
        ({100: [1], 200: [1]}, 1),
        ({100: [1], 200: [6]}, 3),
        ({100: [4], 200: [1]}, 4),
        ({100: [1, 1, 1, 4, 4], 200: [1, 8, 8, 8, 8]}, 1),
        ({100: [1, 1, 1, 1, 9], 200: [1, 8, 8, 8, 8]}, 4),
    ],
    ids=["bandwidth", "latency", "a rise", "a fall", "noise", "one slow round"],
)
def test_a_jump_is_what_size_and_noise_do_not_explain(seconds_by_size, factor):
    assert sweep.jump(*curve(seconds_by_size)) == factor


def test_every_cliff_is_listed_and_otherwise_the_worst_jump():
    steep, smooth = curve({4: [1], 8: [4], 16: [8], 32: [2]}), curve({4: [1], 8: [2], 16: [5]})
    lines = sweep.cliff_table({"steep": {OURS: steep}, "smooth": {OURS: smooth}}).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["steep", "16 bytes: 8 s ±0%", "32 bytes: 2 s ±0%", "4.00", "yes"],
        ["steep", "4 bytes: 1 s ±0%", "8 bytes: 4 s ±0%", "2.00", "yes"],
        ["smooth", "8 bytes: 2 s ±0%", "16 bytes: 5 s ±0%", "1.25", "no"],
    ]


def test_a_curve_has_the_rounds_of_all_passes_and_the_fastest_variant():
    passes = [("ring", 8, 3), ("ring", 4, 1), ("tree", 4, 2), ("tree", 8, 2), ("ring", 4, 2)]
    found = sweep.curves([Timing("", "MPI", variant, [seconds], size) for variant, size, seconds in passes])
    assert [(each.size, each.variant, each.seconds) for each in found["MPI"]] == [(4, "ring", [1, 2]), (8, "tree", [2])]
