"""Everything that gradkeel needs of PyTorch's private interface, and the releases for which that is known to hold.

No other module imports, reads or overrides a private name of PyTorch's, or patches one of its functions. A new use goes
here, with a probe in tests/trainer/python/test_torch_compat.py, which names whatever a new release has moved.

Interception loads this module while PyTorch is half imported, so it imports PyTorch only inside functions. Its
decorators and patches run once, on the importing thread. The rest keeps no state, and any thread may call it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import logging
import operator
import re
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from torch import Tensor, nn

_Class = TypeVar("_Class", bound=type)

# Supported releases

OLDEST = (2, 7)  # before it, PyTorch frees a Work that is written in Python too early, and DDP hangs
NEWEST = (2, 16)


def warn_if_unsupported(version: str) -> None:
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    if not OLDEST <= release <= NEWEST:
        warnings.warn(
            f"gradkeel supports PyTorch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and this is {version}; "
            "if it fails, use one of those, or set aggregation.mode: none (--aggregation none)",
            RuntimeWarning,
            stacklevel=2,
        )


# Nested containers of tensors. Importers get PyTorch's own objects, which are looked up when they are first asked for.

if TYPE_CHECKING:
    from torch.utils._pytree import TreeSpec as TreeSpec
    from torch.utils._pytree import tree_flatten as tree_flatten
    from torch.utils._pytree import tree_leaves as tree_leaves
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_unflatten as tree_unflatten
else:

    def __getattr__(name: str) -> Any:
        if name not in ("TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("torch.utils._pytree"), name)


# Methods that PyTorch calls on gradkeel's subclasses. Each table maps PyTorch's name to the subclass's own.

PROCESS_GROUP_METHODS = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "_get_backend_name": "getBackendName",
    "_set_group_name": "setGroupName",
    "_set_group_desc": "setGroupDesc",
    "_start_coalescing": "_begin_batch",
    "_end_coalescing": "_finish_batch",
    "_device_types": "_supported_devices",
    "_get_backend": "_backend_for",
}
WORK_METHODS = {"_source_rank": "source_rank"}


def overrides(methods: Mapping[str, str]) -> Callable[[_Class], _Class]:
    """A class decorator that gives members their private names too. They are aliases, so a call costs no more."""

    def decorate(cls: _Class) -> _Class:
        for private, own in methods.items():
            setattr(cls, private, vars(cls)[own])
        return cls

    return decorate


def infers_shapes_within(
    context: Callable[[Any], contextlib.AbstractContextManager[None]],
) -> Callable[[_Class], _Class]:
    """Decorates a PipelineStage, so that the trial run that finds its shapes takes place inside `context(stage)`."""

    def decorate(cls: Any) -> Any:
        def prepare(stage: Any, *arguments: Any, **keywords: Any) -> Any:
            with context(stage):
                return super(cls, stage)._prepare_forward_infra(*arguments, **keywords)

        cls._prepare_forward_infra = prepare
        return cls

    return decorate


def hidden_from_compiler(cls: _Class) -> _Class:
    """A class decorator that keeps torch.compile out of the public methods, which PyTorch's C++ calls back into.

    It does what torch.compiler.disable does, without importing the compiler, which takes seconds.
    """
    from torch._compile import _disable_dynamo

    def hidden(function: Callable[..., Any]) -> Callable[..., Any]:
        disabled = _disable_dynamo(function)

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return (disabled if "torch._dynamo" in sys.modules else function)(*arguments, **keywords)

        return call

    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not member.__name__.startswith("_"):
            setattr(cls, name, hidden(member))
    return cls


# Making process groups. `c10d` is the module torch.distributed.distributed_c10d.


def exempt_from_flight_recorder(c10d: Any, backend: str) -> None:
    """Newer releases attach a flight recorder to every backend that is not listed, which fails for one in Python."""
    getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)


def call_before_rendezvous(c10d: Any, hook: Callable[[str, str, int, int, timedelta], None]) -> None:
    """Has init_process_group call `hook(backend, url, rank, world_size, timeout)` before it opens its store."""
    rendezvous = c10d.rendezvous

    @functools.wraps(rendezvous)
    def hooked(url: str, rank: int = -1, world_size: int = -1, **keywords: Any) -> Any:
        # The backend is no argument, so it is read from init_process_group's frame, past any other of these wrappers.
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code is hooked_code:
            caller = caller.f_back
        backend = str(caller.f_locals.get("backend"))
        hook(backend, url, rank, world_size, keywords.get("timeout", c10d.default_pg_timeout))
        return rendezvous(url, rank, world_size, **keywords)

    hooked_code = hooked.__code__  # type: ignore[attr-defined]
    c10d.rendezvous = hooked


def redirect_new_groups(
    c10d: Any, choose: Callable[[str], str | None], on_redirected: Callable[[str, Any], None]
) -> None:
    """Gives each new group the backend `choose(asked)`, unless that is None, and calls `on_redirected(asked, group)`.

    The group is None on a rank that is no member. It patches the one helper in which init_process_group, new_group and
    device meshes all end.
    """
    make_group = c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def redirected(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        asked = call.arguments["backend"]
        chosen = choose(asked)
        if chosen is None:
            return make_group(*arguments, **keywords)
        # The options are NCCL's or Gloo's own, and a bound device would have PyTorch split NCCL's communicators.
        call.arguments.update(backend=c10d.Backend(chosen), backend_options=None, device_id=None)
        group, store = make_group(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:  # unless this rank is no member
            # get_backend() reports this name. Scripts branch on it, and some accept only the names that they know.
            c10d._world.pg_map[group] = asked, store
        on_redirected(asked, group if group in c10d._world.pg_map else None)
        return group, store

    c10d._new_process_group_helper = redirected


def redirect_set_pg_timeout(c10d: Any, own_class: type) -> None:
    """Has _set_pg_timeout, which knows only PyTorch's backends, call `set_timeout` on a group of this class.

    Scripts import the function by name, perhaps before gradkeel, so it is changed in place.
    """
    function = c10d._set_pg_timeout
    original = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__  # it has some if it has been redirected before

    def set_timeout(timeout: timedelta, group: Any) -> None:
        chosen: Any = c10d.GroupMember.WORLD if group is None else group
        if isinstance(chosen, own_class):
            cast(Any, chosen).set_timeout(timeout)
        else:
            original(timeout, group)

    def redirected(timeout: timedelta, group: Any = None, *, target: Any = set_timeout) -> None:
        target(timeout, group)

    function.__code__, function.__kwdefaults__ = redirected.__code__, redirected.__kwdefaults__


def redirect_async_save(saver: Any, choose: Callable[[Any], Any]) -> None:
    """Has async_save, of the module state_dict_saver, make its collectives on `choose(process_group)`."""
    async_save = saver.async_save

    @functools.wraps(async_save)
    def redirected(*arguments: Any, process_group: Any = None, **keywords: Any) -> Any:
        chosen = process_group if keywords.get("no_dist") else choose(process_group)
        return async_save(*arguments, process_group=chosen, **keywords)

    saver.async_save = redirected


def premul_sum_factor(reduce_op: Any) -> float:
    return float(reduce_op.__getstate__()[1])


# Backward passes and futures. A `wrapper` is called with the original function, and then that function's arguments.


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)


def wrap_backward(wrapper: Callable[..., Any]) -> None:
    """Wraps the function in which backward() and grad() end. It takes the roots first, and `accumulate_grad=`."""
    import torch

    for module in (torch.autograd, torch.autograd.graph):  # the first has copied the name from the second
        _wrap(module, "_engine_run_backward", wrapper)


def wrap_future_results(wrapper: Callable[..., Any]) -> None:
    """Wraps wait() and value() in the built-in base class, which is also the class of what then() returns."""
    import torch

    _wrap(torch._C.Future, "wait", wrapper)
    _wrap(torch._C.Future, "value", wrapper)


# The profiler


def profiler_switch() -> Callable[[], bool]:
    """A test of whether a profiler runs. It is no Python function, because every collective calls it."""
    from torch.autograd import profiler

    return functools.partial(vars(profiler).__getitem__, "_is_profiler_enabled")


def begin_event(name: str, tensors: Sequence[Tensor]) -> Any:
    """Unlike the public record_function, it records the tensors' shapes."""
    import torch

    return torch._C._autograd._record_function_with_args_enter(name, *tensors)


