"""A script that starts its own ranks with mp.spawn. Each writes a sum and its group's type to $RECORDS."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def train(index, first, size):
    dist.init_process_group("gloo", init_method=os.environ.get("INIT"), rank=first + index, world_size=size)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 0.25]))
    result = f"{total.item()} {type(dist.group.WORLD).__name__}"
    Path(os.environ["RECORDS"], str(dist.get_rank())).write_text(result)
    dist.destroy_process_group()


if __name__ == "__main__":
    first, size = int(os.environ.get("GRADKEEL_FIRST_RANK", 0)), int(os.environ.get("GRADKEEL_WORLD_SIZE", 2))
    mp.spawn(train, args=(first, size), nprocs=int(os.environ.get("PET_NPROC_PER_NODE", 2)))
