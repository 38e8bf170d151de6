"""PyTorch's private names: each is where _torch_compat.py expects it, and no other module of the package uses one.

Run this file first on a new PyTorch. A probe that fails is named after what has moved. No job runs here.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d

import gradkeel
from gradkeel import _torch_compat as compat
from support import private_names

PACKAGE = Path(gradkeel.__file__).parent
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
PROBES = {}


def probe(*names, since=compat.OLDEST):
    """Registers a check of these names. `since` is the first tested release that has them."""

    def register(function):
        PROBES[",".join(names)] = function, since
        return function

    return register


@pytest.fixture
def gloo():
    """A world of one rank, on PyTorch's own backend."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def group_has(name):
    assert hasattr(dist.ProcessGroup, name)


def c10d_calls(name):
    assert f".{name}" in inspect.getsource(c10d)


for each in compat.PROCESS_GROUP_METHODS:
    # PyTorch's C++ and older releases call these three. The rest are called by torch.distributed's Python.
    is_called_elsewhere = each in ("_allgather_base", "_reduce_scatter_base", "_get_backend_name")
    probe(f"ProcessGroup.{each}")(functools.partial(group_has if is_called_elsewhere else c10d_calls, each))
for each in compat.WORK_METHODS:
    probe(f"Work.{each}")(functools.partial(c10d_calls, each))


@probe("torch.utils._pytree")
def _():
    value = (1, {"a": [2]})
    leaves, structure = compat.tree_flatten(value)
    assert isinstance(structure, compat.TreeSpec)
    assert leaves == compat.tree_leaves(value) == [1, 2]
    assert compat.tree_unflatten(["1", "2"], structure) == compat.tree_map(str, value)


@probe("PipelineStage._prepare_forward_infra")
def _():
    from torch.distributed.pipelining import PipelineStage, schedules

    assert callable(PipelineStage._prepare_forward_infra)
    assert "._prepare_forward_infra(" in inspect.getsource(schedules)


@probe("torch._compile._disable_dynamo", "torch._dynamo")
def _():
    @compat.hidden_from_compiler
    class Hidden:
        def is_traced(self):
            return torch.compiler.is_compiling()

    hidden = Hidden()
    compiled = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), hidden.is_traced()), backend="eager")
    assert compiled(torch.ones(1))[1:] == (True, False)
    assert "torch._dynamo" in sys.modules


@probe("distributed_c10d._FR_SELF_RECORDING_BACKENDS", since=(2, 16))
def _():
    with mock.patch.object(c10d, "_FR_SELF_RECORDING_BACKENDS", set(c10d._FR_SELF_RECORDING_BACKENDS)) as exempt:
        compat.exempt_from_flight_recorder(c10d, "mine")
    assert "mine" in exempt
    assert " in _FR_SELF_RECORDING_BACKENDS" in inspect.getsource(c10d)


