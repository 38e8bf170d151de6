"""A thread that cannot start ends the job with a message that says so, whichever thread it is."""

import os
import re
import sys

import pytest

from support import jobs
from support.gpus import Machine

LIBRARY = jobs.ROOT / "build/release/tests/libthread_limit.so"
GPU_RANK = str(jobs.ROOT / "build/release/tests/allreduce_gpu_in_c")
# It uses two groups at once, and sends to another pod.
BUSY_RANK = [sys.executable, "-m", "support.group_scenarios", "uses_every_thread"]


def failures_until_it_succeeds(tmp_path, program, document, env=os.environ):
    """What the job says when the program can start 0, 1, 2... threads."""
    path, said = jobs.write(tmp_path, document), []
    while True:
        limit = {"LD_PRELOAD": str(LIBRARY), "THREAD_LIMIT": f"{program}:{len(said)}"}
        result = jobs.run(path, env={**env, **limit}, cwd=jobs.ROOT / "tests")
        if result.returncode == 0:
            return said
        assert "ulimit -u" in result.stderr, result.stderr
        said.append(result.stderr)


def purposes(said):
    return {found for text in said for found in re.findall(r"cannot start a thread ([^:]+):", text)}


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_a_sidecar_that_lacks_a_thread_blames_no_rank(tmp_path, strategy):
    options = {"restartStrategy": strategy, "pod": {"terminationGracePeriodSeconds": 1}}
    document = jobs.job(BUSY_RANK if strategy == "Recreate" else [jobs.C_RANK], (1, 1), **options)
    said = failures_until_it_succeeds(tmp_path, "gradkeel-sidecar", document)
    assert purposes(said) >= {"to answer HTTP requests", "to serve a process", "to serve collectives"}
    for text in said:
        assert not re.search(r"^gradkeel: rank \d", text, re.M), text


def test_nor_does_one_on_gpus(tmp_path):
    document = jobs.job([GPU_RANK], workers=[{"gpuCount": 1}], pod={"terminationGracePeriodSeconds": 1})
    said = failures_until_it_succeeds(tmp_path, "gradkeel-sidecar", document, Machine(tmp_path, 1).env())
    assert "for a GPU" in purposes(said)
    for text in said:
        assert not re.search(r"^gradkeel: rank \d", text, re.M), text


def test_a_rank_that_lacks_a_thread_is_told_which(tmp_path):
    said = failures_until_it_succeeds(tmp_path, "allreduce_in_c", jobs.job([jobs.C_RANK], (2,)))
    assert purposes(said) == {"to run collectives", "to hear from the sidecar"}
