"""The Checkpointer's cases, which training.py runs on PyTorch's own group."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common import CYCLES_PER_SECOND
from gradkeel.torch import BalancedOptimizer, Checkpointer


def take_step(model, optimizer, device):
    optimizer.zero_grad()
    model(torch.randn(32, 256, device=device)).square().mean().backward()
    optimizer.step()


def training(device, make_optimizer):
    """After two steps, so that DDP has regrouped its gradients."""
    layers = nn.Sequential(nn.Linear(256, 2048), nn.BatchNorm1d(2048), nn.Dropout(0.5), nn.Linear(2048, 256))
    model = DistributedDataParallel(layers.to(device), broadcast_buffers=False)
    objects = {"model": model, "optimizer": make_optimizer(model.parameters())}
    for _ in range(2):
        take_step(**objects, device=device)
    return objects


def values_of(model, optimizer):
    states = getattr(optimizer, "optim", optimizer).state_dict()["state"]
    found = {f"{key}/{name}": each for key, state in states.items() for name, each in state.items()}
    return {name: each.clone() for name, each in (found | model.state_dict()).items()}


def a_restored_run_has_the_same_bits(device):
    torch.manual_seed(dist.get_rank())
    results = []
    for name, make in ("plain", torch.optim.Adam), ("balanced", lambda each: BalancedOptimizer(each, torch.optim.Adam)):
        unbroken, restored = training(device, make), training(device, make)
        with Checkpointer(unbroken, name=name) as checkpointer:
            for step in range(1, 4):
                checkpointer.save(step)
                take_step(**unbroken, device=device)
        with Checkpointer(restored, name=name) as checkpointer:
            step = checkpointer.restore()
        take_step(**restored, device=device)
        results.append((step, values_of(**restored), values_of(**unbroken)))
    for step, found, expected in results:
        assert step == 3, f"it restored step {step}"
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def late_copies_overlap_and_miss_later_changes(device):
    """The stream that copies is first kept busy for a second, as it would be by a large model."""
    objects = training(device, torch.optim.Adam)
    with Checkpointer(objects, name="late") as checkpointer:
        for step in 1, 2:  # pinning a slot may wait for the whole GPU
            checkpointer.save(step)
            take_step(**objects, device=device)
        torch.cuda.synchronize()
        expected, copying = values_of(**objects), checkpointer._copier._streams[device]
        other = torch.zeros_like(expected["module.0.weight"])  # a kernel's first launch may wait for the whole GPU too
        with torch.cuda.stream(copying):
            torch.cuda._sleep(CYCLES_PER_SECOND)
        checkpointer.save(3)
        objects["model"](torch.randn(32, 256, device=device)).square().mean().backward()  # changes the statistics
        objects["model"].module[0].weight.detach().copy_(other)
        torch.cuda.current_stream().synchronize()
        has_overlapped = not copying.query()
        objects["optimizer"].step()
        step = checkpointer.restore()
    assert has_overlapped, "the forward and backward pass ended only after the copies"
    assert step == 3, f"it restored step {step}"
    torch.testing.assert_close(values_of(**objects), expected, rtol=0, atol=0)
