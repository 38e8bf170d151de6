"""Tensors that are reduced where they lie, and ordinary ones that the ranks reduce as they copy."""

import copy
import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import gradkeel.torch
from support import jobs

LARGE = 1_100_001  # of float32, enough to be reduced in place within a pod


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "memfd:gradkeel" in line
    return False


def shared_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:gradkeel")


def test_a_shared_tensor_works_in_any_collective_and_through_any_view(on_every_rank):
    @on_every_rank
    def _(rank, size):
        for dtype in [torch.float32, torch.bfloat16, torch.int64, torch.complex64]:
            tensor = gradkeel.torch.empty(2, LARGE, dtype=dtype)
            assert (tensor.shape, tensor.dtype, is_shared(tensor)) == ((2, LARGE), dtype, True)
            start = (torch.arange(2 * LARGE) % 7).view(2, LARGE).to(dtype)
            tensor.copy_(start)
            dist.all_reduce(tensor[1])
            dist.all_reduce(tensor[0, ::2], async_op=True).wait()
            start[1] *= size
            start[0, ::2] *= size
            assert torch.equal(tensor, start)
            dist.broadcast(tensor.mul_(rank), 1)
            assert torch.equal(tensor, start)
        assert gradkeel.torch.empty((0, 3)).shape == (0, 3)


def test_shared_memory_lasts_as_long_as_its_views_and_its_work(on_every_rank):
    @on_every_rank
    def _(rank, size):
        dist.all_reduce(torch.ones(LARGE))  # maps the group's memory
        dist.barrier()
        before = shared_mappings()
        view = gradkeel.torch.empty(LARGE).fill_(1)[5:].numpy()
        work = dist.all_reduce(gradkeel.torch.empty(LARGE).fill_(1), async_op=True)
        assert shared_mappings() == before + 2
        assert work.result()[0].eq(size).all()
        assert view.sum() == LARGE - 5
        del view, work
        dist.barrier()
        assert shared_mappings() == before


def test_bad_uses_are_refused(on_every_rank):
    @on_every_rank
    def _(rank, size):
        with pytest.raises(ValueError, match="out of memory: a shared buffer needs 4503599627370496 bytes"):
            gradkeel.torch.empty(2**50)
        with pytest.raises(RuntimeError, match="not resizable"):
            gradkeel.torch.empty(4).resize_(LARGE)
        with pytest.raises(ValueError, match="takes a DistributedDataParallel, not Linear"):
            gradkeel.torch.share_buckets(nn.Linear(1, 1))
        hooked = DistributedDataParallel(nn.Linear(1, 1))
        hooked.register_comm_hook(None, default_hooks.allreduce_hook)
        with pytest.raises(ValueError, match="has a communication hook"):
            gradkeel.torch.share_buckets(hooked)


def test_an_ordinary_tensor_stays_where_it_is_and_private(on_every_rank):
    @on_every_rank
    def _(rank, size):
        array = np.ones(LARGE, dtype=np.float32)
        dist.all_reduce(torch.from_numpy(array))
        assert (array == size).all()
        tensor = torch.ones(LARGE)
        address, alias = tensor.data_ptr(), torch.from_dlpack(tensor)
        dist.all_reduce(tensor)
        if (child := os.fork()) == 0:
            alias.numpy()[:] = 0
            os._exit(0)
        os.waitpid(child, 0)
        assert tensor.data_ptr() == address
        assert alias.eq(size).all()
        assert tensor.resize_(2 * LARGE)[:LARGE].eq(size).all()


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters", "join"])
def test_ddp_trains_to_the_same_bits_with_shared_buckets(on_every_rank, option):
    def train(rank, shares):
        torch.manual_seed(rank)
        layers = nn.Sequential(nn.Linear(20, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 1))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.05, **({} if option == "join" else {option: True}))
        if shares:
            gradkeel.torch.share_buckets(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        before = shared_mappings()
        with model.join(divide_by_initial_world_size=False, enable=option == "join"):
            for _ in range(5 + rank if option == "join" else 5):
                optimizer.zero_grad(set_to_none=False)
                model(torch.randn(8, 20)).square().mean().backward()
                optimizer.step()
        if shares:
            assert shared_mappings() > before
        if option == "gradient_as_bucket_view":
            assert [is_shared(each.grad) for each in model.parameters()] == [shares] * 6
            copy.deepcopy(model)
        return nn.utils.parameters_to_vector(model.parameters())

    @on_every_rank
    def _(rank, size):
        assert torch.equal(train(rank, shares=False), train(rank, shares=True))


def test_a_bucket_that_numpy_views_stays_where_it_is(on_every_rank):
    @on_every_rank
    def _(rank, size):
        model = DistributedDataParallel(nn.Linear(1000, 1000), gradient_as_bucket_view=True)
        gradkeel.torch.share_buckets(model)
        for step in range(5):
            model.zero_grad(set_to_none=False)
            model(torch.full((1, 1000), float(size * step))).sum().backward()
            if step == 1:
                alias = model.module.weight.grad.numpy()
        assert (alias == size * 4).all()


KILLED_IN_THE_MIDDLE = """
import os, signal, sys, torch, torch.distributed as dist, gradkeel.torch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.init_process_group("gradkeel")
tensor = (gradkeel.torch.empty if sys.argv[1] == "shared" else torch.empty)(2**24).fill_(1)
if dist.get_rank() == 1:
    work = dist.all_reduce(tensor, async_op=True)
    while tensor[0] == 1:
        pass
    os.kill(os.getpid(), signal.SIGKILL)
try:
    while True:
        dist.all_reduce(tensor)
        if not tensor.eq(2).all():
            sys.exit("a wrong sum")
except gradkeel.GradkeelError as error:
    print("failed:", error)
"""


@pytest.mark.parametrize("kind", ["shared", "ordinary"])
def test_a_rank_killed_in_the_middle_leaves_the_right_sum_or_an_error(kind):
    result = jobs.run("--cpu-ranks", 2, "--", sys.executable, "-c", KILLED_IN_THE_MIDDLE, kind)
    assert result.returncode == 128 + 9
    assert "[rank 0] failed:" in result.stdout
    assert "rank 1" in result.stdout