def end_event(event: Any) -> None:
    import torch

    torch._C._autograd._record_function_with_args_exit(event)


def end_event_with(event: Any, future: Any) -> None:
    """The event ends when the future is completed, on any thread. Call this on the thread that began it."""
    import torch

    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, future)


def call_before_profiler_stops(hook: Callable[[], None]) -> None:
    from torch.autograd import profiler

    def stop(original: Callable[[], Any]) -> Any:
        hook()
        return original()

    _wrap(profiler, "_disable_profiler", stop)


# Other threads, as their stacks show them. If a name here moves, a deadlock is only named later.

# Modules whose threads wake up by themselves, but never run the script's code.
HELPER_MODULES = ("tqdm._monitor", "torch.utils.data._utils.pin_memory")
# Where a thread waits for another, by module and function, with the value of `timeout` that means none.
UNTIMED_WAITS: dict[tuple[str, str], int | None] = {
    ("threading", "wait"): None,
    ("threading", "join"): None,
    ("threading", "_wait_for_tstate_lock"): -1,
    ("threading", "_shutdown"): None,
    ("concurrent.futures.thread", "_worker"): None,
}


# Devices


def call_before_synchronize(hook: Callable[[int], None]) -> None:
    """Has torch.cuda.synchronize and torch.accelerator.synchronize first call `hook(device_index)`.

    It patches the built-in function in which each ends, since scripts import the public ones by name.
    """
    import torch

    def patch(name: str, device_index: Callable[..., int]) -> None:
        synchronize = getattr(torch._C, name, None)
        if synchronize is None:  # a build without CUDA
            return

        @functools.wraps(synchronize)
        def hooked(*arguments: Any) -> Any:
            hook(device_index(*arguments))
            return synchronize(*arguments)

        setattr(torch._C, name, hooked)

    patch("_cuda_synchronize", torch.cuda.current_device)
    patch("_accelerator_synchronizeDevice", lambda index: index if index >= 0 else torch.cuda.current_device())


