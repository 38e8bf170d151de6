"""What a sidecar and a waiting rank cost, in memory and CPU time."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import gradkeel.torch

MIB = 2**20


def cpu_seconds(pid):
    """From the process's own clock, since /proc counts in hundredths of a second."""
    return time.clock_gettime((~pid << 3) | 2)


def test_an_idle_sidecar_is_small_and_waiting_ranks_sleep(ranks_on):
    job = ranks_on(2)
    job.run(lambda rank, size: dist.all_reduce(torch.ones(10 * MIB)))
    (sidecar,) = job.sidecars()
    assert sidecar.memory_info().rss < 16 * MIB
    start, used = time.monotonic(), cpu_seconds(sidecar.pid)

    @job.run
    def waiting(rank, size):
        before = time.process_time()
        if rank == 0:
            time.sleep(3)
        dist.all_reduce(torch.ones(MIB // 4))
        return time.process_time() - before

    assert cpu_seconds(sidecar.pid) - used < 0.01 * (time.monotonic() - start)
    assert waiting[1] < 0.02 * 3


@pytest.mark.parametrize(("layout", "calls"), [((2,), 100_000), ((1, 1), 30_000)])
def test_memory_stays_flat_over_many_collectives_on_tensors_that_come_and_go(ranks_on, layout, calls):
    job = ranks_on(*layout)

    def churn(count):
        def on_rank(rank, size):
            for number in range(count):
                length = 100_000 if number % 100 == 0 else 1 + number % 1000
                tensor = (gradkeel.torch.empty if number % 50 == 1 else torch.empty)(length).fill_(1)
                if work := dist.all_reduce(tensor, async_op=number % 10 == 2):
                    work.wait()
                assert tensor[-1] == size
            return os.getpid()

        processes = [*job.sidecars(), *map(psutil.Process, job.run(on_rank))]
        return [(each.memory_info().rss, each.num_fds(), len(each.memory_maps(False))) for each in processes]

    for before, after in zip(churn(5_000), churn(calls), strict=True):
        assert after[0] - before[0] < MIB
        assert after[1] == before[1]
        assert after[2] - before[2] < 10
