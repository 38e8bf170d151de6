"""The exit program's search for pods that stay, and that keep one Checkpointer's parts from now on.

Called by the program's main thread. It asks several pods at once, in threads that end before it returns.
A pod that has accepted a part and then leaves runs the same program, so it writes that part or passes it on.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

from . import exit_plan
from .memory import Place, SidecarMemory
from .parts import Part

_POLL_SECONDS = 0.1


class HandOver:
    def __init__(self, connect: Callable[[], SidecarMemory], place: Place, parts: Sequence[Part]) -> None:
        self._kept: dict[Part, int] = {}  # and by which worker
        self._sent: set[Part] = set()
        self._refusals: dict[Part, dict[int, str]] = {}
        self._connect = connect
        self._place = place
        self._parts = exit_plan.order_of_sending(parts)
        self._gone: set[int] = set()  # leaving, or not answering

    def taken(self) -> dict[Part, int]:
        """The workers that have taken parts over. A copy is not counted if its owner still has the part."""
        return {part: worker for part, worker in self._kept.items() if part.role != "copy" or part in self._sent}

    def remaining(self) -> list[Part]:
        return [part for part in self._parts if part not in self._kept]

    def refusal_of(self, part: Part) -> str:
        """Why a pod that stays has not taken it. Empty if none stays."""
        reasons = self._refusals.get(part, {}).items()
        return next((why for worker, why in reasons if worker not in self._gone), "")

    def forget_all_but(self, parts: Sequence[Part]) -> None:
        self._parts = exit_plan.order_of_sending(parts)

    def to_partner(self, not_before: float) -> bool:
        """Hands everything over if the partner is still staying at that time. Returns whether all is kept."""
        own = [part for part in self._parts if part.role == "own"]
        partners = exit_plan.likely_holders(own, self._place.worker, self._place.workers)
        while partners and (seconds := not_before - time.monotonic()) > 0:
            partners = self._offer(partners, own[:1])
            if partners:
                time.sleep(min(seconds, _POLL_SECONDS))
        self._kept.clear()
        if not partners:
            return False
        staying = self._offer(self._likely_holders(), self._parts)
        if set(staying) & set(partners):
            self._send(staying)
        return not self.remaining()

    def to_anybody(self) -> bool:
        """Returns whether all is kept."""
        staying = self._offer(self._likely_holders(), self.remaining())
        for workers in exit_plan.rounds_of_asking(self._place.worker, self._place.workers):
            staying += self._offer([each for each in workers if each not in staying], self.remaining())
            self._send(staying)
            if not staying or not self.remaining():
                break
        return not self.remaining()

    def _likely_holders(self) -> list[int]:
        return exit_plan.likely_holders(self._parts, self._place.worker, self._place.workers)

    def _offer(self, workers: Iterable[int], parts: Sequence[Part]) -> list[int]:
        """Asks each to answer for those parts that it has already. Returns the workers that stay."""

        def offer(worker: int) -> bool:
            with contextlib.closing(self._connect()) as sidecar:
                return all(self._ask(sidecar, part, worker, send=False) for part in parts)

        asked = [each for each in workers if each not in self._gone] if parts else []
        with ThreadPoolExecutor(exit_plan.ASKED_AT_ONCE) as threads:
            return [worker for worker, stays in zip(asked, threads.map(offer, asked)) if stays]

    def _send(self, staying: Sequence[int]) -> None:
        with contextlib.closing(self._connect()) as sidecar:
            for part in self.remaining():
                for worker in exit_plan.receivers_for(part, staying):
                    if part not in self._kept and worker not in self._gone:
                        self._ask(sidecar, part, worker, send=True)

    def _ask(self, sidecar: SidecarMemory, part: Part, worker: int, send: bool) -> bool:
        """Returns whether that worker stays."""
        kept, staying, why = sidecar.hand_over(part, worker, send)
        if kept:
            self._kept[part] = worker
            if send:
                self._sent.add(part)
        elif not staying:
            self._gone.add(worker)
        elif send:
            self._refusals.setdefault(part, {})[worker] = why
        return kept or staying
