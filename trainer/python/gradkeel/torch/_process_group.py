"""The torch.distributed process group of the `gradkeel` backend.

PyTorch calls it from Python and from C++, on the script's thread or, for DDP, on autograd's. A call is checked before
any part of it starts. A group's collectives run in the order issued, and groups do not wait for each other.
"""

# PyTorch's stubs describe the overloads that callers see, not what its C++ calls a subclass with.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import functools
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed
from torch import Tensor
from torch.distributed import ReduceOp

from .. import _torch_compat as compat
from .._abi import ANY_SOURCE, ON_GPU, WILL_WAIT, Op
from .._client import Group, Operation, connect
from .._spawned import adopt_rank
from ._calls import REDUCING, ROOTED, UNSET, describe, describe_plain_sum, milliseconds, run_if_plain
from ._cuda import Packing, include_collectives_in_synchronize
from ._errors import restore_errors_from_futures
from ._monitored_barrier import MonitoredBarrier
from ._profiler import is_profiling, name_of, record
from ._sparse import all_reduce_sparse
from ._work import FinishedWork, Work

BACKEND = "gradkeel"

# One call's inputs and outputs.
_Buffers = tuple[Sequence[Tensor], Sequence[Tensor]]
_ALLREDUCE = Op.ALLREDUCE
_NOTHING = torch.empty(0, device="cpu")


def _one(items: Any) -> Any:
    """Unwraps PyTorch's lists of one entry per device. Its shorthand overloads pass the entry itself."""
    if type(items) is not list and isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f"gradkeel: a rank has one device, so pass one tensor or list, not {len(items)}")
    return items[0]


def _reduce_op_of(opts: Any) -> Any:
    """PyTorch's shorthand overloads pass the reduction itself, or nothing."""
    reduce_op = getattr(opts, "reduceOp", ReduceOp.SUM if opts is None else opts)
    return ReduceOp(reduce_op) if isinstance(reduce_op, ReduceOp.RedOpType) else reduce_op