@probe("distributed_c10d.rendezvous")
def _():
    class ReachedError(Exception):
        pass

    def hook(*arguments):
        raise ReachedError(*arguments)

    dist.destroy_process_group()
    with mock.patch.object(c10d, "rendezvous", c10d.rendezvous):
        compat.call_before_rendezvous(c10d, hook)
        with pytest.raises(ReachedError) as reached:
            dist.init_process_group("gloo", "unknown://", timedelta(seconds=7), world_size=3, rank=2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert reached.value.args == ("gloo", "unknown://", 2, 3, timedelta(seconds=7))


@probe("distributed_c10d._new_process_group_helper", "distributed_c10d._world")
def _():
    redirected, helper = [], c10d._new_process_group_helper
    assert {"backend", "backend_options", "device_id"} <= set(inspect.signature(helper).parameters)
    with mock.patch.object(c10d, "_new_process_group_helper", helper):
        compat.redirect_new_groups(c10d, lambda asked: "gloo", lambda *both: redirected.append(both))
        group = dist.new_group(backend="nccl", timeout=timedelta(minutes=1))
    assert (redirected, dist.get_backend(group), group.name()) == ([("nccl", group)], "nccl", "gloo")


@probe("distributed_c10d._set_pg_timeout")
def _():
    function, mine = c10d._set_pg_timeout, mock.Mock()
    code, defaults = function.__code__, function.__kwdefaults__
    try:
        compat.redirect_set_pg_timeout(c10d, type(mine))
        function(timedelta(seconds=3), mine)
        with pytest.raises(ValueError, match="Invalid process group"):
            function(timedelta(seconds=3), c10d.GroupMember.NON_GROUP_MEMBER)
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults
    mine.set_timeout.assert_called_once_with(timedelta(seconds=3))


@probe("torch.utils.data._utils.pin_memory", "tqdm._monitor")
def _():
    assert "_pin_memory_loop" in vars(importlib.import_module("torch.utils.data._utils.pin_memory"))
    assert not importlib.util.find_spec("tqdm") or importlib.import_module("tqdm._monitor").TMonitor


@probe("threading._shutdown", "threading._wait_for_tstate_lock", "concurrent.futures.thread._worker")
def _():
    threading = importlib.import_module("threading")
    assert all(map(callable, [threading._shutdown, sys.modules["concurrent.futures.thread"]._worker]))
    assert sys.version_info >= (3, 13) or callable(threading.Thread._wait_for_tstate_lock)


@probe("state_dict_saver.async_save")
def _():
    from torch.distributed.checkpoint import state_dict_saver

    assert state_dict_saver.__name__ in (PACKAGE / "_startup/sitecustomize.py").read_text()
    group = inspect.signature(state_dict_saver.async_save).parameters["process_group"]
    assert group.kind == inspect.Parameter.KEYWORD_ONLY


@probe("ReduceOp.__getstate__")
def _():
    assert compat.premul_sum_factor(dist._make_nccl_premul_sum(2.5)) == 2.5


@probe("torch._C._cuda_synchronize", "torch._C._accelerator_synchronizeDevice")
def _():
    assert "torch._C._cuda_synchronize()" in inspect.getsource(torch.cuda.synchronize)
    assert "torch._C._accelerator_synchronizeDevice(device_index)" in inspect.getsource(torch.accelerator.synchronize)


def noting_in(calls):
    def wrapper(original, *arguments, **keywords):
        calls.append((arguments, keywords))
        return original(*arguments, **keywords)

    return wrapper


def restoring(owner, name):
    return mock.patch.object(owner, name, vars(owner)[name])


@probe("torch.autograd._engine_run_backward")
def _():
    loss = torch.ones(1, requires_grad=True).sum()
    with restoring(torch.autograd, "_engine_run_backward"), restoring(torch.autograd.graph, "_engine_run_backward"):
        compat.wrap_backward(noting_in(calls := []))
        loss.backward()
    ((arguments, keywords),) = calls
    assert arguments[0][0] is loss
    assert keywords["accumulate_grad"]


@probe("torch._C.Future")
def _():
    (future := torch.futures.Future()).set_result(1)
    later = future.then(lambda _: 2)
    with restoring(torch._C.Future, "wait"), restoring(torch._C.Future, "value"):
        compat.wrap_future_results(noting_in(calls := []))
        assert [future.wait(), later.wait(), later.value()] == [1, 2, 2]
    assert len(calls) == 3


@probe(
    "profiler._is_profiler_enabled",
    "profiler._disable_profiler",
    "torch._C._autograd._record_function_with_args_enter",
    "torch._C._autograd._record_function_with_args_exit",
    "torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction",
)
def _():
    is_profiling, finished, tensor = compat.profiler_switch(), torch.futures.Future(), torch.ones(2, 3)
    with restoring(torch.autograd.profiler, "_disable_profiler"), ThreadPoolExecutor() as other_thread:
        compat.call_before_profiler_stops(lambda: other_thread.submit(finished.set_result, None).result())
        with torch.profiler.profile(record_shapes=True) as profile:
            assert is_profiling()
            compat.end_event(compat.begin_event("here", []))
            compat.end_event_with(compat.begin_event("elsewhere", [tensor]), finished)
    assert not is_profiling()
    assert finished.done()
    events = {each.name: (each.is_async, each.input_shapes) for each in profile.events()}
    assert (events["here"], events["elsewhere"]) == ((False, []), (True, [[2, 3]]))


@probe("Tensor._base")
def _():
    whole = torch.ones(2)
    assert compat.view_base(whole) is None
    assert compat.view_base(whole[1:]) is whole


@probe("Tensor._version")
def _():
    assert [compat.count_of_writes(each) for each in (torch.ones(1), torch.ones(1).add_(1))] == [0, 1]


@probe("Tensor._indices", "Tensor._values")
def _():
    repeated = torch.sparse_coo_tensor([[1, 1]], [2, 3], [4], check_invariants=True)
    assert [each.tolist() for each in compat.sparse_entries(repeated)] == [[[1, 1]], [2, 3]]


@probe("UntypedStorage._cdata")
def _():
    first, second = torch.empty(2, device="meta"), torch.empty(2, device="meta")
    assert compat.storage_id(first) == compat.storage_id(first[1:]) != compat.storage_id(second)


@probe("UntypedStorage._swap_data_ptr_", since=(2, 13))
def _():
    assert compat.can_swap_storage_memory()
    view = torch.zeros(2)[1:]
    compat.swap_storage_memory(view.untyped_storage(), torch.ones(2).untyped_storage())
    assert view.item() == 1


@probe("torch._subclasses.fake_tensor.FakeTensorMode.dispatch")
def _():
    with compat.fake_tensor_mode(made := []) as mode:
        assert importlib.import_module("torch._subclasses.fake_tensor").log.disabled
        with mode:
            huge = torch.zeros(1 << 50)
        result = huge + torch.ones(1)
    assert result.shape == huge.shape
    assert any(each() is result for each in made)


@probe("Module._modules")
def _():
    twice = nn.ReLU()
    assert compat.children_of(nn.Sequential(twice, twice)) == {"0": twice, "1": twice}


@probe("Module._parameters", "Module._buffers")
def _():
    layer = nn.BatchNorm1d(1)
    parameters, buffers = compat.tensor_dicts_of(layer)
    parameters["weight"] = buffers["running_mean"] = other = torch.ones(1)
    assert layer.weight is layer.running_mean is other


def hook_is_seen(register):
    module = nn.ReLU()
    assert not compat.has_hooks(module)
    register(module, print)
    assert compat.has_hooks(module)


probe("Module._forward_hooks")(lambda: hook_is_seen(nn.Module.register_forward_hook))
probe("Module._forward_pre_hooks")(lambda: hook_is_seen(nn.Module.register_forward_pre_hook))
probe("Module._backward_hooks")(lambda: hook_is_seen(nn.Module.register_full_backward_hook))
probe("Module._backward_pre_hooks")(lambda: hook_is_seen(nn.Module.register_full_backward_pre_hook))


@probe("MultiheadAttention._reset_parameters")
def _():
    attention = nn.MultiheadAttention(4, 1)
    nn.init.zeros_(attention.in_proj_weight)
    compat.reset_parameters(attention)
    assert attention.in_proj_weight.any()


@probe("OptimizedModule._orig_mod")
def _():
    layer = nn.ReLU()
    assert compat.compiled_module(torch.compile(layer, backend="eager")) is layer
    assert compat.compiled_module(layer) is None


class WithExtraState(nn.Module):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        pass


@probe("state_dict()._extra_state")
def _():
    state = nn.Sequential(WithExtraState(), nn.Linear(1, 1, bias=False)).state_dict()
    assert [compat.is_extra_state(key) for key in state] == [True, False]


@probe("Module._load_from_state_dict", "Module._load_state_dict_pre_hooks", "Module._load_state_dict_post_hooks")
def _():
    class Converting(nn.Module):
        def _load_from_state_dict(self, *arguments):
            raise KeyError

    with pytest.raises(KeyError):
        Converting().load_state_dict({})
    before, after = nn.ReLU(), nn.ReLU()
    before.register_load_state_dict_pre_hook(lambda *_: None)
    after.register_load_state_dict_post_hook(lambda *_: None)
    layers = [nn.BatchNorm1d(1), Converting(), WithExtraState(), before, after]
    assert [compat.has_own_loading(nn.Sequential(each)) for each in layers] == [False, True, True, True, True]


@probe("torch.distributed.tensor._utils")
def _():
    from torch.distributed.tensor import Shard, init_device_mesh

    assert compat.offsets_of_shard(torch.Size([3, 2]), init_device_mesh("cpu", (1,)), [Shard(0)]) == (0, 0)


@probe("state_dict()._metadata")
def _():
    state = nn.BatchNorm1d(1).state_dict()
    compat.copy_format_versions(state, other := type(state)())
    assert other._metadata[""]["version"] >= 2


@probe("DistributedDataParallel._comm_hooks")
def _():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    assert not compat.has_communication_hook(model)
    model.register_comm_hook(None, allreduce_hook)
    assert compat.has_communication_hook(model)
    assert compat.names_of_communication_hooks(model) == ["allreduce_hook"]


@probe("Reducer._update_process_group")
def _():
    model, other = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), dist.new_group()
    compat.set_reducer_group(model, other)
    before = other._get_sequence_number_for_group()
    model(torch.ones(1)).backward()
    assert other._get_sequence_number_for_group() > before
    assert model.process_group is dist.group.WORLD


