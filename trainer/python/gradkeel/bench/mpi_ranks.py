"""A rank that times Open MPI's collectives of float32, each with several of its algorithms.

python -m mpi4py -m gradkeel.bench.mpi_ranks PLAN RESULTS TURNS
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from . import results, turns
from .plan import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, BROADCAST, MPI_ALGORITHMS, REDUCE_SCATTER, Case, Plan
from .timer import Implementation, RoundRobinTimer
from .workload import ROOT, Arrays, Workload

_WORLD = MPI.COMM_WORLD
_ALIGNMENT = 64  # PyTorch's, in bytes


def _empty(count: int) -> Any:
    spare = np.empty(4 * count + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][: 4 * count].view(np.float32)


def _are_close(found: Any, expected: Any, tolerance: float) -> bool:
    return bool(np.allclose(found, expected, tolerance, 0) if tolerance else np.array_equal(found, expected))


_ARRAYS = Arrays(_empty, functools.partial(np.array, dtype=np.float32), _are_close, float(np.finfo(np.float32).eps))


def _set_parameter(name: str, value: int) -> None:
    """Through MPI's tool interface, which mpi4py does not wrap."""
    library = ctypes.CDLL(MPI.__file__)
    unused, index, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    if (
        library.MPI_T_init_thread(MPI.THREAD_SINGLE, ctypes.byref(unused))
        or library.MPI_T_cvar_get_index(name.encode(), ctypes.byref(index))
        or library.MPI_T_cvar_handle_alloc(index, None, ctypes.byref(handle), ctypes.byref(unused))
        or library.MPI_T_cvar_write(handle, ctypes.byref(ctypes.c_int(value)))
    ):
        raise RuntimeError(f"Open MPI does not let {name} be set to {value}")


@functools.cache
def _communicator(parameter: str, algorithm: int) -> Any:
    """A communicator keeps the algorithms that were set when it was made."""
    _set_parameter(parameter, algorithm)
    communicator = _WORLD.Dup()
    _set_parameter(parameter, 0)
    return communicator


def _call_each(operation: str, communicator: Any, source: Any, outputs: Sequence[Any]) -> None:
    if operation == ALL_REDUCE:
        for output in outputs:
            communicator.Allreduce(MPI.IN_PLACE, output)
    elif operation == BROADCAST:
        for output in outputs:
            communicator.Bcast(output, ROOT)
    elif operation == REDUCE_SCATTER:
        counts = [len(outputs[0])] * communicator.Get_size()
        for output in outputs:
            communicator.Reduce_scatter(source, output, counts)
    else:
        call = {ALL_GATHER: communicator.Allgather, ALL_TO_ALL: communicator.Alltoall}[operation]
        for output in outputs:
            call(source, output)


def _implementations(case: Case) -> list[Implementation]:
    workload = Workload(case.operation, case.size // 4, _WORLD.Get_rank(), _WORLD.Get_size(), _ARRAYS)
    parameter, algorithms = MPI_ALGORITHMS[case.operation]
    return [
        workload.implementation(
            "Open MPI",
            name,
            functools.partial(_call_each, case.operation, _communicator(parameter, number), workload.input),
        )
        for name, number in algorithms.items()
    ]


def main(plan: Plan, path: str, turns_path: str) -> None:
    timings = []
    with turns.waiting(turns_path) as await_turn:
        timer = RoundRobinTimer(_WORLD.Barrier, _WORLD.allgather, plan.rounds, 1, plan.round_seconds, await_turn)
        for case in plan.cases:
            timings += timer.time(case.work(plan.setting), _implementations(case), size=case.size)
    if _WORLD.Get_rank() == 0:
        results.save(timings, path)


if __name__ == "__main__":
    main(Plan.from_json(sys.argv[1]), *sys.argv[2:])