@compat.overrides(compat.PROCESS_GROUP_METHODS)
@compat.hidden_from_compiler
class ProcessGroupGradkeel(torch.distributed.ProcessGroup):
    """A group whose collectives gradkeel carries out. A method that is missing here raises in the base class."""

    def __init__(self, client_group: Group, rank: int, size: int, name: str, store: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self.client_group = client_group
        self.asked_backend = BACKEND  # under interception, what the script asked for
        self._name = name
        self._description = ""
        self._store = store
        self._monitored_barrier = MonitoredBarrier(client_group, rank, size)
        self._scalar_works: deque[Work] = deque(maxlen=256)

    def _run(self, op: Op, calls: Iterable[_Buffers], opts: Any = None, peer: int = 0, tag: int = 0) -> Work:
        if not is_profiling():
            return self._start(op, calls, opts, peer, tag)
        calls = list(calls)
        tensors = [tensor for inputs, outputs in calls for tensor in inputs or outputs]
        return record(self.asked_backend, name_of(op, peer), tensors, lambda: self._start(op, calls, opts, peer, tag))

    def _run_one(self, op: Op, input: Tensor, output: Tensor, opts: Any) -> Work:
        if not is_profiling() and run_if_plain(self.client_group, op, input, output, opts):
            return FinishedWork([output])
        return self._run(op, [([input], [output])], opts)

    def _start(self, op: Op, calls: Iterable[_Buffers], opts: Any, peer: int, tag: int) -> Work:
        reduce_op = _reduce_op_of(opts) if op in REDUCING else None
        if op in ROOTED and opts is not None:
            peer = opts if isinstance(opts, int) else opts.rootRank
        timeout_ms = max(0, milliseconds(getattr(opts, "timeout", UNSET)))
        blocking = not getattr(opts, "asyncOp", True)
        # Every call is described before any starts, so that a bad one leaves nothing half done.
        calls = list(calls)
        packing = Packing()
        described = [
            describe(op, packing.inputs(ins), packing.outputs(outs), reduce_op, peer, tag) for ins, outs in calls
        ]
        if packing.has_outputs and op == Op.RECV:
            raise ValueError("gradkeel: a receive on a GPU needs a contiguous tensor")
        operations = []
        for call, tensors in described:
            call.timeout_ms = timeout_ms
            call.flags |= WILL_WAIT if blocking and len(calls) == 1 else 0
            operations.append(
                Operation(self.client_group, call, tensors, tensors[0].device if call.flags & ON_GPU else None)
            )
        work = Work(operations, [tensor for inputs, outputs in calls for tensor in outputs or inputs])
        if blocking or packing.has_outputs:
            work.wait()
            packing.unpack()
        return work

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:
        tensor = _one(tensors)
        if not is_profiling() and run_if_plain(self.client_group, _ALLREDUCE, tensor, tensor, opts):
            return FinishedWork([tensor])
        work = self._allreduce(tensor, opts)
        # Under Join, DDP counts the active ranks with such a call, and keeps only the C++ base of its Work. If the
        # Python object were freed, DDP would call the base's wait(), which never returns.
        if (
            tensor.numel() == 1
            and getattr(opts, "asyncOp", True)
            and tensor.grad_fn is None
            and compat.view_base(tensor) is None
        ):
            self._scalar_works.append(work)
        return work

    def _allreduce(self, tensor: Tensor, opts: Any) -> Work:
        call = None if is_profiling() else describe_plain_sum(tensor, opts)
        if call is None and tensor.is_sparse:
            start = functools.partial(self._allreduce_sparse, tensor, opts)
            return record(self.asked_backend, "sparse_all_reduce", [tensor], start) if is_profiling() else start()
        if call is None:
            return self._run(Op.ALLREDUCE, [([tensor], [tensor])], opts)
        return Work([Operation(self.client_group, call, tensor)], [tensor])

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> Work:
        def run(op: Op, calls: Sequence[_Buffers], root: int) -> None:
            options = SimpleNamespace(rootRank=root, timeout=getattr(opts, "timeout", UNSET), asyncOp=False)
            self._start(op, calls, options, 0, 0)

        all_reduce_sparse(tensor, _reduce_op_of(opts), self.rank(), self.size(), run)
        return Work([], [tensor])

    def allreduce_coalesced(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        return self._run(Op.ALLREDUCE, [([each], [each]) for each in tensors], opts)

    def reduce(self, tensors: Any, opts: Any = None) -> Work:
        return self._run_one(Op.REDUCE, _one(tensors), _one(tensors), opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Work:
        return self._run_one(Op.BROADCAST, _one(tensors), _one(tensors), opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Op.ALLGATHER, [([_one(inputs)], self._list(outputs))], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run_one(Op.ALLGATHER, input, output, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(
            Op.ALLGATHER, [([each], self._list([row[i] for row in outputs])) for i, each in enumerate(inputs)], opts
        )

    def all_gather_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(Op.ALLGATHER, _paired(inputs, outputs), opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Op.REDUCE_SCATTER, [(self._list(inputs), [_one(outputs)])], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run_one(Op.REDUCE_SCATTER, input, output, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._run(Op.REDUCE_SCATTER, _paired(inputs, outputs), opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Op.GATHER, [([_one(inputs)], self._list(outputs))], opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._run(Op.GATHER, [([input], [output])], opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(Op.SCATTER, [(self._list(inputs), [_one(outputs)])], opts)

    def alltoall(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None) -> Work:
        return self._run(Op.ALLTOALL, [(self._list(inputs), self._list(outputs))], opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Sequence[int], input_sizes: Sequence[int], opts: Any = None
    ) -> Work:
        parts = self._split(input, input_sizes), self._split(output, output_sizes)
        if not (input_sizes or output_sizes):
            return self._run_one(Op.ALLTOALL, input, output, opts)
        start = functools.partial(self._start, Op.ALLTOALL, [parts], opts, 0, 0)
        work = record(self.asked_backend, "all_to_all", [input], start) if is_profiling() else start()
        return Work(work.operations, [output])

    def barrier(self, opts: Any = None) -> Work:
        # Scripts count on NCCL's barrier to have finished the group's earlier work on the GPU.
        for operation in self.client_group.unfinished_collectives() if self.client_group.client.has_gpu else ():
            if operation.gpu is not None:
                operation.wait()
        if not is_profiling() and run_if_plain(self.client_group, Op.BARRIER, _NOTHING, _NOTHING, opts):
            return FinishedWork([])
        return self._run(Op.BARRIER, [([], [])], opts)

    def monitored_barrier(self, timeout: timedelta | float, wait_all_ranks: bool = False) -> None:
        """PyTorch calls it on an intercepted Gloo group."""
        self._monitored_barrier.run(
            timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout), wait_all_ranks
        )

    def send(self, tensors: Sequence[Tensor], dst: int, tag: int) -> Work:
        return self._run(Op.SEND, [([_one(tensors)], [])], None, dst, tag)

    def recv(self, tensors: Sequence[Tensor], src: int, tag: int) -> Work:
        return self._run(Op.RECV, [([], [_one(tensors)])], None, src, tag)

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANY_SOURCE, tag)

    # The same methods, as other releases of PyTorch name them.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _list(self, lists: Any) -> Sequence[Tensor]:
        """A tensor per rank, or none on a rank that is not the root."""
        tensors: Sequence[Tensor] = _one(lists) if lists and not isinstance(lists[0], Tensor) else lists
        if tensors and len(tensors) != self.size():
            raise ValueError(
                f"gradkeel: the group has {self.size()} ranks, so pass as many tensors, not {len(tensors)}"
            )
        return tensors

    def _split(self, tensor: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        if sizes:
            return self._list(torch.split(tensor.detach(), list(sizes)))
        if tensor.dim() == 0 or tensor.size(0) % self.size() != 0:
            raise ValueError(
                f"gradkeel: {self.size()} ranks cannot share the rows of shape {tuple(tensor.shape)} equally"
            )
        return [tensor]

    def _begin_batch(self, device: torch.device) -> None:
        """PyTorch's coalescing manager calls it. Nothing is held back: operations start as they are issued."""

    def _finish_batch(self, device: torch.device) -> Work:
        return Work(self.client_group.unfinished_collectives(), [])

    def shutdown(self) -> None:
        """destroy_process_group calls it."""
        self.client_group.free_resources()

    def abort(self) -> None:
        self.client_group.client.abort("its process group was aborted")

    def set_timeout(self, timeout: timedelta) -> None:
        self.client_group.set_timeout(milliseconds(timeout))

    # PyTorch keeps these in a group's C++ backends, of which this one has none.

    def getBackendName(self) -> str:
        return BACKEND

    name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _supported_devices(self) -> list[torch.device]:
        return [torch.device("cpu"), *([torch.device("cuda")] if self.client_group.client.has_gpu else [])]

    def _backend_for(self, device: torch.device) -> ProcessGroupGradkeel:
        return self

    supports_splitting = supports_coalescing = supports_time_estimate = False


def _paired(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[_Buffers]:
    if len(inputs) != len(outputs):
        raise ValueError(f"gradkeel: there are {len(inputs)} inputs for {len(outputs)} outputs")
    return [([input], [outputs[i]]) for i, input in enumerate(inputs)]


_groups_made: Counter[tuple[str, int]] = Counter()


def _unused_name(name: str, members: tuple[int, ...]) -> str:
    """PyTorch gives its names out again after destroy_process_group, and a group that has timed out stays failed."""
    earlier = _groups_made[name, hash(members)]
    _groups_made[name, hash(members)] += 1
    return f"{name}#{earlier}" if earlier else name


def create_process_group(options: Any, backend_options: Any) -> ProcessGroupGradkeel:
    if backend_options is not None:
        raise ValueError("gradkeel: the backend takes no pg_options")
    ranks = options.global_ranks_in_group
    if not ranks:
        adopt_rank(options.group_rank, options.group_size)
    client = connect()
    if not ranks:
        client.check_rank_and_size(options.group_rank, options.group_size)
    restore_errors_from_futures()
    if client.has_gpu:
        include_collectives_in_synchronize(client)
    members = tuple(ranks or range(client.world_size))
    group = Group(client, _unused_name(options.group_id, members), members, milliseconds(options.timeout))
    return ProcessGroupGradkeel(group, options.group_rank, options.group_size, options.group_id, options.store)


def gradkeel_group(group: Any, user: str) -> ProcessGroupGradkeel:
    """The given group, or the default one. `user` names the caller in the error for any other backend."""
    found = group if group is not None else torch.distributed.group.WORLD
    if not isinstance(found, ProcessGroupGradkeel):
        raise ValueError(
            f'gradkeel: {user} needs init_process_group("gradkeel"), and a gradkeel group with this rank in it'
        )
    return found
