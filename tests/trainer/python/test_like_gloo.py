"""Profiler events and sparse sums are what Gloo gives. tests/releases runs PyTorch's own suite as well."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile

from support.beside_torchrun import agreed_results

HABITS = """
import gc, torch, torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
rank = dist.get_rank()

dist.all_reduce(one_each := torch.sparse_coo_tensor([[rank]], [1.0], (4,)))
record(sparse=one_each.to_dense().tolist(), is_coalesced=one_each.is_coalesced())

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    optimizer.zero_grad()
    model(torch.tensor([step, step, 4 + rank])).square().sum().backward()
    optimizer.step()
table = model.module[0].weight
record(table=table.tolist(), rows=table.grad.coalesce().indices().tolist())

with torch.profiler.profile(record_shapes=True) as profile:
    dist.all_reduce(torch.ones(2, 3))
    dist.all_reduce(torch.ones(4), async_op=True).wait()
    dist.all_reduce_coalesced([torch.ones(1), torch.ones(2)])
    dist.broadcast(torch.ones(5), 0)
    dist.reduce(torch.ones(6), 0)
    dist.all_gather([torch.empty(7), torch.empty(7)], torch.ones(7))
    dist.all_to_all_single(torch.empty(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
    dist.barrier()
    dist.send(torch.ones(8), 1) if rank == 0 else dist.recv(torch.empty(8))
    model(torch.tensor([0])).sum().backward()
    # Gloo's threads end an event only after its call has returned. Freeing the group waits for them.
    del model
    gc.collect()
    dist.destroy_process_group()
events = [each for each in profile.events() if each.name.startswith("gloo:")]
record(events=sorted([each.name, each.input_shapes, each.is_async] for each in events))
"""


def test_sparse_sums_and_profiler_events_agree_with_gloo(tmp_path):
    first, second = agreed_results(tmp_path, HABITS)
    assert first["sparse"] == second["sparse"] == [1.0, 1.0, 0.0, 0.0]
    assert first["table"] == second["table"]
    assert first["rows"] == [[3, 4, 5]]
    assert ["gloo:all_reduce", [[2, 3]], True] in first["events"]
    assert ["gloo:recvAnySource", [[8]], True] in second["events"]
    assert "gloo:sparse_all_reduce" in [name for name, *_ in first["events"]]


@pytest.mark.parametrize("entries", [(3, 2, 3, 3), (0, 40, 1, 0), (0, 0, 0, 0)], ids=["even", "uneven", "none"])
def test_a_sparse_sum_is_the_dense_one_however_the_entries_are_spread(on_every_rank, entries):
    @on_every_rank
    def _(rank, size):
        def tensor_of(rank, dtype, sparse_dims):
            random, shape = torch.Generator().manual_seed(rank), (5, 5, 2)
            indices = torch.randint(5, (sparse_dims, entries[rank]), generator=random)  # some are repeated
            values = torch.randint(4, (entries[rank], *shape[sparse_dims:]), generator=random).to(dtype)
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)

        for kind in [(torch.float32, 1), (torch.bfloat16, 2), (torch.int64, 2)]:
            work = dist.all_reduce(tensor := tensor_of(rank, *kind), async_op=True)
            assert work.get_future().wait()[0] is tensor
            assert tensor.is_coalesced()
            assert tensor.to_dense().equal(sum(tensor_of(each, *kind).to_dense() for each in range(size)))


@pytest.mark.parametrize(
    ("asked", "device", "name"),
    [
        ("nccl", "cpu", "nccl"),
        ("undefined", "cpu", "gloo"),
        ("undefined", "cuda", "nccl"),
        ("cuda:nccl, cpu:GLOO", "cpu", "gloo"),
        ("cuda:nccl", "cpu", "nccl"),
    ],
)
def test_an_event_is_named_after_the_backend_that_was_asked_for_its_device(asked, device, name):
    from gradkeel.torch._profiler import backend_for

    assert backend_for(asked, device) == name


def test_an_event_lasts_until_its_call_finishes_or_the_profiler_stops(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        if rank == 0:
            with profile(record_shapes=True) as profiled:
                answered, unanswered = (dist.irecv(torch.empty(each), 1, tag=each) for each in (1, 2))
                dist.barrier()
                answered.wait()
                for _ in range(50):
                    dist.all_reduce(torch.ones(3))
            spans = {(each.name, str(each.input_shapes)): each.time_range for each in profiled.events()}
            barrier, last_sum = spans["gradkeel:barrier", "[]"], spans["gradkeel:all_reduce", "[[3]]"]
            assert spans["gradkeel:recv", "[[1]]"].end > barrier.start
            assert spans["gradkeel:recv", "[[2]]"].end > last_sum.end
            # A thread that is slow to finish makes another start. Without reuse there would be 53.
            assert sum(each.name == "gradkeel-profiler" for each in threading.enumerate()) <= 25
            dist.barrier()
            unanswered.wait()
        else:
            dist.barrier()
            if rank == 1:
                dist.send(torch.ones(1), 0, tag=1)
            for _ in range(50):
                dist.all_reduce(torch.ones(3))
            dist.barrier()
            if rank == 1:
                dist.send(torch.ones(2), 0, tag=2)


def test_many_unfinished_calls_all_get_events_from_a_bounded_number_of_threads(ranks_on):
    @ranks_on(3).run
    def _(rank, size):
        count = 400
        with profile() as profiled:
            receives = [dist.irecv(torch.empty(1), 1) for _ in range(count if rank == 0 else 0)]
        threads = sum(each.name == "gradkeel-profiler" for each in threading.enumerate())
        dist.barrier()
        for _ in range(count if rank == 1 else 0):
            dist.send(torch.ones(1), 0)
        for each in receives:
            each.wait()
        assert sum(each.name == "gradkeel:recv" for each in profiled.events()) == len(receives)
        assert threads <= 256
