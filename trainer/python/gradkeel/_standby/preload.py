"""Makes a rank's recorded imports in its standby, one by one, and notes what each one read and changed.

An import that a cold start might make differently raises Unsafe. It cannot be taken back, so that standby is then of
no use, and the next one stops before it. Only the standby's main thread calls this.
"""

from __future__ import annotations

import _thread
import ast
import builtins
import contextlib
import ctypes
import importlib
import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any

from . import process
from .effects import Effects, set_variables
from .installed import Installed, command_argument, top_level
from .recorder import WORKING_FOLDER, changes, describe_handler, settings_now, stamp, working_folder
from .streams import Capture

_CUDA_ERROR_NOT_INITIALIZED = 3


class Unsafe(BaseException):
    """Its text says why. It is no Exception, so that a package's own `except` clauses let it through."""


def is_per_attempt(variable: str) -> bool:
    """The variables by which ranks find one another. Native libraries are taken not to read them as they load."""
    names = ("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE")
    others = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
    return variable in names or variable in others or variable.startswith(("GRADKEEL_", "PET_"))


@dataclass(eq=False)
class Import:
    """One recorded import, with all the modules that it loaded."""

    name: str
    position: int  # in the log
    effects: Effects
    settings: dict[str, str]  # as they were when it began
    modules: dict[str, Any] = field(default_factory=dict)  # without the standard library's
    searched: dict[str, bool] = field(default_factory=dict)  # each top-level name, and whether a file had it
    missing: set[str] = field(default_factory=set)  # the top-level names that it looked for in vain
    used: set[str] = field(default_factory=set)  # the top-level names that it imported, loaded already or not
    output: list[tuple[str, Any]] = field(default_factory=list)  # ("stdout", bytes), ("warning", WarningMessage), …
    read: set[str] = field(default_factory=set)
    listed_variables: bool = False
    loaded_native_code: bool = False  # whose calls of getenv cannot be seen

    def depends_on(self, variable: str, value: str | None) -> bool:
        """Whether the import might have gone differently with that value."""
        if value == self.settings.get(variable):
            return False
        if variable in self.read or variable == WORKING_FOLDER:
            return variable in self.read
        is_added_or_removed = value is None or variable not in self.settings
        return (self.listed_variables and is_added_or_removed) or (
            self.loaded_native_code and not is_per_attempt(variable)
        )


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)


@contextlib.contextmanager
def _noting_reads(made: Import) -> Iterator[None]:
    kind = type(os.environ)
    get, iterate, getcwd = kind.__getitem__, kind.__iter__, os.getcwd
    read: set[str] = set()

    def noting_get(self: Any, name: Any) -> Any:
        read.add(os.fsdecode(name))
        return get(self, name)

    def noting_iterate(self: Any) -> Any:
        made.listed_variables = True
        return iterate(self)

    def noting_getcwd() -> str:
        read.add(WORKING_FOLDER)
        return getcwd()

    with _replaced(kind, "__getitem__", noting_get), _replaced(kind, "__iter__", noting_iterate):  # noqa: SIM117
        with _replaced(os, "getcwd", noting_getcwd):
            yield
    made.read = set(read)


@contextlib.contextmanager
def _noting_uses(made: Import) -> Iterator[None]:
    """No finder hears of an import of a module that is loaded already."""

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(name: str, *arguments: Any, **keywords: Any) -> Any:
            module = original(name, *arguments, **keywords)
            if name in sys.modules:  # a relative import stays in its own package
                made.used.add(top_level(name))
            return module

        # A warning's `stacklevel` does not count the frames of this file.
        call.__code__ = call.__code__.replace(co_filename="<frozen importlib._bootstrap>")
        return call

    bootstrap = vars(importlib)["_bootstrap"]
    with _replaced(builtins, "__import__", noting(builtins.__import__)):  # noqa: SIM117
        with _replaced(bootstrap, "_gcd_import", noting(bootstrap._gcd_import)):
            yield


