"""Saves in real sidecars: what is left when `save` is cut short at each of its stages, fails, or waits for a partner.

A rank stands in for a killed one by leaving `save` through an exception that nothing there catches. A new Checkpointer
of the same name then finds what the next attempt's would. Other tests kill real processes, at random instants.
"""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpointing import Holder, differences, network, states_of, stderr, steps_in, write

from gradkeel._snapshots import disk
from gradkeel._snapshots.memory import Place, Room, SidecarMemory
from gradkeel.torch import Checkpointer, CheckpointError, load_checkpoint
from gradkeel.torch._checkpoint import arguments, snapshots
from gradkeel.torch._checkpoint.copier import Copier
from gradkeel.torch._checkpoint.ranks import Ranks


class Killed(BaseException):
    pass


@pytest.fixture(params=["gradkeel", "gloo"])
def on_pods(request, ranks_on):
    """Three ranks in two pods that restart in place, with aggregation or without."""
    spec = {"aggregation": {"mode": "none"}} if request.param == "gloo" else {}
    return ranks_on(1, 2, backend=request.param, restartStrategy="InPlace", warmStandby=False, **spec).run


def at_step(step):
    """Objects whose every value shows the step: some split among the ranks, and some each rank's own."""
    return {"model": network(step), "held": Holder(own=torch.full([99], 10 * step + dist.get_rank()))}


class Run:
    def __init__(self, name, path=None, **options):
        self.objects = at_step(0)
        self.checkpointer = Checkpointer(self.objects, path, name=name, replicated=["model"], **options)

    def save(self, step, **options):
        for name, each in at_step(step).items():
            self.objects[name].load_state_dict(each.state_dict())
        return self.checkpointer.save(step, **options)

    def restore(self):
        step = self.checkpointer.restore()
        assert differences(states_of(self.objects), states_of(at_step(step))) == []
        return step


