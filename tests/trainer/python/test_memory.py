"""Bounded buffers, and the metrics that report memory."""

import os
import re

import psutil
import pytest
import torch
import torch.distributed as dist

import prometheus
from support import jobs
from support.process_tree import sidecars_of

MIB = 2**20


def peak_memory(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) * 1024


# In `make test`, two pods show that sizes and offsets beyond 32 bits hold.
@pytest.mark.parametrize("layout", [pytest.param((2,), marks=pytest.mark.slow), (1, 1)], ids=["one-pod", "two-pods"])
def test_a_tensor_over_two_gib_passes_through_bounded_buffers(ranks_on, layout):
    job = ranks_on(*layout)

    @job.run
    def _(rank, size):
        # An odd width, so that a piece in the wrong place shows.
        row = torch.arange(1_000_003).remainder(101).to(torch.uint8)
        tensor = row.repeat(2150, 1)
        assert tensor.numel() > 2**31
        before = peak_memory(os.getpid())

        def check(factor):
            assert all(torch.equal(each, row * factor) for each in tensor)

        dist.all_reduce(tensor)
        check(2)
        tensor.mul_(rank)
        dist.broadcast(tensor, 1)
        check(2)
        dist.send(tensor.floor_divide_(2), 1) if rank == 0 else dist.recv(tensor, 0)
        check(1)
        assert peak_memory(os.getpid()) - before < 64 * MIB

    sidecars = sidecars_of(job.process)
    assert len(sidecars) == len(layout)
    assert all(peak_memory(each.pid) < 64 * MIB for each in sidecars)
    job.broken = True  # its peaks would mislead the next test


def test_prometheus_sees_each_ranks_memory_and_collectives(ranks_on):
    job = ranks_on(1, 1)

    @job.run
    def reports(rank, size):
        torch.held_tensor = torch.ones(rank * 300 * MIB, dtype=torch.uint8)
        for _ in range(3):
            dist.all_reduce(torch.ones(1000))
        dist.send(torch.ones(5), 1) if rank == 0 else dist.recv(torch.ones(5), 0)
        return os.environ["GRADKEEL_METRICS_URL"], os.getpid()

    job.broken = True
    urls, pids = zip(*reports, strict=True)
    with prometheus.running(prometheus.sidecars_at(urls)) as server:

        def values(expression):
            return [value for _, (_, value) in sorted(server.by_rank(expression).items())]

        jobs.wait_for(lambda: len(values("gradkeel_device_memory_used_bytes")) == 2, "both sidecars to be scraped")
        labels = server.by_rank("gradkeel_device_memory_used_bytes")[1][0]
        assert (labels["training_job"], labels["kind"], labels["node"]) == ("job", "cpu", os.uname().nodename)
        used = values("gradkeel_device_memory_used_bytes")
        assert used == pytest.approx([psutil.Process(pid).memory_info().rss for pid in pids], rel=0.02)
        assert used[1] - used[0] == pytest.approx(300 * MIB, rel=0.1)
        assert values("sum by (rank) (gradkeel_device_memory_bytes)") == pytest.approx(used, rel=0.02)
        assert all(0 < each < 8 * MIB for each in values('gradkeel_device_memory_bytes{holder="aggregation"}'))
        assert all(
            used[1] < each <= psutil.virtual_memory().total for each in values("gradkeel_device_memory_total_bytes")
        )
        assert values('gradkeel_collective_bytes_total{op="allreduce"}') == [12000, 12000]
        assert values('gradkeel_collective_duration_seconds_count{op="allreduce"}') == [3, 3]
        assert values('gradkeel_collective_bytes_total{op=~"send|recv"}') == [20, 20]

        job.run(lambda rank, size: delattr(torch, "held_tensor"))
        job.broken = True
        jobs.wait_for(
            lambda: values("gradkeel_device_memory_used_bytes")[1] < used[1] - 250 * MIB, "memory to be freed"
        )
        assert values("gradkeel_device_memory_peak_bytes")[1] >= used[1] * 0.98