def _calls_putenv(source: str | bytes) -> bool:
    """os.environ does not show what that sets."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):  # a compiled module
        return False
    return any(getattr(each, "attr", getattr(each, "id", None)) in ("putenv", "unsetenv") for each in nodes)


@contextlib.contextmanager
def _as_in_the_rank(record: dict[str, Any]) -> Iterator[None]:
    """Python completes sys.path, sys.argv and `__main__` only after sitecustomize, and packages look at them."""
    path, argv, main = sys.path[:], sys.argv[:], vars(sys.modules["__main__"])
    sys.path[:], sys.argv[:] = record["path"], record["argv"]
    if record["main_file"]:
        main["__file__"] = record["main_file"]
    try:
        yield
    finally:
        sys.path[:], sys.argv[:] = path, argv
        main.pop("__file__", None)


def _has_started_cuda(libraries: set[str]) -> bool:
    drivers = [each for each in libraries if os.path.basename(each).startswith("libcuda.so") and "/stubs/" not in each]
    context = ctypes.byref(ctypes.c_void_p())
    return any(ctypes.CDLL(each).cuCtxGetCurrent(context) != _CUDA_ERROR_NOT_INITIALIZED for each in drivers)


def _shared_state() -> dict[str, object]:
    """What an import must leave alone, since the script may set it first. The keys complete "it changes …"."""
    modules = sys.modules
    state: dict[str, object] = {
        "the standard streams": (sys.stdin, sys.stdout, sys.stderr),
        WORKING_FOLDER: working_folder(),
        "the root logger": (logging.root.handlers[:], logging.root.level),
        "the state of `random`": random.getstate(),
    }
    if "numpy.random" in modules:
        state["NumPy's random state"] = [str(each) for each in modules["numpy.random"].get_state()]
    if hasattr(modules.get("torch"), "get_rng_state"):
        state["PyTorch's random state"] = modules["torch"].get_rng_state().tolist()
    return state


class Preloader:
    """While it imports, it is also the first finder on sys.meta_path, where it keeps the user's code out."""

    def __init__(self, installed: Installed, own_process: process.Process, capture: Capture) -> None:
        self._installed = installed
        self._process = own_process
        self._capture = capture
        self._calls_putenv = sys.argv[0] == "-c" and _calls_putenv(command_argument())
        self._current: Import | None = None
        self._refusal = ""
        self._cuda_init: Any = None
        self.first_settings = settings_now()
        self.imports: list[Import] = []
        self.files: dict[str, tuple[int, ...]] = {}  # whose change makes the standby useless
        self.users_folders: set[str] = set(installed.other_folders(sys.path))
        self.left_out: dict[str, str] = {}  # packages that pip has put outside site-packages, and their folders

    def _refuse(self, reason: str) -> None:
        self._refusal = self._refusal or reason  # in case the package catches everything
        raise Unsafe(reason)

    def _find(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
        return next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)

    def _is_users(self, spec: ModuleSpec) -> bool:
        places = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or []
        return not all(self._installed.holds_module(spec.name, each) for each in places)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        assert self._current
        self._process.give_way()
        self._current.output += self._capture.take()
        self._keep_pytorch_from_cuda()
        spec = self._find(name, path, target)
        if path is None and not (spec and spec.origin in ("built-in", "frozen")):
            self._current.searched[name] = bool(spec and spec.origin)
            if spec is None and not self._installed.is_standard(name):
                self._current.missing.add(name)
        if spec and spec.has_location and spec.origin:
            if self._is_users(spec):
                self._refuse(f"it imports {spec.origin}, which is not an installed package's")
            self.files[spec.origin] = stamp(spec.origin)
        return spec

    def _keep_pytorch_from_cuda(self) -> None:
        """A context takes memory from the running rank's GPU, even if the standby then exits at once."""
        native = getattr(sys.modules.get("torch._C"), "__dict__", {})
        if self._cuda_init is None and "_cuda_init" in native:
            self._cuda_init = native["_cuda_init"]
            native["_cuda_init"] = lambda: self._refuse("it starts CUDA")

    def _read_users_files(self, record: dict[str, Any]) -> None:
        self.users_folders.update(self._installed.other_folders(record["path"]))
        for file, file_stamp in record["users_files"].items():
            if file not in self.files:
                self.files[file] = file_stamp
                with contextlib.suppress(OSError), open(file, "rb") as source, warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._calls_putenv |= _calls_putenv(source.read())

    def _is_due(self, name: str) -> bool:
        parent = name.rpartition(".")[0]
        if name in sys.modules or (parent and not hasattr(sys.modules.get(parent), "__path__")):
            return False
        spec = self._find(name, sys.modules[parent].__path__ if parent else None)
        if spec is None or not self._is_users(spec):
            return spec is not None
        for folder in map(os.path.dirname, spec.submodule_search_locations or []):
            with contextlib.suppress(OSError):
                if any(each.startswith(f"{name}-") and each.endswith(".dist-info") for each in os.listdir(folder)):
                    self.left_out[name] = folder
        return False

    def preload(self, record: dict[str, Any], position: int) -> None:
        self._read_users_files(record)
        with _as_in_the_rank(record):
            if not self._is_due(record["name"]):
                return
            if self._calls_putenv:
                raise Unsafe("the script calls os.putenv or os.unsetenv, whose effect cannot be followed")
            # Whether the script sets the same again is checked when it reaches the import.
            recorded = {**self.first_settings, **record["settings"]}
            set_variables(changes(settings_now(), {name: each for name, each in recorded.items() if each is not None}))
            made = Import(record["name"], position, Effects(self._installed.is_standard), settings_now())
            self._import_and_check(made, *record["importer"])
        if made.depends_on(WORKING_FOLDER, recorded[WORKING_FOLDER]):
            raise Unsafe(f"it reads {WORKING_FOLDER}, which the script changes first")
        for name, found in made.effects.replaced_handlers.items():
            if name in record["handlers"] and record["handlers"][name] != describe_handler(found):
                raise Unsafe(f"it replaces {name}, which the script sets first")
        self.imports.append(made)

    def _import_and_check(self, made: Import, importer: str, file: str, line: int) -> None:
        modules, files, libraries = set(sys.modules), process.open_files(), process.libraries()
        state = _shared_state()
        self._import(made, importer, file, line)
        made.modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if name not in modules and name != "__mp_main__" and not self._installed.is_standard(top_level(name))
        }
        made.loaded_native_code = process.libraries() != libraries
        if _has_started_cuda(process.libraries()):
            raise Unsafe("it starts CUDA")
        if _thread._count():
            raise Unsafe("it starts a thread")
        if process.has_children():
            raise Unsafe("it starts a process")
        for number, target in process.open_files().items():
            if files.get(number) != target and target.startswith(("socket:", "pipe:", "/dev/pts", "/dev/nvidia")):
                raise Unsafe("it keeps a socket, a pipe or a device open")
        state_after = _shared_state()
        for what, value in state.items():
            if state_after[what] != value:
                raise Unsafe(f"it changes {what}")

    def _import(self, made: Import, importer: str, file: str, line: int) -> None:
        def keep_warning(message: warnings.WarningMessage) -> None:
            made.output += [*self._capture.take(), ("warning", message)]

        # A package's warning may name the line that imports it.
        statement = compile("\n" * (line - 1) + f"__import__({made.name!r})", file, "exec")
        self._current = made
        sys.meta_path.insert(0, self)
        try:
            with made.effects, _noting_reads(made), _replaced(warnings, "_showwarnmsg_impl", keep_warning):  # noqa: SIM117
                with _noting_uses(made):
                    exec(statement, {"__name__": importer})
        except BaseException as error:
            raise Unsafe(self._refusal or f"it raises {type(error).__name__}: {error}") from None
        finally:
            sys.meta_path.remove(self)
        if self._refusal:
            raise Unsafe(self._refusal)
        if self._cuda_init is not None:
            vars(sys.modules["torch._C"])["_cuda_init"], self._cuda_init = self._cuda_init, None
        made.output += self._capture.take()
