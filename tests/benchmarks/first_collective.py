"""A script that says when all its ranks have finished their first collective, on the backend that it is given."""

import sys
import time

import torch
import torch.distributed as dist

if sys.argv[1] == "gradkeel":
    import gradkeel.torch  # noqa: F401

dist.init_process_group(sys.argv[1])
total = torch.ones(1)
dist.all_reduce(total)
end = torch.tensor(time.monotonic(), dtype=torch.float64)
assert total.item() == dist.get_world_size()
dist.all_reduce(end, dist.ReduceOp.MAX)
if dist.get_rank() == 0:
    print("finished at", end.item())
dist.destroy_process_group()
