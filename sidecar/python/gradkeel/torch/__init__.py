"""Importing this registers the `gradkeel` backend of torch.distributed.

import gradkeel.torch
torch.distributed.init_process_group("gradkeel")
"""

import torch.distributed

from ._process_group import BACKEND, ProcessGroupGradkeel, create_process_group

__all__ = ["ProcessGroupGradkeel"]

torch.distributed.Backend.register_backend(BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"])
