"""A rank that trains with a Checkpointer, and records its state after every step. checkpointed.py is the test's side.

It has all that a restart could get wrong: dropout, batch norm, a scheduler, a BalancedOptimizer under DDP, and data
that each rank draws from its own generators. It uses the folder of recorded_rank.py, but its faults are "save N" and
"restore N": it kills itself at the Nth function call of the next of those, or at its end if that comes first.
"""

import argparse
import hashlib
import os
import random
import signal
import sys
import time

import numpy
import torch
import torch.distributed as dist
from recorded_rank import ATTEMPT, FOLDER, RANK, record
from torch import nn

import gradkeel.torch


def counting_calls(phase, function):
    """Returns the function's result, and how many calls it has made."""
    last, calls = None, 0
    if os.path.exists(path := f"{FOLDER}/fault-{ATTEMPT}-{RANK}"):
        with open(path) as file:
            fault_phase, number = file.read().split()
        last = int(number) if fault_phase == phase else None

    def die(where):
        record("fault", where)
        os.kill(os.getpid(), signal.SIGKILL)

    def count(frame, event, _):
        nonlocal calls
        if event in ("call", "c_call"):
            if calls == last:
                die(f"in {phase}, at {frame.f_code.co_qualname}:{frame.f_lineno}")
            calls += 1

    sys.setprofile(count)
    try:
        result = function()
    finally:
        sys.setprofile(None)
    if last is not None:
        die(f"after {phase}")
    return result, calls


def digest(tensors, *values):
    return hashlib.sha256(
        b"".join(each.detach().numpy().tobytes() for each in tensors) + repr(values).encode()
    ).hexdigest()[:16]


def describe(model, optimizer, scheduler):
    """`shared` is the same on all ranks. The ranks' `moments` have the same sum however the state is dealt out."""
    moments = [each[key] for each in optimizer.optim.state.values() for key in ("exp_avg", "exp_avg_sq")]
    generators = random.getstate(), numpy.random.get_state()[1].tobytes(), numpy.random.get_state()[2:]
    return {
        "shared": digest(model.parameters(), scheduler.last_epoch, optimizer.param_groups[0]["lr"]),
        "own": digest([*model.buffers(), *moments, torch.get_rng_state()], generators),
        "moments": sum(int(each.view(torch.int32).sum()) for each in moments),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--backend", default="gradkeel")
    parser.add_argument("--steps", type=int, help="without it, the run ends once the file `finish` exists")
    parser.add_argument("--path")
    parser.add_argument("--persist-every", type=int)
    parser.add_argument("--extra-mib", type=int, default=0, help="more state for each rank")
    parser.add_argument("--fixed-buckets", action="store_true", help="DDP does not regroup them after its first step")
    arguments = parser.parse_args()

    record("start")
    dist.init_process_group(arguments.backend)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 4))
    model = nn.parallel.DistributedDataParallel(layers, find_unused_parameters=arguments.fixed_buckets)
    optimizer = gradkeel.torch.BalancedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 50)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if arguments.extra_mib:
        objects["extra"] = nn.Module()
        objects["extra"].register_buffer("bytes", torch.full((arguments.extra_mib << 20,), RANK + 1, dtype=torch.uint8))
    for seed in (torch.manual_seed, numpy.random.seed, random.seed):
        seed(RANK + 1)

    # It is never closed, so what is on disk in the end is gradkeel's doing.
    checkpointer = gradkeel.torch.Checkpointer(objects, path=arguments.path, persist_every=arguments.persist_every)
    step, calls = counting_calls("restore", checkpointer.restore)
    record("restored", {"step": step, "calls": calls, **describe(model, optimizer, scheduler)})
    finish = torch.zeros(1)
    while step != arguments.steps and not finish:
        features = torch.randn(8, 16) * random.uniform(0.5, 2) + numpy.random.uniform(-1, 1)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features), features[:, :4]).backward()
        optimizer.step()
        scheduler.step()
        step += 1
        dist.all_reduce(finish.fill_(os.path.exists(f"{FOLDER}/finish")))
        record("step", {"step": step, **describe(model, optimizer, scheduler)})
        saved, calls = counting_calls("save", lambda: checkpointer.save(step))  # noqa: B023
        record("saved" if saved else "skipped", {"step": step, "calls": calls})
        if arguments.steps is None:
            time.sleep(0.02)
    record("finished", {"step": step})
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
