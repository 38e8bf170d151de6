"""The training state in the stored sample of docs/checkpoint-format.md, and the script that writes it:

    scripts/dev torchrun --standalone --nproc-per-node 2 tests/trainer/python/checkpoint_sample.py

Every later release must open a released sample, so a new format gets a new SAMPLE beside the old ones.
All values are exact in binary, so that a test can state them without running any of this.
"""

import collections
import pathlib
import random
import shutil

import numpy
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from gradkeel.torch import BalancedOptimizer, Checkpointer

SAMPLE = pathlib.Path(__file__).with_name("checkpoint_v1")
RANKS = 2
STEP = 7


def counting(*shape, start=0, dtype=torch.float32):
    return torch.arange(start, start + numpy.prod(shape, dtype=int)).to(dtype).reshape(shape)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 30)
        self.norm = nn.BatchNorm1d(30)
        self.head = nn.Linear(30, 40, bias=False)
        self.head.weight = self.embed.weight


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def every_kind_of_value(rank):
    types = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn"
    return {
        "plain": [None, True, rank, -(2**70), 0.1, 'a "text", é\n'],
        "floats": [float("inf"), float("-inf"), float("nan"), -0.0],
        "sequences": [(1, (2,)), {3}, frozenset({4}), torch.Size([5, 6]), range(1, 9, 2), collections.deque([7], 3)],
        "mappings": [
            {1: "a", (2, 3): "b", None: "c"},
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            collections.defaultdict(list, key=[1]),
        ],
        "others": [1 - 2j, b"\0\xff", bytearray(b"ab"), torch.bfloat16, torch.device("cuda", 1), pathlib.Path("/a/b")],
        "numpy": [numpy.arange(6, dtype=">i2").reshape(2, 3), numpy.float32(1.5), numpy.array(["ab", "c"])],
        "types": {name: counting(3, start=rank, dtype=getattr(torch, name)) for name in types.split()},
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "transposed": counting(2, 3).t(),
        "sparse": torch.tensor([[0.0, 1.0], [2.0, 0.0]]).to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [3], check_invariants=True),
    }


def new_objects():
    """As a script has them before it restores."""
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = BalancedOptimizer(model.parameters(), optim.Adam, lr=0.5, betas=(0.5, 0.75))
    mesh = init_device_mesh("cpu", (RANKS,))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": optim.lr_scheduler.MultiStepLR(optimizer, [1, 10], gamma=0.5),
        "sharded": Holder({"table": DTensor.from_local(torch.zeros(4, 3), mesh, [Shard(1)])}),
        "values": Holder({}),
    }


def give_values(objects, rank):
    model = objects["model"].module
    for each in model.parameters():
        each.grad = counting(*each.shape)
    objects["optimizer"].step()
    objects["scheduler"].step()
    assert len(objects["optimizer"].owners(model.embed.weight)) == RANKS
    with torch.no_grad():
        for start, each in enumerate(model.parameters()):
            each.copy_(counting(*each.shape, start=start))
        model.norm.running_mean.fill_(rank + 0.5)
        model.norm.num_batches_tracked.fill_(rank + 3)
        objects["sharded"].state["table"].to_local().copy_(counting(4, 6).chunk(RANKS, dim=1)[rank])
    objects["values"].state = every_kind_of_value(rank)
    for seed in random.seed, numpy.random.seed, torch.manual_seed:
        seed(100 + rank)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if rank == 0 and SAMPLE.exists():
        shutil.rmtree(SAMPLE)
    objects = new_objects()
    with Checkpointer(objects, SAMPLE) as checkpointer:
        give_values(objects, rank)
        checkpointer.save(STEP)
    for claim in SAMPLE.glob("gradkeel*") if rank == 0 else ():
        claim.unlink()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
