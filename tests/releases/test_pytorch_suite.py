"""Under interception, gradkeel passes the distributed tests in PyTorch's package that Gloo passes."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import jobs

# The tests that only check Gloo's own words. Each must fail, and at the assertion that matches the pattern.
WORDING = {
    # It wants DDP to log "gloo" as the backend's name, and then Gloo's number of threads. Given that name, PyTorch's
    # C++ would take the group for a Gloo one.
    "test_ddp_logging_data_cpu": r"'gradkeel' != 'gloo'",
}


def outcomes(folder, backend, ranks, names=()):
    results = folder / f"{backend}.json"
    runner = [jobs.extra("pytorch-suite", "python"), Path(__file__).with_name("pytorch_suite.py")]
    subprocess.run([*runner, backend, str(ranks), results, *names], check=True)
    return json.loads(results.read_text())


# Some tests skip themselves below three ranks, and some need exactly four.
@pytest.mark.parametrize("ranks", [2, 4])
def test_what_gloo_passes_passes(tmp_path, ranks):
    passed_by_gloo = [name for name, outcome in outcomes(tmp_path, "gloo", ranks).items() if outcome == "passed"]
    assert len(passed_by_gloo) > 80, "the suite has not run as it should"
    ours = outcomes(tmp_path, "gradkeel", ranks, passed_by_gloo)
    failed = {name: outcome for name, outcome in ours.items() if outcome != "passed"}
    print(f"On {ranks} ranks Gloo passes {len(passed_by_gloo)} tests, and gradkeel {len(ours) - len(failed)} of them")
    assert {name: outcome for name, outcome in failed.items() if name not in WORDING} == {}
    for name, pattern in WORDING.items():
        assert re.search(pattern, ours[name]), f"{name}: {ours[name]}"
