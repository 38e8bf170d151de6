"""Collectives in a gradkeel job. Import `gradkeel.torch` to use them from PyTorch.

Importing this package alone loads neither PyTorch nor the client library.
"""

from ._client import GradkeelError
from ._progress import report

__all__ = ["GradkeelError", "report"]
