"""`aggregation.compression: bfloat16` in whole jobs. The sidecar's own tests check the bound on the error."""

import re
import sys

import pytest
import torch

import gradkeel.torch
from support import jobs

COMPRESSED = {"compression": "bfloat16"}


def test_the_digits_example_learns_as_it_does_without(tmp_path):
    def start(name, **spec):
        command = [sys.executable, str(jobs.ROOT / "examples/digits.py"), "--epochs", "4"]
        return jobs.started(jobs.write(tmp_path, jobs.job(command, [1, 1], name, **spec), f"{name}.json"))

    with start("exact") as first, start("compressed", aggregation=COMPRESSED) as second:
        exact, compressed = ("\n".join(jobs.succeeded(jobs.finish(each))) for each in (first, second))
    losses = [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in (exact, compressed)]
    assert len(losses[1]) == 4
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert losses[1][-1] < losses[1][0] / 5
    assert re.search(r"weights \w+", compressed)[0] not in exact, "nothing was rounded"


def test_a_store_rounds_only_what_is_pushed(ranks_on):
    @ranks_on(1, 1, aggregation=COMPRESSED).run
    def pulled(rank, size):
        store = gradkeel.torch.KVStore()
        odd = torch.full([1000], 1001.0)
        store.init("w", odd)
        first = store.pull("w").unique().tolist()
        return first, store.pushpull("w", odd).unique().tolist()

    # A shard's owner adds its own 1001 to the other's 1000.
    assert pulled == [([1001], [2001])] * 2
