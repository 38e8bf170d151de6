"""What a job's ranks are to time. The process that starts them writes it as JSON, on their command line."""

from __future__ import annotations

import dataclasses
import json

from .results import describe_size

ALL_REDUCE = "all-reduce"
ALL_GATHER = "all-gather"
REDUCE_SCATTER = "reduce-scatter"
BROADCAST = "broadcast"
ALL_TO_ALL = "all-to-all"

# Open MPI's own choice is not always its fastest. For each operation: the parameter that forces one, and its values.
MPI_ALGORITHMS = {
    ALL_REDUCE: (
        "coll_tuned_allreduce_algorithm",
        {"its own choice": 0, "recursive doubling": 3, "ring": 4, "segmented ring": 5, "Rabenseifner": 6},
    ),
    ALL_GATHER: ("coll_tuned_allgather_algorithm", {"its own choice": 0, "recursive doubling": 3, "ring": 4}),
    REDUCE_SCATTER: (
        "coll_tuned_reduce_scatter_algorithm",
        {"its own choice": 0, "recursive halving": 2, "ring": 3, "butterfly": 4},
    ),
    BROADCAST: (
        "coll_tuned_bcast_algorithm",
        {"its own choice": 0, "linear": 1, "binomial": 6, "scatter and all-gather": 8},
    ),
    ALL_TO_ALL: ("coll_tuned_alltoall_algorithm", {"its own choice": 0, "linear": 1, "pairwise": 2}),
}

# So long that the ranks' skew as they leave a barrier, or one time slice of the scheduler, does not decide a round.
ROUND_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Case:
    size: int  # in bytes, of the larger of a rank's input and output
    dtype: str = "float32"
    operation: str = ALL_REDUCE
    with_peer: bool = True  # PyTorch's own backend
    with_shared: bool = True  # for an all-reduce on the CPU: shared tensors, and the speed of memory

    def work(self, setting: str) -> str:
        operation = "" if self.operation == ALL_REDUCE else f"{self.operation} of "
        dtype = "" if self.dtype == "float32" else f" {self.dtype}"
        return f"{setting}, {operation}{describe_size(self.size)}{dtype}"


@dataclasses.dataclass(frozen=True)
class Plan:
    setting: str  # such as "2 ranks"
    cases: list[Case]
    rounds: int
    round_seconds: float = ROUND_SECONDS

    def as_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> Plan:
        fields = json.loads(text)
        return Plan(**{**fields, "cases": [Case(**each) for each in fields["cases"]]})