# Tensors and storages

# The tensor that this one views, or None. It is no Python function because the all-reduce of a scalar calls it.
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def count_of_writes(tensor: Tensor) -> int:
    """How often the tensor has been changed in place, other than through `.data`."""
    return int(tensor._version)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share a storage, even one without memory. It may be reused once the storage is freed."""
    return int(tensor.untyped_storage()._cdata)


def can_swap_storage_memory() -> bool:
    import torch

    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_storage_memory(storage: Any, other: Any) -> None:
    """Exchanges the memory of two storages, under all the tensors that view them."""
    storage._swap_data_ptr_(other)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's indices and values as they are. Summing repeated entries first would change later rounding."""
    return tensor._indices(), tensor._values()


def offsets_of_shard(shape: Any, mesh: Any, placements: Any) -> tuple[int, ...]:
    """Where this rank's shard of such a DTensor begins in the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return tuple(map(int, compute_local_shape_and_global_offset(shape, mesh, placements)[1]))


@contextlib.contextmanager
def fake_tensor_mode(made: list[weakref.ref[Tensor]]) -> Iterator[Any]:
    """Yields a mode, not yet entered, whose tensors have shapes but no memory. It adds each to `made`.

    Meanwhile PyTorch does not log the operations that fail on such tensors.
    """
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._pytree import tree_leaves

    class RecordingMode(FakeTensorMode):  # type: ignore[no-untyped-call]
        def dispatch(self, *arguments: Any, **keywords: Any) -> Any:
            result = super().dispatch(*arguments, **keywords)
            made.extend(weakref.ref(each) for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            return result

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield RecordingMode(allow_non_fake_inputs=True)
    finally:
        logger.disabled = was_disabled


# Modules


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dict of children. Unlike named_children(), it lists a child that is used twice both times."""
    return module._modules


