"""The exit program: what becomes of the parts in a pod's sidecar when that pod ends.

The launcher runs it in the trainer's container once the ranks have ended, while the sidecar still lives. If the job
goes on and the partner stays, the partner takes over. Otherwise the parts go to disk, newest save first, until a save
is complete there. After each that is not, if the job goes on, they are offered to any pods that stay.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Callable

from . import disk, exit_plan
from .disk_claim import last_write
from .disk_files import printable
from .exit_disk import SaveWriter
from .exit_hand_over import HandOver
from .memory import SidecarMemory
from .parts import CheckpointError, Part, describe_bytes, tell


def run(connect: Callable[[], SidecarMemory], job_goes_on: bool) -> bool:
    """Returns False if something has failed, and has then said what."""
    with contextlib.closing(connect()) as sidecar, contextlib.ExitStack() as locks:
        sidecar.leave()  # first, so that nothing is accepted after the list is made
        trusted_at = time.monotonic() + exit_plan.SECONDS_TO_TRUST_A_STAY
        succeeded = True
        final_parts = _final_parts(sidecar)
        for path in {part.disk.path for part in final_parts if part.disk}:
            locks.enter_context(last_write(path))
        for parts in exit_plan.by_checkpointer(final_parts):
            worth_keeping = exit_plan.worth_keeping(parts)
            succeeded &= _Exit(sidecar, connect, worth_keeping, job_goes_on).run(trusted_at)
        return succeeded


def _final_parts(sidecar: SidecarMemory) -> list[Part]:
    """Until a part is first opened, a leaving sidecar takes its partner's copies, and each may displace a save."""
    parts = sidecar.parts()
    while parts:
        try:
            sidecar.open(parts[0]).close()
            return sidecar.parts()
        except CheckpointError:
            tried, parts = parts[0], sidecar.parts()
            if tried in parts:
                raise
    return []


class _Exit:
    """Of one Checkpointer."""

    def __init__(
        self, sidecar: SidecarMemory, connect: Callable[[], SidecarMemory], parts: Sequence[Part], job_goes_on: bool
    ) -> None:
        self._sidecar = sidecar
        self._connect = connect
        self._parts = parts
        self._may_hand_over = job_goes_on and sidecar.place.workers > 1
        self._succeeded = True
        self._told: set[str] = set()

    def run(self, trusted_at: float) -> bool:
        with self._failure_told():
            self._forget_what_the_disk_has()
        if not self._parts:
            return self._succeeded
        hand_over = HandOver(self._connect, self._sidecar.place, self._parts)
        has_path = any(part.disk for part in self._parts)
        handed_over = False
        if self._may_hand_over and has_path:
            with self._failure_told():
                handed_over = hand_over.to_partner(trusted_at)
        for save in exit_plan.saves_of(self._parts):
            parts = [part for part in self._parts if part.save == save]
            if handed_over or not parts:
                break
            with self._failure_told(parts[0]):
                self._write(parts)
                self._forget_what_the_disk_has()
            if self._may_hand_over:
                hand_over.forget_all_but(self._parts)
                with self._failure_told():
                    handed_over = hand_over.to_anybody()
        if self._may_hand_over:
            self._tell_of(hand_over, has_path)
        return self._succeeded

    def _forget_what_the_disk_has(self) -> None:
        paths = {part.save: part.disk.path for part in self._parts if part.disk}
        on_disk = {save for save, path in paths.items() if disk.has_save_as_new(path, save)}
        self._parts = [part for part in self._parts if part.save not in on_disk]

    def _write(self, parts: Sequence[Part]) -> None:
        name, save, settings = parts[0].name, parts[0].save, parts[0].disk
        if settings is None:
            return
        began = time.monotonic()
        writer = SaveWriter(self._sidecar, settings.path, parts)
        writer.write()
        seconds = time.monotonic() - began
        if self._may_hand_over or any(part.save < save for part in self._parts):
            writer.wait_for_other_pods()
        complete = disk.is_complete(settings.path, save)
        if writer.written:
            state = "it is complete" if complete else "it lacks other pods' parts so far"
            if not complete and writer.is_done():
                state = "a newer save is complete"
            what = f"{len(writer.written)} of the {parts[0].ranks} parts of step {save.step}"
            tell(f"wrote {what} ({_size(writer.written)}) to {disk.folder_of(settings.path, save)}; {state}")
        if complete:
            self._sidecar.report(name, "persisted", save.step, seconds)

    def _tell_of(self, hand_over: HandOver, has_path: bool) -> None:
        if taken := hand_over.taken():
            workers = _listed("worker", taken.values())
            tell(f"handed this pod's parts of {_steps(taken)} ({_size(taken)}) over to {workers}")
        refused = [part for part in hand_over.remaining() if hand_over.refusal_of(part)]
        if refused:
            self._succeeded = False
            fallback = "an older save, if there is one" if has_path else "an older save, or from the beginning"
            tell(
                f"ERROR: TRAINING STATE IS ABOUT TO BE LOST. This pod is leaving with parts of {_steps(refused)} "
                f"({_size(refused)}) that no pod that stays has taken ({printable(hand_over.refusal_of(refused[0]))}). "
                f"Unless another pod has them, the job goes on from {fallback}. Give the sidecars more memory, or "
                "remove fewer pods at a time"
            )

    @contextlib.contextmanager
    def _failure_told(self, part: Part | None = None) -> Iterator[None]:
        """If the disk fails, the parts may still be handed over, and the other way round."""
        try:
            yield
        except CheckpointError as error:
            if str(error) not in self._told:
                self._told.add(str(error))
                print(error, file=sys.stderr, flush=True)
            self._succeeded = False
            if part:
                self._sidecar.report(part.name, "persist_failed", part.save.step)


def _size(parts: Iterable[Part]) -> str:
    return describe_bytes(sum(part.size for part in parts))


def _steps(parts: Collection[Part]) -> str:
    return _listed("step", (part.save.step for part in parts))


def _listed(noun: str, numbers: Iterable[int]) -> str:
    *first, last = map(str, sorted(set(numbers)))
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"