@probe("Joinable._join_config")
def _():
    from torch.distributed.algorithms.join import Join

    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    assert not compat.is_under_join(model)
    Join([model])
    assert compat.is_under_join(model)


def overflowed(kind):
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8)
    scaler.scale(weight * torch.inf).backward()
    return kind([weight]), scaler


@probe("Optimizer._step_supports_amp_scaling")
def _():
    @compat.receives_grad_scaler
    class Optimizer(torch.optim.SGD):
        def step(self, grad_scaler=None):
            return grad_scaler

    optimizer, scaler = overflowed(Optimizer)
    assert scaler.step(optimizer) is scaler


@probe("GradScaler._lazy_init_scale_growth_tracker")
def _():
    kind, seen = torch.amp.GradScaler, []
    with restoring(kind, "_lazy_init_scale_growth_tracker"), restoring(kind, "step"):
        compat.watch_grad_scalers(seen.append, lambda: seen.append("step"))
        optimizer, scaler = overflowed(torch.optim.SGD)
        scaler.step(optimizer)
    assert seen == [scaler, "step"]


@probe("GradScaler._per_optimizer_states")
def _():
    optimizer, scaler = overflowed(torch.optim.SGD)
    for _ in range(2):  # the second time, the gradients are unscaled already
        (flag,) = compat.overflow_flags(scaler, optimizer)
        assert flag.item()
    flag.zero_()
    scaler.update()
    assert scaler.get_scale() == 8


