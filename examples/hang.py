"""A training loop in which rank 1 reads its data slowly and then not at all, so the others wait in an all-reduce.

scripts/dev --sim-gpus 4 gradkeel run examples/hang.yaml

It knows nothing of gradkeel, whose sidecar watches its NCCL calls as it would PyTorch's.
"""

import itertools
import os
import time

from plain_nccl import Gpu

RANK = int(os.environ["RANK"])
MIB = 2**20


def load_batch(step: int) -> None:
    time.sleep(0.25 if RANK == 1 else 0.05)
    if RANK == 1 and step == 5:
        print(f"reading batch {step}", flush=True)
        time.sleep(3600)  # as on a file system that has stopped answering


def main() -> None:
    gpu = Gpu()
    print(f"on {gpu.uuid}", flush=True)
    gpu.allocate((6144 if RANK == 0 else 4096) * MIB)  # a model, and on rank 0 something more
    gradients = gpu.allocate(MIB)
    for step in itertools.count():
        load_batch(step)
        gpu.all_reduce(gradients, floats=MIB // 4)
        if RANK == 0:
            print(f"step {step}", flush=True)


if __name__ == "__main__":
    main()
