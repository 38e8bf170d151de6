"""Saves its state after every step, and goes on from it after a restart. See docs/checkpoints.md.

gradkeel run --cpu-ranks 2 --max-restarts 3 -- python examples/resume.py [FOLDER]
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import gradkeel.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", help="also save to this folder, which all ranks must share")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

dist.init_process_group("gradkeel")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
batches = torch.randn(16, 64, 8)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

objects = {"model": model, "optimizer": optimizer}
persist_every = 500 if arguments.folder else None
with gradkeel.torch.Checkpointer(objects, path=arguments.folder, persist_every=persist_every) as checkpointer:
    for step in range(checkpointer.restore(), arguments.epochs * len(batches)):
        epoch, index = divmod(step, len(batches))
        features = batches[index, rank::ranks]  # the step decides the batch, for any number of ranks
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), features.sum(1, keepdim=True))
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        checkpointer.save(step + 1)
        if rank == 0 and index == len(batches) - 1:
            print(f"epoch {epoch + 1}  loss {loss:.6f}")
dist.destroy_process_group()
