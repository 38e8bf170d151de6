"""Under interception, gradkeel passes the distributed tests in PyTorch's package that Gloo passes."""

import json
import re
import subprocess
from pathlib import Path

from support import jobs

# The tests that only check Gloo's own words. Each must fail, and at the assertion that matches the pattern.
WORDING = {
    # It wants DDP to log "gloo" as the backend's name, and then Gloo's number of threads. Given that name, PyTorch's
    # C++ would take the group for a Gloo one.
    "test_ddp_logging_data_cpu": r"'gradkeel' != 'gloo'",
}


def outcomes(folder, backend, ranks, names=()):
    results = folder / f"{backend}-{ranks}.json"
    runner = [jobs.extra("pytorch-suite", "python"), Path(__file__).with_name("pytorch_suite.py")]
    subprocess.run([*runner, backend, str(ranks), results, *names], check=True)
    return json.loads(results.read_text())


def having(outcomes, start):
    return [name for name, outcome in outcomes.items() if outcome.startswith(start)]


def test_what_gloo_passes_passes(tmp_path):
    """Some tests need exactly four ranks, and those of subgroups skip themselves below eight."""
    on_four = outcomes(tmp_path, "gloo", 4)
    on_eight = outcomes(tmp_path, "gloo", 8, having(on_four, "skipped: Skipped due to small world size"))
    ours = {}
    for ranks, of_gloo in [(4, on_four), (8, on_eight)]:
        assert having(of_gloo, "passed"), f"Gloo has passed nothing on {ranks} ranks"
        ours |= outcomes(tmp_path, "gradkeel", ranks, having(of_gloo, "passed"))
    print(f"Of the {len(ours)} tests that Gloo passes, gradkeel passes {len(having(ours, 'passed'))}")
    assert {name: outcome for name, outcome in ours.items() if outcome != "passed" and name not in WORDING} == {}
    for name, pattern in WORDING.items():
        assert re.search(pattern, ours[name]), f"{name}: {ours[name]}"
    assert len(ours) > 100, "Gloo has failed tests that it should pass, so those have not been compared"
