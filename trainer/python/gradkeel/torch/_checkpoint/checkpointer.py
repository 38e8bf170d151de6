"""`Checkpointer`: saves the training state at every step, and restores it after a restart. See docs/checkpoints.md.

The training script calls it, from one thread, and every call is a collective. A rank has two slots. A save begins
with one small all-gather, which shows that every rank has finished the save before. That one is kept, and the other
slot is overwritten, so a kill at any instant leaves a save that is whole on all ranks.
"""

from __future__ import annotations

import atexit
import collections
import os
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ... import _gradient_check
from ..._snapshots import disk
from ..._snapshots.parts import CheckpointError, DiskSettings, Part, Save, tell
from .arguments import check_name, folder_named, name_for, ranks_of, whole_number
from .capture import Capture
from .copier import Copier, Copy, cut
from .disk_writer import DiskWriter
from .part_format import Layout, Saved
from .ranks import cause_of, describe_ranks
from .reader import Source
from .replicas import Replicas
from .snapshots import Snapshots
from .sources import find_on_disk, refuse_to_overwrite
from .state import TrainingState

_SAVES_BEFORE_GIVING_UP_COPY = 3
_closers: dict[str, weakref.WeakMethod[Callable[[], None]]] = {}  # by name


class _Status(NamedTuple):
    """What a rank tells the others at the start of a save."""

    has_failed: int = 0
    step: int = 0
    persists: int = 0
    asks_to_persist: int = 0
    lacks_last: int = 0  # its part of the last save never became whole
    is_copying: int = 0  # the last save, to its partner
    copy_has_failed: int = 0
    is_writing: int = 0  # an earlier one, to disk
    write_has_failed: int = 0
    needs_plan: int = 0
    needs_room: int = 0
    sample: int = 0


