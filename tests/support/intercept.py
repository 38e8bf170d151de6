"""Runs scripts that know nothing of gradkeel, on Gloo and through the sidecar, with any Python."""

import re
import sys

import torch
from torch.testing import assert_close

from support import jobs

SCRIPTS = jobs.ROOT / "tests/support/unchanged"
WARNING = "gradkeel: warning: the ranks run PyTorch without using the sidecar"

# Runs a script, and then prints what its sidecar has counted.
WITH_METRICS = """
import os, runpy, sys, urllib.request
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["GRADKEEL_METRICS_URL"]).read().decode())
"""


def python_of(extra):
    return jobs.extra(extra, "python")


def bytes_reduced(result):
    """By rank 0, for each operation."""
    found = re.findall(r'\[rank 0\] gradkeel_collective_bytes_total\{.*op="(\w+)".*rank="0".*\} (\S+)', result.stdout)
    return {op: float(size) for op, size in found if float(size)}


def on_both(python, script, folder, ranks, gloo_python=None):
    """Leaves the script's results in gloo/ and sidecar/, and returns the bytes that went through the sidecar."""
    results = {}
    for name, its_python in [("gloo", gloo_python or python), ("sidecar", python)]:
        (folder / name).mkdir()
        command = [str(its_python), "-c", WITH_METRICS, str(SCRIPTS / script), str(folder / name)]
        document = jobs.job(command, ranks, aggregation={"intercept": name == "sidecar"}, backoffLimit=0)
        results[name] = jobs.run(jobs.write(folder, document))
        jobs.succeeded(results[name])
    assert bytes_reduced(results["gloo"]) == {}
    assert results["gloo"].stderr.count(WARNING) == 1
    assert WARNING not in results["sidecar"].stderr
    assert "gradkeel supports PyTorch" not in results["sidecar"].stderr
    return bytes_reduced(results["sidecar"])


def check_groups(python):
    result = jobs.run("--cpu-ranks", 2, "--intercept", "--", python, SCRIPTS / "groups.py")
    assert jobs.succeeded(result) == [
        "[rank 1] inherited nccl ProcessGroupGradkeel 3",
        "[rank 1] mesh nccl ProcessGroupGradkeel 3",
        "[rank 1] mixed cpu:gloo,cuda:nccl ProcessGroupGradkeel 3",
        "[rank 1] options gloo ProcessGroupGradkeel 3",
        "[rank 1] subgroup gloo ProcessGroupGradkeel 2",
        "[rank 1] world nccl ProcessGroupGradkeel 3",
    ]
    assert re.findall(r"intercepted (.*); its", result.stderr) == ['"nccl"', '"cpu:gloo,cuda:nccl"', '"gloo"']


def check_fsdp_and_checkpoints(python, folder, ranks):
    # The Gloo of older releases sums where FSDP2 asks for the average, so the peer is always this PyTorch's.
    counted = on_both(python, "fsdp.py", folder, ranks, gloo_python=sys.executable)
    # Thirty steps each gather and scatter a layer of 301 x 301 floats, and a checkpoint's plan is gathered.
    assert min(counted["allgather"], counted["reduce_scatter"]) > 30 * 301 * 301 * 4 / sum(ranks)
    assert counted["gather"] > 0

    ours, theirs = (torch.load(folder / name / "losses.pt") for name in ["sidecar", "gloo"])
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert ours["losses"][-1] < ours["losses"][0] / 2
    assert ours["resumed"] == ours["losses"][10:]

    def checkpoint(name):
        whole = torch.load(folder / f"{name}.pt")
        return whole["model"], whole["optimizer"]["state"]

    for moment in ["middle", "end"]:
        assert_close(checkpoint(f"sidecar/{moment}"), checkpoint(f"gloo/{moment}"), rtol=1e-4, atol=1e-5)
