"""Adam's memory on each rank, under BalancedOptimizer and ZeroRedundancyOptimizer.

gradkeel run --cpu-ranks 3 -- python tests/benchmarks/optimizer_memory.py
"""

import ctypes
import gc
import statistics
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import yaml
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradkeel.torch import BalancedOptimizer

MODELS = Path(__file__).resolve().parents[2] / "examples/models"


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(parameters, wrapper, group):
    """The bytes in the state's storages, and by how much the process's own memory grew."""
    before = resident()
    optimizer = wrapper(parameters, torch.optim.Adam, group)
    optimizer.step()
    state = sum(value.untyped_storage().nbytes() for each in optimizer.optim.state.values() for value in each.values())
    return state, resident() - before


def main():
    dist.init_process_group("gradkeel")
    groups = {BalancedOptimizer: None, ZeroRedundancyOptimizer: dist.new_group(backend="gloo")}
    lines = ["model  optimizer                fullest/mean  state by rank, in bytes; resident growth, in MiB"]
    for model in ["vgg11", "gpt2"]:
        shapes = [each["shape"] for each in yaml.safe_load((MODELS / f"{model}.yaml").read_text())]
        parameters = [torch.ones(shape, requires_grad=True) for shape in shapes]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        for wrapper, group in groups.items():
            measure(parameters[1:4], wrapper, group)  # what a first use imports is not the state's
            results = [None] * dist.get_world_size()
            dist.all_gather_object(results, measure(parameters, wrapper, group))
            state, growth = zip(*results, strict=True)
            figures = " ".join(map(str, state)) + "; " + " ".join(f"{each / 2**20:.0f}" for each in growth)
            lines.append(f"{model:6} {wrapper.__name__:24} {max(state) / statistics.mean(state):12.6f}  {figures}")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
