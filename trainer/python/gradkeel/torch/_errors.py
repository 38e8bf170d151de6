"""Makes gradkeel's errors PyTorch's own kind, and restores their type after they have passed through a future.

When a future's callback raises, PyTorch keeps only the text, and later raises a plain RuntimeError that quotes it. That
is how DDP's backward() fails. So each error is noted on its way into a future, and raised again in place of a
RuntimeError that quotes it. Any thread may call these functions.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _torch_compat as compat
from .._client import GradkeelError

_Result = TypeVar("_Result")

# Types and messages, and not the errors themselves, whose tracebacks would keep tensors alive.
_in_futures: deque[tuple[type[GradkeelError], str]] = deque(maxlen=64)


def noting_errors(callback: Callable[[], _Result]) -> _Result:
    """Calls a future's callback."""
    try:
        return callback()
    except GradkeelError as error:
        if (type(error), str(error)) not in _in_futures.copy():
            _in_futures.append((type(error), str(error)))
        raise


def _restoring_errors(function: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    try:
        return function(*arguments, **keywords)
    except RuntimeError as error:
        if type(error) is RuntimeError:
            for kind, message in reversed(_in_futures.copy()):
                if message in str(error):
                    raise kind(message) from None
        raise


@functools.cache
def restore_errors_from_futures() -> None:
    """From now on backward() and a future's wait() and value() raise the error that was noted."""
    compat.wrap_backward(_restoring_errors)
    compat.wrap_future_results(_restoring_errors)