def failing(stage, error, only_if=True):
    def halfway(copier, copies, memory, commit, copy=Copier.copy):
        copy(copier, copies[: len(copies) // 2], memory, lambda: None)
        raise error

    def afterwards(memory, part, commit=SidecarMemory.commit):
        commit(memory, part)
        raise error

    patches = {
        "begin": mock.patch.object(SidecarMemory, "begin", side_effect=error),
        "copy": mock.patch.object(Copier, "copy", halfway),
        "commit": mock.patch.object(SidecarMemory, "commit", side_effect=error),
        "return": mock.patch.object(SidecarMemory, "commit", afterwards),
    }
    return patches[stage] if only_if else contextlib.nullcontext()


def test_a_kill_at_any_stage_of_save_leaves_the_last_step_that_all_ranks_finished(on_pods):
    @on_pods
    def _(rank, size):
        run, step = Run("kills"), 0
        for stage in "begin", "copy", "commit", "return":
            for killed in [0], [2], [0, 1, 2]:
                for _ in range(2):
                    run.save(step := step + 1, persist=True)
                for _ in range(2):  # the second time, in the first save after a restore
                    with failing(stage if rank in killed else "return", Killed), pytest.raises(Killed):
                        run.save(step + 1, persist=True)
                    step += stage == "return"
                    run = Run("kills")
                    assert run.restore() == step, (stage, killed)
        run.checkpointer.close()


def test_a_save_that_is_being_written_to_disk_is_left_as_it_is_and_is_what_a_kill_goes_back_to(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        may_write, write_part = threading.Event(), disk.write_part

        def slowly(*arguments):
            may_write.wait()
            return write_part(*arguments)

        run = Run("writing", tmp_path)
        with mock.patch.object(disk, "write_part", slowly if rank == 1 else write_part):
            run.save(1, persist=True)
            for step in 2, 3, 4:
                while not run.save(step):
                    pass
            with failing("copy", Killed, rank == 2), contextlib.suppress(Killed):
                while not run.save(5):
                    pass
            assert steps_in(tmp_path) == []
            dist.barrier()
            may_write.set()
            with stderr() as text:
                later = Run("writing", tmp_path)
                assert later.restore() == 1
        assert text.getvalue() == "gradkeel: restored step 1 from memory\n" * (rank == 0)
        assert differences(load_checkpoint(tmp_path, rank=rank), states_of(at_step(1))) == []
        later.checkpointer.close()


def test_after_a_rank_has_failed_to_copy_its_part_all_hear_of_it_and_the_last_whole_save_is_still_kept(on_pods):
    @on_pods
    def _(rank, size):
        run, error = Run("failures"), OSError("no memory")
        with (
            failing("begin", error, rank == 1),
            pytest.raises(CheckpointError, match="on rank 1: step 1 was not saved"),
        ):
            run.save(1)
        for step, stage in (2, "begin"), (12, "copy"), (22, "commit"):
            run.save(step, persist=True)
            with failing(stage, error, rank == 1), stderr() as text:
                run.save(step + 1, persist=True)
            assert (f"warning: step {step + 1} was not saved: OSError: no memory" in text.getvalue()) == (rank == 1)
            with pytest.raises(CheckpointError, match=f"on rank 1: step {step + 1} was not saved: OSError: no memory"):
                run.save(step + 2)
            with failing("copy", Killed), pytest.raises(Killed):
                run.save(step + 3, persist=True)
            assert run.restore() == step
        run.checkpointer.close()


def test_a_part_that_a_rank_drops_stops_nothing_and_the_last_whole_save_is_still_kept(on_pods):
    """As when a GPU's copies were torn."""

    @on_pods
    def _(rank, size):
        run = Run("dropped")
        run.save(1)
        with mock.patch.object(Copier, "copy") if rank == 1 else contextlib.nullcontext():
            run.save(2, persist=True)
        with failing("copy", Killed), pytest.raises(Killed):
            run.save(3, persist=True)
        assert run.restore() == 1
        run.checkpointer.close()


def test_close_writes_the_last_whole_save_even_if_an_earlier_attempt_made_it(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        Run("closing").save(1)
        run = Run("closing", tmp_path)
        with pytest.raises(CheckpointError, match="the sidecar has a save of step 1, which this one would replace"):
            run.save(2)
        run.restore()
        run.checkpointer.close()
        assert steps_in(tmp_path) == [1]

        run = Run("closing", tmp_path)
        run.save(run.restore() + 1)
        with failing("copy", OSError("no memory"), rank == 0):
            run.save(3, persist=True)
        with pytest.raises(CheckpointError, match="step 3 was not saved"):
            run.checkpointer.close()
        assert steps_in(tmp_path) == [1, 2]
        assert differences(load_checkpoint(tmp_path, rank=rank), states_of(at_step(2))) == []


def test_a_pod_that_has_lost_its_memory_gets_its_part_from_its_partner_and_else_the_disk_serves(on_pods, tmp_path):
    @on_pods
    def said(rank, size):
        run, parts, lines = Run("lost", tmp_path), SidecarMemory.parts, []
        run.save(1, persist=True)
        run.checkpointer.restore()  # waits for the disk
        run.save(2)
        for is_left, path, step in [
            (lambda part: True, tmp_path, 2),
            (lambda part: rank == 0, tmp_path, 2),
            (lambda part: rank > 0, tmp_path, 2),
            (lambda part: part.rank != 1, tmp_path, 1),
            (lambda part: part.rank != 1, None, 0),
        ]:
            run = Run("lost", path)
            left = mock.patch.object(SidecarMemory, "parts", lambda memory, f=is_left: list(filter(f, parts(memory))))
            with left, stderr() as text:
                assert run.restore() == step
            lines += text.getvalue().splitlines()
        run.checkpointer.close()
        return lines

    lost = "warning: the state in memory is lost: no pod has what rank 1 saved at step 2"
    assert [line.removeprefix("gradkeel: ").split(" (")[0] for line in said[0]] == [
        "restored step 2 from memory",
        *["restored step 2 from memory and a partner's copy"] * 2,
        *[lost, "restored step 1 from disk"],
        *[lost, "nothing to restore"],
    ]


def test_a_newer_save_on_disk_is_taken_unless_it_is_damaged_and_then_it_is_set_aside(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        Run("older").save(1)
        write(at_step(5), tmp_path, 5, replicated=["model"])
        assert Run("older", tmp_path).restore() == 5
        if rank == 0:
            (file,) = tmp_path.glob("*/rank-00001.safetensors")
            file.write_bytes(file.read_bytes()[::-1])
        run = Run("older", tmp_path)
        with stderr() as text:
            assert run.restore() == 1
        assert ("has been altered" in text.getvalue()) == (rank == 0)
        run.checkpointer.close()
        assert differences(load_checkpoint(tmp_path, rank=rank), states_of(at_step(1))) == []
        assert len(list(tmp_path.glob("step-000000005-*.damaged"))) == 1


def test_while_one_partner_is_slow_all_ranks_skip_and_the_waiting_stays_within_its_allowance(on_pods):
    @on_pods
    def said(rank, size):
        now, waits = 0.0, []

        def slow(memory, part, seconds):
            """The copy takes longer than the allowance, and ends at once for a caller that insists."""
            nonlocal now
            now += seconds
            waits.append(seconds)
            return "done" if seconds > 5 else "sending", ""

        with mock.patch.object(snapshots, "time", mock.Mock(monotonic=lambda: now)), stderr() as text:
            run = Run("slow")
            saved = [run.save(1)]
            with mock.patch.object(SidecarMemory, "wait_for_copy", slow if rank == 1 else lambda *_: ("done", "")):
                for step in range(2, 12):
                    saved.append(run.save(step))
                    now += 10
                assert saved == [True] + [False] * 10
                assert waits == pytest.approx([2.0] + [0.1] * 9 if rank == 1 else [])
                assert run.restore() == 1
                assert [run.save(12), run.save(13), run.save(14, persist=True)] == [True, False, True]
            assert run.restore() == 14
        run.checkpointer.close()
        return text.getvalue()

    assert [each.count("is not saved: copying a save to a partner takes longer") for each in said] == [1, 0, 0]


def test_a_copy_that_fails_is_told_once_and_stops_no_save(on_pods):
    @on_pods
    def said(rank, size):
        run = Run("unreachable")
        with mock.patch.object(SidecarMemory, "wait_for_copy", return_value=("failed", "no route")), stderr() as text:
            assert all(run.save(step) for step in range(1, 5))
        run.checkpointer.close()
        return text.getvalue()

    assert said[0] == "gradkeel: warning: worker 1 has no copy of step 1, so it would be lost with this pod: no route\n"


def test_too_little_room_is_told_to_all_ranks_at_the_first_save_and_when_the_state_has_grown(on_pods):
    @on_pods
    def _(rank, size):
        run, rooms = Run("room"), [Room(1 << 40, 1 << 40), Room(1 << 30, 0 if rank == 0 else 1 << 30)]
        for step in 1, 2:
            refused = pytest.raises(CheckpointError, match=r"a memory limit of 1.0 GiB .* by at least \d+ MiB")
            with mock.patch.object(SidecarMemory, "rooms", return_value=(rooms, 0)), refused:
                run.checkpointer.save(step, persist=True)
            assert run.checkpointer.save(step, persist=True)
            run.objects["held"].state["more"] = torch.zeros(1 << 18)
        run.checkpointer.close()


def test_a_training_with_another_path_does_not_restore_what_the_one_before_has_left_in_memory(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        Run(None, tmp_path / "first").save(3)
        arguments._made.clear()  # as in a new process
        assert Run(None, tmp_path / "second").restore() == 0
        assert Run(None, tmp_path / "first").restore() == 3


def test_close_makes_up_for_a_skipped_last_save_unless_the_state_has_changed(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        for changes in False, True:
            run = Run(None, tmp_path / str(changes))
            run.save(1)
            with mock.patch.object(SidecarMemory, "wait_for_copy", return_value=("sending", "")):
                assert not run.save(2)
            if changes and rank == 2:
                with torch.no_grad():
                    next(run.objects["model"].parameters()).add_(1)
            with stderr() as text:
                run.checkpointer.close()
            assert ("step 2 was skipped, and is not saved" in text.getvalue()) == (changes and rank == 0)
            saved = load_checkpoint(tmp_path / str(changes), rank=rank)
            assert differences(saved, states_of(at_step(1 if changes else 2))) == []


def test_the_last_save_that_has_copies_outlasts_three_whose_copies_fail(on_pods):
    @on_pods
    def _(rank, size):
        run, kept = Run("failing"), []
        run.save(1), run.save(2, persist=True)
        with mock.patch.object(SidecarMemory, "wait_for_copy", return_value=("failed" if rank == 0 else "done", "")):
            for step in 3, 4, 5, 6:
                run.save(step)
                dist.barrier()
                parts = run.checkpointer._snapshots.parts()
                kept.append(min(each.save.step for each in parts if each.role == "own"))
        assert kept == [1, 1, 1, 5]
        run.checkpointer.close()


def test_a_periodic_write_that_fails_is_told_and_does_not_end_a_job_that_restarts_in_place(on_pods, tmp_path):
    @on_pods
    def _(rank, size):
        run = Run(None, tmp_path, persist_every=1)
        with mock.patch.object(disk, "write_part", side_effect=CheckpointError("the disk is full")), stderr() as text:
            assert run.save(1)
            assert run.save(2, persist=True)
            with pytest.raises(CheckpointError, match="step 2 is not on disk: the disk is full"):
                run.save(3)
            with pytest.raises(CheckpointError, match="step 3 is not on disk: the disk is full"):
                run.checkpointer.close()
        assert ("error: step 1 is not on disk: the disk is full" in text.getvalue()) == (rank == 0)


@pytest.mark.parametrize(
    ("has_path", "in_place", "on_cluster", "asks"),
    [(True, False, False, True), (False, True, True, True), (False, False, True, False), (False, True, False, False)],
)
def test_the_exit_program_is_asked_for_if_it_can_write_or_hand_over(has_path, in_place, on_cluster, asks):
    memory = mock.Mock(SidecarMemory, place=Place("job", "node", 0, 1, in_place, on_cluster, on_cluster))
    with mock.patch.object(snapshots, "_connect", return_value=memory):
        snapshots.Snapshots("name", Ranks()).arrange_exit(has_path)
    assert memory.ask_for_exit_program.called == asks
