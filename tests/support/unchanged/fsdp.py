"""Trains with FSDP2, saves distributed checkpoints, and resumes from one. Its argument is a folder for them."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(20, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 1))
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    return model, torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        inputs = torch.randn(32, 20, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def state_of(model, optimizer):
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))  # noqa: B905


folder = Path(sys.argv[1])
dist.init_process_group()
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
model, optimizer = build(seed=0)
losses = train(model, optimizer, range(10))
saving = dcp.async_save(
    state_of(model, optimizer), checkpoint_id=folder / "middle", process_group=dist.new_group(backend="gloo")
)
losses += train(model, optimizer, range(10, 20))
saving.result()
dcp.save(state_of(model, optimizer), checkpoint_id=folder / "end")

model, optimizer = build(seed=1)
state = state_of(model, optimizer)
dcp.load(state, checkpoint_id=folder / "middle")
set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
resumed = train(model, optimizer, range(10, 20))
if dist.get_rank() == 0:
    torch.save({"losses": losses, "resumed": resumed}, folder / "losses.pt")
    for name in ["middle", "end"]:  # an older PyTorch cannot read them as they are
        dcp_to_torch_save(folder / name, folder / f"{name}.pt")
dist.destroy_process_group()
