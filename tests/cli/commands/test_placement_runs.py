"""Whole runs under a placement: the examples, the flags and the benchmark."""

import re
import subprocess
import sys

import pytest

from support.jobs import ROOT, run

STORE_RANK = ROOT / "build/release/tests/store_in_c"


def finished(*arguments):
    result = run(*arguments, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ([], "sum 3, in 3 shards from rank 0 on"),
        (["--policy", "whole"], "sum 3, in 1 shards from rank 0 on"),
        (["--policy", "pinned", "--ranks", "2"], "sum 3, in 1 shards from rank 2 on"),
        (["--exclude", "0"], "sum 3, in 2 shards from rank 1 on"),
        (["--reserved", "0-1=1Mi"], "sum 3, in 1 shards from rank 2 on"),
    ],
)
def test_the_flags_reach_a_store_in_c(flags, line):
    assert finished("--cpu-ranks", 3, *flags, "--", STORE_RANK).stdout.count(line) == 3


def test_the_pinned_example_sums_on_its_rank():
    output = finished("examples/pinned.yaml").stdout
    assert "weight was summed on ranks [2]" in output
    assert float(re.search(r"loss (\S+)", output)[1]) < 1e-4


@pytest.mark.slow  # this file's other tests have placements on small models
def test_the_vgg_example_is_level_and_logs_the_plan_that_gradkeel_plan_prints():
    result = finished("examples/vgg11.yaml")
    assert re.findall(r"holds (\S+) MiB", result.stdout) == ["337.9"] * 3
    command = ["gradkeel", "plan", "examples/models/vgg11.yaml", "--devices=3", "--optimizer=adam", "--state-only"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    logged = "".join(re.findall(r"^\[rank 0\] ?(.*\n)", result.stderr, re.MULTILINE))
    assert printed[printed.index("\n") :] in logged


@pytest.mark.slow  # test_optimizer.py checks the balance on a small model, and the test above on VGG
def test_the_benchmark_finds_the_fullest_rank_within_a_thousandth_of_the_mean():
    output = finished("--cpu-ranks", 3, "--", sys.executable, "tests/benchmarks/optimizer_memory.py").stdout
    ratios = {(model, name): float(ratio) for model, name, ratio in re.findall(r"(\w+) +(\w+)Optimizer +(\S+)", output)}
    assert ratios["vgg11", "Balanced"] < 1.001
    assert ratios["gpt2", "Balanced"] < 1.001
    assert ratios["vgg11", "ZeroRedundancy"] > 2