def tensor_dicts_of(module: nn.Module) -> list[dict[str, Any]]:
    """The module's own dicts of parameters and of buffers. Writing to one changes the module, and runs no hook."""
    return [module._parameters, module._buffers]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def reset_parameters(module: nn.Module) -> None:
    """Calls the module's method for that, if it has one. Attention and transformer layers keep theirs private."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if reset is not None:
        reset()


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module that torch.compile has wrapped in this one, if it has."""
    return module._modules.get("_orig_mod")


def is_extra_state(key: str) -> bool:
    """Whether that key of a state dict holds what a module's get_extra_state() returned."""
    return key.endswith("_extra_state")


def has_own_loading(model: nn.Module) -> bool:
    """Whether its load_state_dict runs code that is not PyTorch's own layers', and so may refuse a state that fits."""

    def is_own(function: Any) -> bool:
        return not str(getattr(function, "__module__", "")).startswith(("torch.nn.modules.", "torch.distributed."))

    for module in model.modules():
        kind = type(module)
        hooks = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
        hooks += module._load_state_dict_post_hooks.values()
        if any(map(is_own, [kind.load_state_dict, kind._load_from_state_dict, kind.set_extra_state, *hooks])):
            return True
    return False


def copy_format_versions(source: Any, target: Any) -> None:
    """From one state dict to another. load_state_dict converts old formats by them."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata


# DistributedDataParallel, Join and GradScaler


def has_communication_hook(model: nn.parallel.DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def names_of_communication_hooks(model: nn.parallel.DistributedDataParallel) -> list[str]:
    return [hook.__name__ for hook, _ in model._comm_hooks]


def set_reducer_group(model: nn.parallel.DistributedDataParallel, group: Any) -> None:
    """Changes the group that reduces the gradient buckets, and leaves `model.process_group` as it is."""
    model.reducer._update_process_group(group)


def is_under_join(joinable: Any) -> bool:
    return bool(joinable._join_config.enable)


def receives_grad_scaler(cls: _Class) -> _Class:
    """Decorates an optimizer, so that GradScaler calls its `step(grad_scaler=...)` even after an overflow."""
    # The keyword is deprecated, but it is the only way to tell one rank's scaler of another's overflow.
    warnings.filterwarnings("ignore", "GradScaler is going to stop passing itself", FutureWarning)
    cls._step_supports_amp_scaling = True  # type: ignore[attr-defined]
    return cls


def watch_grad_scalers(on_first_use: Callable[[Any], None], after_step: Callable[[], None]) -> None:
    """Calls `on_first_use(scaler)` as one that is enabled first scales, and `after_step()` even if it has skipped."""
    from torch.amp import GradScaler

    def start(original: Callable[..., None], scaler: Any, *arguments: Any) -> None:
        original(scaler, *arguments)
        on_first_use(scaler)

    def step(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        after_step()
        return result

    _wrap(GradScaler, "_lazy_init_scale_growth_tracker", start)
    _wrap(GradScaler, "step", step)


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """Unscales the gradients, unless that is done, and returns the scaler's own flags, one for each device.

    A flag is nonzero after an overflow. Setting it makes the scaler's next update() lower the scale.
    """
    record = scaler._per_optimizer_states[id(optimizer)]
    if record["stage"].name == "READY":
        scaler.unscale_(optimizer)
    return list(record["found_inf_per_device"].values())


def has_busy_gloo_thread() -> bool:
    """Whether one of the threads that run Gloo's collectives is running, or waits for a CPU."""
    for thread in 2 * list(Path("/proc/self/task").glob("*")):  # one may wake another that we have already passed
        with contextlib.suppress(OSError):  # it has ended
            if "(pt_gloo_runloop) R" in (thread / "stat").read_text(errors="replace"):
                return True
    return False