@pytest.mark.usefixtures("gloo")
@pytest.mark.parametrize("name", PROBES)
def test_pytorch_still_has(name):
    check, since = PROBES[name]
    if since > RELEASE:
        pytest.skip(f"gradkeel does without it on PyTorch {torch.__version__}")
    try:
        check()
    except Exception as error:
        raise AssertionError(f"PyTorch {torch.__version__} has moved or changed {name}: {error!r}") from error


def sources():
    return {str(path.relative_to(PACKAGE)): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}


def test_every_private_name_in_the_compatibility_module_has_a_probe():
    used = {name for _, name in private_names.foreign_uses(sources()["_torch_compat.py"])}
    own = {*compat.PROCESS_GROUP_METHODS.values(), *compat.WORK_METHODS.values(), "setattr", "functools.wraps"}
    assert used - own == {part for name in PROBES for part in private_names.private_parts(name.replace(",", "."))}


# What the callbacks use of their trainers.
OF_TRAINERS = {
    "huggingface.py": [
        "_evaluate",
        "_finalize_training",
        "_globalstep_last_logged",
        "_initial_global_step",
        "_initial_num_input_tokens_seen",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_load_scaler",
        "_run_epoch",
        "_total_loss_scalar",
        "_tr_loss",
        "setattr",
    ],
    "lightning.py": [
        "_callback_metrics",
        "_checkpoint_connector",
        "_combined_loader",
        "_iterator",
        "_last_train_dl_reload_epoch",
        "_load_combined_loader_states",
        "_load_state_dicts",
        "_logger_connector",
        "_model_averaging_period",
        "_results",
        "_start_method",
        "_state_dicts",
    ],
    "_callbacks/": ["setattr"],
}


