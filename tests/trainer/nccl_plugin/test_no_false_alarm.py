"""Correct programs that could be taken for faulty ones. Each must be counted exactly, hear nothing, and succeed.

In each, some rank is late for long enough that the monitors compare the ranks' calls.
"""

import dataclasses
import itertools

import pytest

from support.nccl_program_job import LONG_WAIT, NCCL_V3, NCCL_V5, SETTINGS, NcclJob, in_each, with_kernel_events
from support.nccl_program_steps import FINISH, SYNC, call, group, on, repeat, say, split, step, transfer, until, world

SMALL = call("allreduce", 10)
FROM_2_27 = [setting for setting in SETTINGS if setting.nccl > NCCL_V3]


def late(rank):
    return on([rank], step("pause", seconds=LONG_WAIT))


def exchange(rank, peers):
    """What a rank calls in an all-to-all, in an order of its own."""
    sends = [call("send", 10 + rank + 3 * peer, peer=peer) for peer in peers]
    receives = [call("recv", 10 + peer + 3 * rank, peer=peer) for peer in peers]
    return on([rank], *(sends + receives if rank % 2 else receives + sends))


def in_any_order(*calls):
    return [on([rank], group(*calls[rank:], *calls[:rank])) for rank in range(3)]


def on_own_thread(comm, first_rank):
    return [
        late(first_rank),
        repeat(20, call("allreduce", 10 + first_rank, comm=comm), call("allgather", 5, comm=comm)),
    ]


ALL_TO_ALL = [exchange(0, [0, 1, 2]), exchange(1, [2, 1, 0]), exchange(2, [1, 0, 2])]
PROGRAMS = {
    "grouped calls": [
        split(backwards=[2, 1, 0]),
        late(1),
        # NCCL sorts these by size, and runs them in one kernel.
        group(SMALL, call("broadcast", 9000, root=1), call("allreduce", 5000), call("reduce", 70, root=2), SMALL),
        group(call("allgather", 20), group(call("allreduce", 30, comm="backwards"), call("reduce_scatter", 40))),
        group(),
        SYNC,
        late(0),
        group(*ALL_TO_ALL),
        group(on([0], SMALL), *transfer(0, 1), *transfer(2, 0), on([1, 2], SMALL)),
    ],
    # NCCL's manual forbids these orders. But NCCL sorts a group by communicator and by size, so such programs work.
    "grouped calls in different orders": [
        split(other=[0, 1, 2]),
        late(1),
        *in_any_order(SMALL, call("allreduce", 4000), call("reduce", 16000, root=1)),
        SYNC,
        late(0),
        *in_any_order(SMALL, call("allreduce", 20, comm="other")),
    ],
    "calls that only some ranks group": [
        late(2),
        on([0], group(SMALL, SMALL, SMALL)),
        on([1], group(SMALL, SMALL), SMALL),
        on([2], SMALL, SMALL, SMALL),
    ],
    "split communicators": [
        split(pair=[2, 0], alone=[1]),
        split(same=[0, 1, 2]),
        split("same", inner=[1, 2]),
        step("init", into={"fresh": [1, 0]}),
        late(2),
        *(call("allreduce", 10 + n, comm=comm) for n, comm in enumerate(["alone", "pair", "same", "inner", "fresh"])),
        call("broadcast", comm="pair", root=0),
        SYNC,
        step("destroy", comm="pair"),
        split(again=[2, 0]),
        late(0),
        call("allgather", comm="again"),
        SMALL,
    ],
    "threads with their own communicators": [
        split(a=[0, 1, 2]),
        split(b=[0, 1, 2]),
        # Each rank takes the communicators in another order, which in one thread would be a deadlock.
        step("threads", each=[on_own_thread("world", 0), on_own_thread("a", 1), on_own_thread("b", 2)]),
    ],
    "CUDA graphs": [
        SMALL,
        SYNC,
        step("capture", graph="never replayed", steps=[call("allgather", 7)]),
        late(1),
        step(
            "capture", graph="step", steps=[call("allreduce", 300), group(call("broadcast", root=2), *transfer(0, 1))]
        ),
        step("capture", graph="other", steps=[call("reduce_scatter", 40), group(*ALL_TO_ALL)]),
        late(2),
        repeat(5, step("replay", graph="other"), step("replay", graph="step"), SMALL),
        SYNC,
        step("replay", graph="step"),
    ],
    "equal bytes in different types": [
        late(0),
        *(
            on([rank], call("allgather", count, dtype), call("broadcast", count, dtype, root=1))
            for rank, (count, dtype) in enumerate([(800, "uint8"), (200, "float32"), (100, "int64")])
        ),
    ],
    "calls without data": [late(1), call("allreduce", 0), SMALL, call("broadcast", 0, root=0), SMALL],
    "forked children": [
        SMALL,
        SYNC,
        *(step("fork", ending=ending, seconds=0.5) for ending in ("exit", "_exit", "kill")),
        step("fork", ending="exit", until="finish"),
        late(1),
        SMALL,
    ],
    "a communicator that is aborted when it is idle": [
        split(spare=[0, 1, 2]),
        call("allreduce", comm="spare"),
        SYNC,
        SMALL,
        SYNC,
        late(2),
        step("abort", comm="spare"),
        SMALL,
    ],
}


