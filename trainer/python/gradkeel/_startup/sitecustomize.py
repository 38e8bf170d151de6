"""Adapts pdb, and under interception PyTorch, as each is imported. The launcher puts this folder first in PYTHONPATH.

Every Python that a rank starts runs it, whatever its version, so it imports nothing of gradkeel or PyTorch
until that is needed.
"""

# Exact annotations would need `typing`, whose import would slow the start of every interpreter.
# mypy: disable-error-code="arg-type, attr-defined, method-assign"

import importlib.machinery
import os
import sys

# PyTorch's modules, and the function of gradkeel._intercept that adapts each.
_ADAPTERS = {}
if os.environ.get("GRADKEEL_INTERCEPT") == "1":
    _ADAPTERS["torch.distributed.distributed_c10d"] = "adapt_groups"
    _ADAPTERS["torch.distributed.checkpoint.state_dict_saver"] = "adapt_checkpoints"
if os.environ.get("GRADKEEL_CHECK_GRADIENTS") == "on":
    _ADAPTERS["torch"] = "check_gradients"


def _adapt_pdb(pdb: object) -> None:
    """Has every prompt of pdb, and of the debuggers built on it, go through gradkeel._debugger."""
    interaction = pdb.Pdb.interaction

    def interaction_in_a_rank(self: object, *arguments: object, **keywords: object) -> object:
        try:
            prompt = importlib.import_module("gradkeel._debugger").prompt
        except ImportError:  # the script has taken gradkeel off sys.path
            return interaction(self, *arguments, **keywords)
        with prompt(reads_input=bool(self.use_rawinput)):
            return interaction(self, *arguments, **keywords)

    pdb.Pdb.interaction = interaction_in_a_rank


def _adapt(module: object) -> None:
    if module.__name__ != "pdb":
        getattr(importlib.import_module("gradkeel._intercept"), _ADAPTERS[module.__name__])(module)
    elif sys.version_info >= (3, 9) and hasattr(module, "Pdb"):  # a script may have a pdb.py of its own
        _adapt_pdb(module)


class _AdaptOnImport:
    """Adapts a module once it has run, which is before any other can copy a name from it."""

    def find_spec(self, name: str, path: object, target: object = None) -> object:
        if name != "pdb" and name not in _ADAPTERS:
            return None
        finders = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: object) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many
                _adapt(module)

        spec.loader.exec_module = execute_and_adapt
        return spec


def _answer_stack_signal() -> None:
    """Lets the launcher have the main thread's stack, with no thread and no GIL. See its signalled_stacks.h."""
    import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
    import faulthandler

    descriptor = 50
    if os.path.lexists("/proc/self/fd/" + str(descriptor)):
        return
    opened = list(os.pipe())
    try:
        # One descriptor for both ends, so that a write can neither block nor raise SIGPIPE.
        opened.append(os.open("/proc/self/fd/" + str(opened[0]), os.O_RDWR | os.O_NONBLOCK))
        os.fchmod(opened[-1], 0o1600)
        os.dup2(opened[-1], descriptor, inheritable=False)
        faulthandler.register(_signal.SIGURG, descriptor, all_threads=False)
    except OSError:
        pass  # a rank runs well without it
    finally:
        for each in opened:
            os.close(each)


def _run_shadowed_sitecustomize() -> None:
    """Python runs only the first on its path, and the image may have one of its own."""
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = importlib.import_module("importlib.util").module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


sys.meta_path.insert(0, _AdaptOnImport())
if sys.version_info >= (3, 5) and "RANK" in os.environ:
    _answer_stack_signal()
_run_shadowed_sitecustomize()