def test_no_other_module_uses_a_private_name_or_patches_a_function():
    own = {"_dist", "_intercept", "_debugger"}  # a folder and modules of gradkeel's, which are named in strings
    own |= {"_signal"}  # Python's, which sitecustomize.py imports since it is quicker than `signal`
    own |= {"_asdict", "_fields", "_replace"}  # a named tuple's, which are public
    uses = [
        f"{path}:{line}: {name}"
        for path, source in sources().items()
        for line, name in private_names.foreign_uses(source)
        if path != "_torch_compat.py" and name not in own and not path.startswith(("_standby/", *OF_TRAINERS))
    ]
    assert uses == [], "move these to _torch_compat.py"


def test_the_callbacks_use_only_these_private_names():
    """None is PyTorch's. test_callbacks.py runs the callbacks with the real libraries."""
    for start, names in OF_TRAINERS.items():
        its_sources = [source for path, source in sources().items() if path.startswith(start)]
        assert {name for each in its_sources for _, name in private_names.foreign_uses(each)} == set(names), start


def test_the_standby_uses_only_these_private_names():
    """It runs before PyTorch is imported, and in scripts without it, so it cannot use _torch_compat.py."""
    of_python = [
        "_blksize",
        "_bootstrap",
        "_clear_cache",
        "_count",
        "_exit",
        "_filters_mutated",
        "_find_and_load_unlocked",
        "_frozen_importlib",
        "_gcd_import",
        "_handlerList",
        "_initializing",
        "_showwarnmsg_impl",
        "_signal",
        "_startTime",
        "_sysconfigdata",
        "_thread",
        "functools.wraps",
        "setattr",
    ]
    used = {
        name
        for path, source in sources().items()
        for _, name in private_names.foreign_uses(source)
        if path.startswith("_standby/")
    }
    assert used - {*of_python, "_gradkeel_standby"} == {"_C", "_cuda_init", "_create_c10d_store"}
    assert callable(sys.modules["torch.distributed.rendezvous"]._create_c10d_store)
    assert "torch._C._cuda_init()" in inspect.getsource(torch.cuda)  # a build for CPUs lacks the function itself


def shadowed_members(source, namespace):
    """The private members that the source's classes define, and that a base class of PyTorch's has or looks for."""
    for statement in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.ClassDef)):
        bases = [each for each in namespace[statement.name].__mro__ if each.__module__.split(".")[0] == "torch"]
        in_python = [each for each in bases if not each.__module__.startswith("torch._C")]
        text = "".join(inspect.getsource(sys.modules[each.__module__]) for each in in_python)
        for name in private_names.own_members(statement):
            if any(hasattr(each, name) for each in bases) or re.search(rf"\bself\.{name}\b", text):
                yield f"{statement.name}.{name}"


def test_no_class_overrides_a_private_member_of_its_pytorch_base():
    in_torch = {path: source for path, source in sources().items() if path.startswith("torch/")}
    modules = {path: importlib.import_module("gradkeel." + path[:-3].replace("/", ".")) for path in in_torch}
    assert [name for path, source in in_torch.items() for name in shadowed_members(source, vars(modules[path]))] == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch.distributed import _coalescing_manager as manager", "_coalescing_manager"),
        ("tensor._base", "_base"),
        ("getattr(module, '_reset_parameters')", "_reset_parameters"),
        ("sys.modules['torch._dynamo']", "_dynamo"),
        ("mesh.flatten(_init_backend=False)", "_init_backend"),
        ("class A(B):\n def f(self): self._own = self._inherited, self._own", "_inherited"),
        ("class A(B):\n def _f(self): super()._f()", "_f"),
        ("import torch.distributed as dist; dist.barrier = print", "dist.barrier"),
        ("setattr(c10d, name, print)", "setattr"),
        ("saver.save = functools.wraps(saver.save)(print)", "functools.wraps"),
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source, name):
    assert [found for _, found in private_names.foreign_uses(source)] == [name]


def test_the_search_finds_overridden_methods_and_attributes():
    source = """
class Group(dist.ProcessGroup):
    def _get_backend(self): self._own = 1
class Layer(nn.Module):
    def __init__(self): self._buffers = {}
"""
    exec(source, namespace := {"dist": dist, "nn": nn, "__name__": __name__})
    assert list(shadowed_members(source, namespace)) == ["Group._get_backend", "Layer._buffers"]


def test_interception_can_load_the_module_without_importing_pytorch():
    script = "import sys, gradkeel._intercept; print('gradkeel._torch_compat' in sys.modules, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"