def check_program(folder, name, setting):
    with NcclJob(folder, setting, [world(3), *PROGRAMS[name], *FINISH]) as job:
        job.check_no_alarm()


@in_each(*itertools.product(PROGRAMS, [SETTINGS[0], *with_kernel_events(SETTINGS[3:])]))
def test_no_alarm_for_any_of_these_programs(folder, case):
    check_program(folder, *case)


@pytest.mark.slow  # the test above has the oldest and the newest NCCL, and the tests below have every release
@in_each(*itertools.product(PROGRAMS, [*SETTINGS[1:3], *with_kernel_events(SETTINGS[:3])]))
def test_no_alarm_for_these_programs_in_the_other_settings(folder, case):
    check_program(folder, *case)


@in_each(*FROM_2_27)  # 2.26 can crash with several of them
def test_no_alarm_for_non_blocking_communicators(folder, setting):
    plan = [world(3), *PROGRAMS["grouped calls"], repeat(10, SMALL), *FINISH]
    with NcclJob(folder, setting, plan, env={"NCCL_COMM_BLOCKING": "0"}) as job:
        job.check_no_alarm()


@in_each(*SETTINGS[2:])
def test_no_alarm_for_collectives_that_nccl_makes_of_sends_and_receives(folder, setting):
    plan = [world(3), late(1), call("alltoall"), call("gather", root=1), SMALL, call("scatter", root=2), *FINISH]
    with NcclJob(folder, setting, plan) as job:
        job.check_no_alarm()


@in_each(*with_kernel_events(FROM_2_27))
def test_no_alarm_for_kernels_of_which_nccl_reports_no_end(folder, setting):
    plan = [world(3), late(1), repeat(5, SMALL), SYNC, step("pause", seconds=5), SMALL, *FINISH]
    with NcclJob(folder, setting, plan, env={"GPU_SIM_NCCL_WINDOWS": "symmetric"}, hangTimeoutSeconds=4) as job:
        # For symmetric memory 2.27 reports nothing, and later releases only the call, which has no duration.
        job.expected = {key: (0, volume) for key, (_, volume) in job.expected.items() if setting.nccl >= NCCL_V5}
        job.check_no_alarm()


@in_each(*FROM_2_27)
def test_no_alarm_for_a_communicator_that_is_shrunk_after_a_rank_has_left(folder, setting):
    plan = [world(3), SMALL, SYNC, on([1], say("goodbye"), step("exit", code=0)), until("left")]
    plan += [step("shrink", comm="world", into={"rest": [0, 2]}), late(2), call("broadcast", comm="rest", root=2)]
    # Rank 1 shares its worker, whose metrics then outlast it.
    with NcclJob(folder, dataclasses.replace(setting, layout=(2, 1)), [*plan, on([0, 2], *FINISH)]) as job:
        job.await_said("goodbye", [1])
        job.signal("left")
        job.check_no_alarm(ranks=[0, 2])


@in_each(*FROM_2_27, *with_kernel_events(FROM_2_27))
def test_no_alarm_for_ranks_that_abort_a_call_and_go_on_without_the_rank_that_missed_it(folder, setting):
    plan = [world(3), SMALL, SYNC, on([1], until("finish"), step("exit", code=0)), SMALL, until("give up")]
    plan += [step("shrink", comm="world", into={"rest": [0, 2]}, abort=True), step("abort", comm="world")]
    with NcclJob(folder, setting, [*plan, late(2), call("allgather", comm="rest"), *FINISH]) as job:
        job.await_waiting(0)
        job.signal("give up")
        job.await_said("done", [0, 2])
        job.wait_for(lambda: not any(job.by_rank("gradkeel_rank_waiting_seconds").values()), "the waits to end")
        job.finish_quietly()


# 9,000 calls are more than a call log holds.
@in_each(*zip([1000, 1000, 3000, 1000], [SETTINGS[0], *with_kernel_events(FROM_2_27)], strict=True))
def test_no_alarm_for_a_rank_that_is_thousands_of_calls_ahead_of_its_gpu(folder, case):
    times, setting = case
    calls = repeat(times, call("allreduce", 3), call("allgather", 2), call("allreduce", 5))
    plan = [world(3), SMALL, SYNC, on([0], step("compute", until="go")), on([1], until("go")), calls, say("queued")]
    with NcclJob(folder, setting, [*plan, *FINISH]) as job:
        job.await_said("queued", [0, 2])
        job.await_waiting(2)
        job.signal("go")
        job.check_no_alarm()


@in_each()
def test_no_alarm_for_several_programs_in_turn(folder, setting):
    # The others start the second program while rank 2 is still in the first.
    first = [world(3), repeat(3, SMALL), SYNC, late(2)]
    second = [world(3), late(1), call("broadcast", root=0), SYNC, step("exit", code=0)]
    with NcclJob(folder, setting, first, second, [world(3), late(0), call("allgather"), *FINISH]) as job:
        job.check_no_alarm()


@in_each(*SETTINGS[:2], *with_kernel_events())
def test_no_alarm_when_all_ranks_are_idle_for_longer_than_the_hang_timeout(folder, setting):
    plan = [world(3), SMALL, SYNC, step("capture", graph="step", steps=[SMALL]), step("pause", seconds=5), SMALL]
    with NcclJob(folder, setting, [*plan, *FINISH], hangTimeoutSeconds=3) as job:
        job.check_no_alarm()
