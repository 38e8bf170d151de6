"""TrainingJobs from a notebook or a sweep: submit, wait, logs and delete. See docs/submit.md.

Each call runs the `gradkeel` command that was installed with this package, so it behaves as the command does.
Importing this module loads neither PyTorch nor the client library. Any thread may call it. Bad input, which
includes an unknown job and no cluster, raises ValueError. Any other failure raises ClusterError.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import subprocess
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Union

from ._abi import install_prefix

__all__ = ["ClusterError", "Job", "Status", "render", "submit"]

_Path = Union[str, "os.PathLike[str]"]
_BAD_INPUT = 2
_WARNING = "gradkeel: warning: "
_FLAGS_THAT_CHANGE_THE_OUTPUT = ("detach", "dry_run", "help", "list_files", "output")


class ClusterError(RuntimeError):
    """The cluster has refused a request, or a job's log cannot be read."""


@dataclass(frozen=True)
class Status:
    """How a job stands. `exit_code` is None until it has finished, and then what `gradkeel wait` exits with."""

    phase: str
    message: str
    restarts: int
    exit_code: int | None

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class Job:
    """A TrainingJob, by its name. Making a Job sends nothing, so `Job("name")` stands for any that exists."""

    name: str
    namespace: str | None = None
    context: str | None = None
    kubeconfig: _Path | None = None

    def status(self) -> Status:
        """Returns at once."""
        return self._wait(0)

    def wait(self, timeout: float | None = None) -> Status:
        """Returns once the job has finished, even if it has failed. After a TimeoutError the job goes on."""
        status = self._wait(None if timeout is None else max(math.ceil(timeout), 0))
        if status.exit_code is None:
            raise TimeoutError(f"{self.name} is still {status.phase} after {timeout} s: {status.message}")
        return status

    def logs(self, rank: int | None = None, attempt: int | None = None) -> str:
        """The output so far, of all ranks or of one, in the latest attempt or in the given one."""
        return _output_of(self._logs_arguments(rank=rank, attempt=attempt))

    def follow(self, rank: int | None = None, attempt: int | None = None) -> Iterator[str]:
        """Yields the lines of that output without their ends, and those that follow until the job has finished."""
        with _started(self._logs_arguments(rank=rank, attempt=attempt, follow=True)) as command:
            for line in command.output:
                yield _decoded(line).removesuffix("\n")
            command.finish()

    def delete(self) -> None:
        """Stops the job and removes it, with its pods, logs and code."""
        _output_of(self._arguments("delete"))

    def _wait(self, seconds: int | None) -> Status:
        result = self._result(seconds)
        return Status(result["phase"], result["message"], result["restarts"], result["exitCode"])

    def _result(self, seconds: int | None) -> Any:
        with _started(self._arguments("wait", timeout=seconds, output="json")) as command:
            printed = command.output.read()
            # The exit code is the job's if there is a result.
            command.finish(any_code=bool(printed))
        return json.loads(printed)

    def _logs_arguments(self, **flags: Any) -> list[str]:
        # Without a namespace, the command would first look for a local run of this name.
        return self._arguments("logs", namespace=self.namespace or self._result(0)["namespace"], **flags)

    def _arguments(self, subcommand: str, **flags: Any) -> list[str]:
        cluster = {"namespace": self.namespace, "context": self.context, "kubeconfig": self.kubeconfig}
        return [subcommand, *_as_flags({**cluster, **flags}), "--", self.name]


def submit(command: Sequence[Any] = (), *, file: _Path | None = None, **flags: Any) -> Job:
    """Sends the current folder's code to a cluster, and returns as soon as the job exists.

    `flags` are those of `gradkeel submit`, as in `image="…", gpu_count=8, env={"LR": 0.1}, intercept=True`.
    `file` is a TrainingJob file, whose command is replaced if one is given.
    """
    metadata = _submit("--detach", command, file, flags)["metadata"]
    kubeconfig = flags.get("kubeconfig")
    return Job(
        metadata["name"], metadata["namespace"], flags.get("context"), kubeconfig and os.path.abspath(kubeconfig)
    )


def render(command: Sequence[Any] = (), *, file: _Path | None = None, **flags: Any) -> dict[str, Any]:
    """The TrainingJob that `submit` would create. It needs no cluster."""
    return _submit("--dry-run", command, file, flags)


def _submit(mode: str, command: Sequence[Any], file: _Path | None, flags: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(command, (str, bytes)):
        raise TypeError('the command must be a list of words, such as ["python", "train.py"]')
    for name in _FLAGS_THAT_CHANGE_THE_OUTPUT:
        if name in flags:
            raise TypeError(
                f"{name} is only for the command line; submit() never waits, and render() only shows the job"
            )
    job_file = [] if file is None else [os.path.abspath(file)]
    job: dict[str, Any] = json.loads(
        _output_of(["submit", *job_file, mode, "--output", "json", *_as_flags(flags), "--", *map(str, command)])
    )
    return job


def _as_flags(flags: Mapping[str, Any]) -> list[str]:
    """A mapping repeats its flag with KEY=VALUE, and a list is joined with commas."""
    words = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                words += [flag, f"{key}={item}"]
        elif isinstance(value, (list, tuple, range)):
            if name in ("env", "volume"):
                raise TypeError(f"{name} must be a mapping, not a {type(value).__name__}")
            words += [flag, ",".join(map(str, value))]
        elif value is not None and value is not False:
            words += [flag, str(value)]
    return words


def _decoded(output: bytes) -> str:
    return output.decode(errors="replace")


class _Command:
    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        assert process.stdout is not None
        self.output = process.stdout
        self._process, self._errors = process, errors

    def finish(self, any_code: bool = False) -> None:
        """Call it once the output has been read. Passes the command's warnings on, and raises its error."""
        code = self._process.wait()
        self._errors.seek(0)
        others = []
        for line in _decoded(self._errors.read()).splitlines():
            if line.startswith(_WARNING):
                warnings.warn(line.removeprefix(_WARNING), RuntimeWarning, stacklevel=5)
            else:
                others.append(line)
        if code != 0 and not any_code:
            message = "\n".join(others) or f"gradkeel ended with code {code}"
            raise (ValueError if code == _BAD_INPUT else ClusterError)(message)


@contextlib.contextmanager
def _started(arguments: list[str]) -> Iterator[_Command]:
    program = os.path.join(install_prefix(), "bin", "gradkeel")
    with tempfile.TemporaryFile() as errors:  # a pipe could fill while the output is being read
        process = subprocess.Popen(
            [program, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        )
        command = _Command(process, errors)
        try:
            yield command
        finally:
            # Not SIGKILL: a submit that is interrupted deletes the job whose code it has not sent.
            process.terminate()
            command.output.close()
            process.wait()


def _output_of(arguments: list[str]) -> str:
    with _started(arguments) as command:
        output = command.output.read()
        command.finish()
    return _decoded(output)
