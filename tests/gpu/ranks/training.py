"""`training.py DEVICE gradkeel|native`: the Python API on that kind of group, against PyTorch."""

import copy
import sys

import torch
import torch.distributed as dist
from checkpoints import a_restored_run_has_the_same_bits, late_copies_overlap_and_miss_later_changes
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

from common import NATIVE, metric, run_cases, set_up
from gradkeel.torch import BalancedOptimizer, split_model

MICROBATCHES = 4  # 1F1B needs one for each rank


def balanced_optimizer(device):
    torch.manual_seed(0)
    initial = nn.Sequential(nn.Linear(256, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Linear(2048, 1)).to(device)
    inputs = torch.randn(32, 256, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)

    def train(group, make_optimizer):
        model = DistributedDataParallel(copy.deepcopy(initial), process_group=group, bucket_cap_mb=2)
        optimizer = make_optimizer(model.parameters(), lr=0.0005, momentum=0.5)
        losses = []
        for _ in range(10):
            optimizer.zero_grad()
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return optimizer, (losses, list(model.parameters()))

    plain, expected = train(dist.new_group(backend=NATIVE[device.type]), torch.optim.SGD)
    balanced, found = train(None, lambda each, **options: BalancedOptimizer(each, torch.optim.SGD, **options))
    balanced.consolidate_state_dict(to=0)

    close = {"rtol": 1e-4, "atol": 1e-6, "check_device": False}
    torch.testing.assert_close(found, expected, **close)
    assert found[0][-1] < found[0][0], "the loss did not fall"
    if dist.get_rank() == 0:
        torch.testing.assert_close(balanced.state_dict()["state"], plain.state_dict()["state"], **close)
    share = sum(each.nbytes for each in initial.parameters()) / dist.get_world_size()
    held = sum(state["momentum_buffer"].nbytes for state in balanced.optim.state.values())
    assert abs(held - share) < 0.01 * share, f"this rank has {held} bytes of state, and not {share}"
    owned = metric("gradkeel_aggregation_owned_bytes")
    assert owned == {None: held}, f"the sidecar says that this rank owns {owned}, and not {held}"


def split(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())))
    inputs, targets = torch.randn(16, 64).to(device), torch.randn(16, 64).to(device)
    whole = copy.deepcopy(model).to(device)
    nn.functional.mse_loss(whole(inputs), targets).backward()

    hangs_on_gloo = device.type == "cpu" and torch.__version__ < "2.8"  # PyTorch 2.7's 1F1B schedule does
    name, make_schedule = ("gpipe", ScheduleGPipe) if hangs_on_gloo else ("1f1b", Schedule1F1B)
    stage = split_model(model, inputs, schedule=name, microbatches=MICROBATCHES)
    schedule = make_schedule(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    schedule.step(*([inputs] if stage.is_first else []), target=targets)

    found = {name: each.grad for name, each in stage.named_parameters()}
    assert 0 < len(found) < len(list(whole.parameters())), f"this stage has {list(found)}"
    torch.testing.assert_close(found, {name: whole.get_parameter(name).grad for name in found}, rtol=1e-4, atol=1e-6)


def mixed_parameters(device):
    """On a GPU they are more than one all-gather carries. Every rank makes the same values and gradients."""
    torch.manual_seed(0)
    values = [
        torch.randn(20_000_003 if device.type == "cuda" else 1003, device=device),
        torch.randn(33, 65, dtype=torch.bfloat16, device=device),
        torch.randn(8, 4, 3, 3, device=device).contiguous(memory_format=torch.channels_last),
    ]
    parameters = [nn.Parameter(each) for each in values]
    for each in parameters:
        each.grad = torch.randn_like(each)
    return parameters


def same_bits_as_the_plain_optimizer(device):
    def stepped(make_optimizer):
        optimizer = make_optimizer(parameters := mixed_parameters(device))
        optimizer.step()
        optimizer.step()
        return parameters

    spread = stepped(lambda each: BalancedOptimizer(each, torch.optim.Adam))
    pinned = stepped(lambda each: BalancedOptimizer(each, torch.optim.Adam, policy="pinned", ranks=[1]))
    torch.testing.assert_close([spread, pinned], [stepped(torch.optim.Adam)] * 2, rtol=0, atol=0)


def checkpoint_needs_little_gpu_memory(device):
    parameter = nn.Parameter(torch.zeros(64 << 20, device=device))  # with 512 MiB of state
    parameter.grad = torch.ones_like(parameter)
    optimizer = BalancedOptimizer([parameter], torch.optim.Adam)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimizer.consolidate_state_dict(to=1)
    grown = torch.cuda.max_memory_allocated() - before
    assert grown <= 128 << 20, f"it took {grown >> 20} MiB"


def step_does_not_wait_for_the_gpu(device):
    optimizer = BalancedOptimizer(mixed_parameters(device), torch.optim.Adam)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def main(kind, backend):
    device = set_up(kind)
    dist.init_process_group(NATIVE[kind] if backend == "native" else backend)
    cases = [balanced_optimizer, same_bits_as_the_plain_optimizer, split]
    if backend == "native":
        cases += [a_restored_run_has_the_same_bits]
    if (kind, backend) == ("cuda", "native"):
        cases += [checkpoint_needs_little_gpu_memory, step_does_not_wait_for_the_gpu]
        cases += [late_copies_overlap_and_miss_later_changes]
    run_cases(cases, device)


if __name__ == "__main__":
    main(*sys.argv[1:])