class Checkpointer:
    """Keeps `objects`, which are anything with state_dict() and load_state_dict(), and each rank's random state.

    With `path`, a folder that all ranks share, saves also go to disk: every `persist_every` steps, and when the job
    stops. The newest `keep` stay there. `replicated` names modules whose parameters are equal on all ranks, though no
    DistributedDataParallel says so. `name` tells a job's Checkpointers apart, in place of their paths or order.
    """

    def __init__(
        self,
        objects: Mapping[str, Any],
        path: str | os.PathLike[str] | None = None,
        persist_every: int | None = None,
        *,
        keep: int = 2,
        process_group: Any = None,
        replicated: Collection[str] = (),
        name: str | None = None,
    ) -> None:
        self._ranks = ranks = ranks_of(process_group)
        with ranks.checking():
            check_name(name)
            if path is None and persist_every is not None:
                raise ValueError("gradkeel: persist_every needs a path")
            path = None if path is None else folder_named(path)
            self._persist_every = None if persist_every is None else whole_number("persist_every", persist_every, 1)
            keep = whole_number("keep", keep, 1)
            self._state = TrainingState(objects, ranks, replicated)
        self._name = name_for(name, ranks.gather(path)[0], ranks)
        self._run = self._agree_on(
            {"name": self._name, "path": path is not None, "persist_every": self._persist_every, "keep": keep}
        )

        # As when a notebook's cell is run again.
        if self._name in _closers and (close_earlier := _closers[self._name]()):
            close_earlier()
        self._snapshots = Snapshots(self._name, ranks)
        self._replicas, self._copier = Replicas(ranks), Copier()
        self._layout: Layout | None = None
        self._has_looked = False  # for an earlier save, which `save` must not replace unasked
        self._serial = 0
        self._last: Save | None = None  # begun or restored
        self._last_part: Part | None = None  # once this process has committed it
        self._on_disk: Save | None = None  # the last that has been, or is being, written
        # Until this rank's part is whole: what `_last` and `_on_disk` go back to if it never is.
        self._lacks_last = False
        self._fallback: tuple[Save | None, Save | None] = None, None
        self._failure: CheckpointError | None = None  # of the last save, which the other ranks have yet to hear of
        self._uncopied = 0  # saves in a row that some partner lacks
        self._has_skipped = False
        self._skipped: tuple[int, Any] | None = None  # if the latest call skipped: its step, and the state's version
        self._write_was_asked = False  # with `persist`, for the latest write
        self._writer = None if path is None else self._open_folder(path, keep)
        with ranks.checking():
            self._snapshots.arrange_exit(has_path=path is not None)
        if path is None and not self._snapshots.outlives_attempt:
            self._tell(
                "warning: this Checkpointer's saves will not outlive a fault; give it a path, or restart in place "
                "(restartStrategy: InPlace, or gradkeel run --max-restarts N)"
            )
        self._is_closed = False
        _closers[self._name] = weakref.WeakMethod(self._give_way)

    def _agree_on(self, settings: dict[str, Any]) -> str:
        """Returns a random text that is the same on all ranks."""
        gathered = self._ranks.gather((settings, os.urandom(4).hex()))
        for rank, (other, _) in enumerate(gathered):
            for key, first in gathered[0][0].items():
                if other[key] != first:
                    raise CheckpointError(
                        f"gradkeel: the ranks' Checkpointers differ in {key}: "
                        f"{first!r} on rank 0, and {other[key]!r} on rank {rank}"
                    )
        return gathered[0][1]

    def _open_folder(self, path: str, keep: int) -> DiskWriter:
        place = self._snapshots.place
        owner = self._ranks.gather(f"{'job ' + place.job if place else 'run ' + self._run} ({self._name})")[0]
        writer = DiskWriter(DiskSettings(path, keep, owner), self._ranks, self._snapshots.report)
        if place is None:
            atexit.register(self._write_at_exit, os.getpid())
        return writer

    def restore(self) -> int:
        """Loads the newest whole save into the objects, and returns its step. Returns 0 if there is none."""
        self._refuse_if_closed()
        began = time.monotonic()
        self._ranks.each(self._finish_background_work)
        in_memory, lost = self._snapshots.find_newest()
        stored = self._writer.saves() if self._writer else []
        newer = [each for each in stored if in_memory is None or each.save > in_memory.save]
        try:
            source = find_on_disk(self._ranks, newer, disk.set_aside) or in_memory
        except disk.Damaged as error:
            if in_memory is None:
                raise
            source = in_memory
            self._ranks.each(lambda: [disk.set_aside(each) for each in newer if self._ranks.rank == 0])
            self._tell(f"warning: {cause_of(error)}. Falling back to step {source.save.step} in memory")
        if lost:
            self._tell(f"warning: the state in memory is lost: {lost}")
        if source is None:
            self._tell("nothing to restore")
        else:
            self._load(source, began)
            self._on_disk = next((each.save for each in stored if each.save <= source.save), None)
        self._has_looked = True
        return 0 if source is None else source.save.step

    def _load(self, source: Source, began: float) -> None:
        self._state.restore(source)
        _gradient_check.resume_at(source.save.step)
        if self._last is not None:  # going back within one process: its later saves must not be taken for new ones
            self._run = self._agree_on({})
        self._last, self._last_part, self._serial = source.save, None, source.save.serial
        self._lacks_last, self._failure, self._skipped = False, None, None
        self._snapshots.report(f"restored_{source.origin}", source.save.step, time.monotonic() - began)
        self._tell(f"restored step {source.save.step} from {source.description}")

    def save(self, step: int, *, persist: bool = False) -> bool:
        """Saves the state as that after `step` steps, and returns once it may change again.

        Returns False if it has skipped this step, because the last one is still on its way to a partner. With
        `persist` it never skips, and also starts writing this step to disk.
        """
        self._refuse_if_closed()
        began = time.monotonic()
        if not self._has_looked:
            self._refuse_to_overwrite()
        try:
            (status, capture, header), failure = self._prepare(step, persist), None
        except Exception as error:
            status, failure = _Status(has_failed=True), error
        status = status._replace(lacks_last=self._lacks_last)
        statuses = [_Status(*each) for each in self._ranks.gather_numbers(status)]
        anyone = _Status(*map(max, zip(*statuses)))
        if anyone.lacks_last:
            self._forget_last()
            anyone = anyone._replace(is_copying=False, copy_has_failed=False, is_writing=False)
        if anyone.has_failed:
            self._ranks.raise_together(failure)
        _refuse_different_steps(statuses)
        if anyone.is_copying:
            self._skip(status.step, capture)
            return False
        self._skipped = None

        if anyone.needs_plan or sum(each.sample for each in statuses) % 2**64 != 0:
            self._replicas.plan(capture, self._serial)
            with self._ranks.checking():
                header, anyone = self._lay_out(capture), anyone._replace(needs_room=True)
        assert self._layout is not None
        if anyone.needs_room:
            self._snapshots.check_room(len(header) + self._layout.data_bytes)
        # Before this save's own write can fail.
        write_failure = self._writer.take_failure() if self._writer and anyone.write_has_failed else None
        try:
            self._copy(status, capture, header, self._choose_kept(anyone))
            self._snapshots.report("saved", status.step, time.monotonic() - began)
        except Exception as error:
            self._note_failure(error)
        if anyone.needs_room:  # a slow save anyway. After any other, the ranks hear of a failure at their next call
            self._ranks.each(self._raise_failure)
        was_asked = self._write_was_asked
        if status.persists:
            self._write_was_asked = bool(anyone.asks_to_persist)
        if anyone.write_has_failed:
            self._report_write_failure(write_failure, was_asked)
        return True

    def _prepare(self, step: int, persist: bool) -> tuple[_Status, Capture, bytes]:
        """All that needs no other rank. The header is empty if the ranks must first plan again."""
        self._finish_copies()
        self._raise_failure()
        step = whole_number("step", step, 0)
        if self._last is not None and step < self._last.step:
            raise CheckpointError(
                f"gradkeel: cannot save step {step} after step {self._last.step}; steps must not go back"
            )
        writer, every = self._writer, self._persist_every
        is_due = every is not None and step // every > (self._on_disk.step if self._on_disk else 0) // every
        must_save = bool(persist) or is_due
        if writer and must_save:
            writer.wait()
        is_copying = self._last_part is not None and self._snapshots.is_still_copying(self._last_part, must_save)
        capture = self._state.capture()
        is_planned = self._replicas.is_planned_for(capture)
        header = self._lay_out(capture) if is_planned else b""
        status = _Status(
            step=step,
            persists=must_save,
            asks_to_persist=bool(persist),
            is_copying=is_copying,
            copy_has_failed=self._last_part is not None and self._snapshots.copies_fail,
            is_writing=writer is not None and writer.is_writing,
            write_has_failed=writer is not None and writer.has_failed,
            needs_plan=not is_planned or self._state.may_have_diverged(),
            needs_room=self._layout is None or self._snapshots.has_outgrown(len(header) + self._layout.data_bytes),
            sample=self._replicas.sample(capture, self._serial),
        )
        return status, capture, header

    def _choose_kept(self, anyone: _Status) -> Save | None:
        """The save that stays, while the other slot is overwritten."""
        self._uncopied = self._uncopied + 1 if anyone.copy_has_failed else 0
        if anyone.is_writing:
            return self._on_disk
        # A node that is failing may first fail to copy. Then only the save before would outlive its pod.
        if 0 < self._uncopied <= _SAVES_BEFORE_GIVING_UP_COPY and self._fallback[0] is not None:
            return self._fallback[0]
        return self._last

    def _lay_out(self, capture: Capture) -> bytes:
        tensors = [Saved(each, *self._replicas.saved_by_this_rank(each)) for each in capture.tensors]
        if self._layout is None or self._layout.tensors != tensors:
            self._layout = Layout(tensors)
        return self._layout.header(capture.state, capture.scattered, capture.has_subgroups)

    def _copy(self, status: _Status, capture: Capture, header: bytes, keep: Save | None) -> None:
        assert self._layout is not None
        self._serial += 1
        save = Save(status.step, self._serial, self._run)
        self._lacks_last, self._fallback = True, (keep, self._on_disk)
        self._last, self._last_part = save, None
        if self._writer and status.persists:
            self._on_disk = save
        size, settings = len(header) + self._layout.data_bytes, self._writer.settings if self._writer else None
        part = Part(
            self._name, save, self._ranks.rank, self._ranks.size, size, settings, partner=self._snapshots.partner
        )
        memory = self._snapshots.memory.begin(part, keep)
        memory[: len(header)] = header
        copies = [
            Copy(cut(capture.data[place], span), len(header) + position, capture.optimizers[place])
            for place, span, position in self._layout.copies
        ]

        def commit() -> None:
            self._snapshots.memory.commit(part)
            self._last_part, self._lacks_last = part, False
            if self._writer and status.persists:
                self._writer.start(part, memory)

        self._copier.copy(copies, memory, commit)

    def _finish_copies(self) -> None:
        try:
            self._copier.finish()
        except Exception as error:
            self._note_failure(error)

    def _note_failure(self, error: Exception) -> None:
        assert self._last is not None
        self._failure = CheckpointError(f"gradkeel: step {self._last.step} was not saved: {cause_of(error)}")
        tell(f"warning: {cause_of(self._failure)}")

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _forget_last(self) -> None:
        """Some rank lacks its part, so the save that was kept must be kept again."""
        if self._writer:
            self._writer.wait()
        self._last, self._on_disk = self._fallback
        self._last_part, self._lacks_last = None, False

    def _save_if_skipped(self) -> None:
        """The last call of `save` may have skipped. That can be made up for, unless the state has changed since."""
        if self._skipped is None:
            return
        step, version = self._skipped
        if all(self._ranks.each(lambda: self._state.capture().version() == version)):
            self.save(step, persist=True)
        else:
            self._tell(f"warning: step {step} was skipped, and is not saved; pass persist=True to the last save")

    def _skip(self, step: int, capture: Capture) -> None:
        self._skipped = step, capture.version()
        self._snapshots.report("skipped", step)
        if not self._has_skipped:
            self._has_skipped = True
            self._tell(
                f"step {step} is not saved: copying a save to a partner takes longer than a step, so some are skipped"
            )

    def _refuse_to_overwrite(self) -> None:
        in_memory, _ = self._snapshots.find_newest()
        if in_memory is not None:
            raise refuse_to_overwrite(in_memory.save, "the sidecar")
        if self._writer and (stored := self._writer.saves()):
            raise refuse_to_overwrite(stored[0].save, self._writer.settings.path)
        self._has_looked = True

    def close(self) -> None:
        """Writes the last save to disk, if there is a path, and waits for that. Raises if it cannot be written."""
        if self._is_closed:
            return
        try:
            self._save_if_skipped()
            self._ranks.each(self._finish_background_work)
            if self._writer and self._has_looked:
                self._writer.write_newest(self._snapshots)
            self._ranks.each(self._raise_failure)
        finally:
            self._release()

    def __enter__(self) -> Checkpointer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        """After an exception the other ranks may not come here, so the last save is left to the job's end."""
        if kind is None:
            self.close()

    def _give_way(self) -> None:
        if self._is_closed:
            return
        try:
            self._finish_background_work()
            if self._snapshots.place is None:  # its slots end with it
                self._write_at_exit(os.getpid())
        finally:
            self._release()

    def _release(self) -> None:
        self._is_closed = True
        atexit.unregister(self._write_at_exit)
        self._copier.close()
        self._snapshots.memory.close()
        if self._writer:
            self._writer.release()

    def _finish_background_work(self) -> None:
        self._finish_copies()
        if self._last_part is not None:
            self._snapshots.is_still_copying(self._last_part, must_wait=True)
        if self._writer:
            self._writer.wait()

    def _write_at_exit(self, process: int) -> None:
        """Outside a job, where no exit program runs."""
        if os.getpid() != process or self._writer is None:
            return
        try:
            self._finish_background_work()
            self._writer.write_own_parts(self._snapshots)
        except CheckpointError as error:
            tell(f"the last save is not on disk: {cause_of(error)}")

    def _report_write_failure(self, failure: CheckpointError | None, was_asked: bool) -> None:
        """Where the state outlives a fault, raising at each periodic write would use up the restarts and lose it."""
        try:
            self._ranks.raise_together(failure)
        except CheckpointError as error:
            if was_asked or not self._snapshots.outlives_attempt:
                raise
            self._tell(f"error: {cause_of(error)}. The training goes on, with its state only in memory")

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise CheckpointError(
                "gradkeel: this Checkpointer has been closed, or replaced by one of the same name or path"
            )

    def _tell(self, text: str) -> None:
        if self._ranks.rank == 0:
            tell(text)


def _refuse_different_steps(statuses: list[_Status]) -> None:
    by_call = collections.defaultdict(list)
    for rank, each in enumerate(statuses):
        by_call[each.step, each.persists].append(rank)
    if len(by_call) > 1:
        is_same_step = len({step for step, _ in by_call}) == 1
        calls = [
            f"{describe_ranks(ranks)}: step {step}" + (f" with persist={bool(persists)}" if is_same_step else "")
            for (step, persists), ranks in list(by_call.items())[:4]
        ]
        raise CheckpointError(
            f"gradkeel: the ranks must all save the same step, but {'; '.join(calls)}. Nothing was saved"
        )
