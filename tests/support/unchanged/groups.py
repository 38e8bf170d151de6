"""Asks for process groups in every way that scripts do, and says what it got."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def report(label, group):
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total, group=group)
    if dist.get_rank() == 1:
        print(label, dist.get_backend(group), type(group).__name__, total.item())


dist.init_process_group("nccl")
report("world", dist.group.WORLD)
report("inherited", dist.new_group())
report("mixed", dist.new_group(backend="cpu:gloo,cuda:nccl"))
report("mesh", init_device_mesh("cpu", (2, 1)).get_group(0))
report("options", dist.new_group(backend="gloo", pg_options=dist.ProcessGroupGloo._Options()))
alone = dist.new_group([1], backend="GLOO")
if dist.get_rank() == 1:
    report("subgroup", alone)
dist.monitored_barrier(dist.new_group(backend="gloo"), timeout=timedelta(minutes=5))

layer = torch.nn.Linear(1, 1)
model = torch.nn.parallel.DistributedDataParallel(layer)
model(torch.tensor([dist.get_rank() + 1.0])).backward()
assert layer.weight.grad.item() == 1.5
dist.destroy_process_group()
