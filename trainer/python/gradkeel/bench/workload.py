"""The buffers of a round of collectives, and the check of every call's result, for PyTorch's and NumPy's arrays alike.

An all-reduce is in place, and each call sums the results of the one before, so the last shows a fault in any. Before
the sums would overflow, the calls go on to another buffer. Every call of another operation has an output of its own.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from .plan import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, REDUCE_SCATTER
from .timer import PERIOD, Implementation

ROOT = 0  # of a broadcast
# Rounding errors mostly cancel, and stay below this. A sum that leaves out a rank at each call soon exceeds it.
_MAX_TOLERANCE = 0.2


@dataclasses.dataclass(frozen=True)
class Arrays:
    """How to make and compare flat arrays of one type."""

    empty: Callable[[int], Any]
    from_values: Callable[[Sequence[float]], Any]
    are_close: Callable[[Any, Any, float], bool]  # within a relative tolerance, which may be 0
    epsilon: float
    synchronize: Callable[[], object] = lambda: None


def _period(first: int, sources: Sequence[int]) -> list[float]:
    """The sum of these ranks' inputs, from that item on."""
    return [sum((first + item + source) % PERIOD for source in sources) for item in range(PERIOD)]


class Workload:
    """One operation at one size, on one rank. `count` is the items of the larger of its input and output."""

    def __init__(self, operation: str, count: int, rank: int, ranks: int, arrays: Arrays) -> None:
        self._operation, self._rank, self._ranks, self._arrays = operation, rank, ranks, arrays
        everyone, part = range(ranks), count // ranks
        self.input = self._filled([_period(0, [rank])], part if operation == ALL_GATHER else count)
        periods, length = {
            ALL_REDUCE: ([_period(0, everyone)], count),
            ALL_GATHER: ([_period(0, [source]) for source in everyone], part),
            REDUCE_SCATTER: ([_period(rank * part, everyone)], part),
            BROADCAST: ([_period(0, [ROOT])], count),
            ALL_TO_ALL: ([_period(rank * part, [source]) for source in everyone], part),
        }[operation]
        self._expected = self._filled(periods, length)
        self._pools: dict[Callable[[int], Any], list[Any]] = {}

    def implementation(
        self, name: str, variant: str, run: Callable[[list[Any]], object], empty: Callable[[int], Any] | None = None
    ) -> Implementation:
        """`run` makes one call for each output in its list. Implementations with the same `empty` share outputs."""
        allocate = empty or self._arrays.empty
        pool = self._pools.setdefault(allocate, [])
        buffers: list[Any] = []
        outputs: list[Any] = []

        def set_calls(calls: int) -> int:
            calls_each = self._calls_on_one_buffer(calls)
            needed = math.ceil(calls / calls_each)
            pool.extend([allocate(len(self._expected)) for _ in range(needed - len(pool))])
            buffers[:] = pool[:needed]
            outputs[:] = [buffer for buffer in buffers for _ in range(calls_each)]
            return len(outputs)

        def prepare() -> None:
            is_input = self._operation == ALL_REDUCE or self._is_broadcasting()
            for buffer in buffers:
                buffer[:] = self.input if is_input else -1
            self._arrays.synchronize()

        def run_all() -> None:
            run(outputs)
            self._arrays.synchronize()

        def is_right() -> bool:
            return self._are_right(buffers, len(outputs) // len(buffers))

        return Implementation(name, variant, run_all, prepare, is_right, set_calls)

    def _is_broadcasting(self) -> bool:
        return self._operation == BROADCAST and self._rank == ROOT

    def _calls_on_one_buffer(self, calls: int) -> int:
        if self._operation != ALL_REDUCE:
            return calls if self._is_broadcasting() else 1
        return calls if self._ranks == 1 else min(calls, 48, int(100 / math.log2(self._ranks)))

    def _are_right(self, buffers: Sequence[Any], calls_each: int) -> bool:
        expected, tolerance = self._expected, 0.0
        if self._operation == ALL_REDUCE and calls_each > 1:
            expected = expected * float(self._ranks) ** (calls_each - 1)
        # With a few ranks, and a power of two of them, no sum is rounded in any type.
        if self._operation in (ALL_REDUCE, REDUCE_SCATTER) and self._ranks not in (1, 2, 4, 8, 16):
            tolerance = min(self._ranks * calls_each * self._arrays.epsilon, _MAX_TOLERANCE)
        return all(self._arrays.are_close(buffer, expected, tolerance) for buffer in buffers)

    def _filled(self, periods: Sequence[Sequence[float]], length: int) -> Any:
        """One part of that length for each period, which is repeated in it."""
        whole = self._arrays.empty(len(periods) * length)
        for number, period in enumerate(periods):
            part, done = whole[number * length : (number + 1) * length], min(PERIOD, length)
            part[:done] = self._arrays.from_values(period[:done])
            while done < length:
                more = min(done, length - done)
                part[done : done + more] = part[:more]
                done += more
        return whole
