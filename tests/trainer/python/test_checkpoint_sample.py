"""The stored sample, which every later release must open. checkpoint_sample.py says what it holds."""

import json
import random
import re
import shutil
import subprocess
import zlib

import numpy
import pytest
import torch
from checkpoint_sample import RANKS, SAMPLE, STEP, counting, every_kind_of_value, new_objects

from gradkeel.torch import Checkpointer, load_checkpoint
from support import jobs

SHAPES = [(40, 30), (30,), (30,)]  # of the parameters


def described(value):
    """Equal for two values only if their types are the same too, at every depth."""
    if isinstance(value, torch.Tensor):
        is_coalesced = value.is_coalesced() if value.is_sparse else None
        return value.dtype, is_coalesced, value.shape, value.to_dense().to(torch.complex128).tolist()
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), [described(each) for each in value.items()]
    if type(value) in (list, tuple):
        return type(value), [described(each) for each in value]
    return type(value), repr(value)


def expected_model(rank):
    return {
        "embed.weight": counting(40, 30),
        "norm.weight": counting(30, start=1),
        "norm.bias": counting(30, start=2),
        "norm.running_mean": torch.full([30], rank + 0.5),
        "norm.running_var": torch.ones(30),
        "norm.num_batches_tracked": torch.tensor(rank + 3),
        "head.weight": counting(40, 30),
    }


def expected_adam_state():
    """After one step with the betas 1/2 and 3/4."""
    return {
        index: {"step": torch.tensor(1.0), "exp_avg": gradient / 2, "exp_avg_sq": gradient**2 / 4}
        for index, gradient in enumerate(counting(*shape) for shape in SHAPES)
    }


def assert_is_the_sample(state, rank):
    assert described(dict(state["model"])) == described(expected_model(rank))
    assert described(state["optimizer"]["state"]) == described(expected_adam_state())
    (group,) = state["optimizer"]["param_groups"]
    assert (group["params"], group["lr"], group["initial_lr"], group["betas"]) == ([0, 1, 2], 0.25, 0.5, (0.5, 0.75))
    scheduler = state["scheduler"]
    assert (scheduler["last_epoch"], scheduler["gamma"], scheduler["milestones"]) == (1, 0.5, {1: 1, 10: 1})
    assert described(state["values"]) == described(every_kind_of_value(rank))


@pytest.mark.parametrize("rank", range(RANKS))
def test_the_sample_opens_with_no_job(rank):
    state = load_checkpoint(SAMPLE, rank=rank)
    assert list(state) == ["model", "optimizer", "scheduler", "sharded", "values"]
    assert_is_the_sample(state, rank)
    assert described(state["sharded"]) == described({"table": counting(4, 6)})


def test_the_sample_is_restored(ranks_on, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "sample")

    def restore(rank, size):
        objects = new_objects()
        with Checkpointer(objects, path, name="sample") as checkpointer:
            assert checkpointer.restore() == STEP
        draws = random.random(), numpy.random.random(), torch.rand(1).item()
        objects["optimizer"].consolidate_state_dict(to=0)
        optimizer = objects.pop("optimizer").state_dict() if rank == 0 else None
        model, table = objects["model"].module, objects["sharded"].state["table"]
        assert model.head.weight is model.embed.weight
        states = {name: objects[name].state_dict() for name in ("scheduler", "values")}
        assert described(states["values"]) == described(every_kind_of_value(rank))
        assert described(dict(model.state_dict())) == described(expected_model(rank))
        if rank == 0:
            assert_is_the_sample({**states, "model": model.state_dict(), "optimizer": optimizer}, rank)
        return draws, table.to_local().tolist()

    for rank, (draws, shard) in enumerate(ranks_on(RANKS).run(restore)):
        seed = 100 + rank
        of_torch = torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()
        assert draws == (random.Random(seed).random(), numpy.random.RandomState(seed).random(), of_torch)
        assert shard == counting(4, 6)[:, 3 * rank : 3 * rank + 3].tolist()


def test_the_samples_checksums_are_as_documented():
    (folder,) = SAMPLE.iterdir()
    manifest = json.loads((folder / "manifest.json").read_text())
    checksum = manifest.pop("checksum")
    assert int(checksum, 16) == zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    assert (manifest["version"], manifest["save"], manifest["step"]) == (1, folder.name, STEP)
    parts = [(folder / f"rank-0000{rank}.safetensors").read_bytes() for rank in range(RANKS)]
    assert manifest["parts"] == [{"bytes": len(each), "crc32": f"{zlib.crc32(each):08x}"} for each in parts]


def test_the_safetensors_library_reads_the_sample_with_the_documents_example():
    page = (jobs.ROOT / "docs/checkpoint-format.md").read_text()
    (example,) = re.findall(r"```python\n(import json.*?)```", page, re.S)
    program = f"""{example}
import sys, safetensors.torch
folder, names = sys.argv[1], sys.argv[2:]
own = safetensors.torch.load_file(folder + "/rank-00001.safetensors")["model/norm.running_mean"]
found = [own, *(read_tensor(folder, name) for name in names)]
assert "gradkeel" not in sys.modules
print(json.dumps([[str(each.dtype), each.tolist()] for each in found]))
"""
    expected = {
        "model/embed.weight": counting(40, 30),
        "model/norm.running_mean": torch.full([30], 0.5),
        "optimizer/state/0/exp_avg": counting(40, 30) / 2,
        "sharded/table": counting(4, 6),
        "values/transposed": counting(2, 3).t(),
        "values/types/bfloat16": counting(3, dtype=torch.bfloat16),
        "values/scalar": torch.tensor(2.5),
    }
    command = [jobs.extra("frameworks", "python"), "-c", program, *SAMPLE.iterdir(), *expected]
    found = json.loads(subprocess.check_output(command, timeout=jobs.TIMEOUT))
    assert found == [[str(each.dtype), each.tolist()] for each in [torch.full([30], 1.5), *expected.values()]]
