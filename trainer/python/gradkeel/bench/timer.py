"""Times implementations of the same work in turn, so that a change in the machine's load affects all alike.

Every rank makes the same calls, on its main thread. The ranks must share one machine, since their clocks are compared.
Each result is checked, outside the timed part.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from .plan import ROUND_SECONDS, Case
from .results import Timing

# Rank r's item i is (i + r) modulo this, so a piece in the wrong place or from the wrong rank shows.
PERIOD = 13


@dataclasses.dataclass
class Implementation:
    """Only `run` is timed. `set_calls` has later runs make at least so many calls, and returns how many."""

    name: str
    variant: str
    run: Callable[[], object]
    prepare: Callable[[], object]
    is_right: Callable[[], bool]
    set_calls: Callable[[int], int] | None = None


@dataclasses.dataclass
class RoundRobinTimer:
    barrier: Callable[[], object]
    gather: Callable[[Any], list[Any]]  # every rank's value, on every rank
    rounds: int
    warm_ups: int = 1
    round_seconds: float = ROUND_SECONDS
    await_turn: Callable[[], object] = lambda: None  # among jobs; see turns.py

    def time(self, work: str, implementations: Sequence[Implementation], calls: int = 1, size: int = 0) -> list[Timing]:
        """Each `run` makes so many calls at first.

        If it can make more, a round that lasts under half of `round_seconds` is made again with enough to fill them.
        """
        timings = [Timing(work, each.name, each.variant, [], size) for each in implementations]
        counts = [each.set_calls(calls) if each.set_calls else calls for each in implementations]
        for round_number in range(-self.warm_ups, self.rounds):
            self.await_turn()
            for number, implementation in enumerate(implementations):
                seconds = self._time_round(work, implementation)
                while implementation.set_calls and seconds < self.round_seconds / 2:
                    counts[number] = implementation.set_calls(math.ceil(counts[number] * self.round_seconds / seconds))
                    seconds = self._time_round(work, implementation)
                if round_number >= 0:
                    timings[number].seconds.append(seconds / counts[number])
        return timings

    def _time_round(self, work: str, implementation: Implementation) -> float:
        """From the first rank's start to the last rank's end, so all ranks return the same."""
        implementation.prepare()
        self.barrier()
        start = time.monotonic()
        implementation.run()
        end = time.monotonic()
        starts, ends = zip(*self.gather((start, end)))
        if not implementation.is_right():
            raise RuntimeError(f"{implementation.name} {implementation.variant} gave a wrong result for {work}")
        return float(max(ends) - min(starts))


def all_reduce_work(setting: str, size: int, dtype: str) -> str:
    return Case(size, dtype).work(setting)
