"""Makes a process that the script has started itself, as with mp.spawn, one of the job's ranks.

Under `launch: perPod` nobody may have set RANK. Such a process says which rank it is only in init_process_group, whose
thread calls this before it connects to the sidecar.
"""

from __future__ import annotations

import os


def adopt_rank(rank: int, size: int) -> None:
    """Sets RANK and LOCAL_RANK, where the rest of gradkeel looks. Each argument is -1 if the script gave none."""
    if "GRADKEEL_FIRST_RANK" not in os.environ or "PET_NPROC_PER_NODE" not in os.environ:
        return
    first, count = int(os.environ["GRADKEEL_FIRST_RANK"]), int(os.environ["PET_NPROC_PER_NODE"])
    if "RANK" not in os.environ:
        world_size = int(os.environ["GRADKEEL_WORLD_SIZE"])
        if rank not in range(first, first + count) or size not in (-1, world_size):
            told = "no rank" if rank == -1 else f"rank {rank}" + ("" if size == -1 else f" of {size}")
            raise ValueError(
                f"gradkeel: init_process_group was given {told}, but this worker has {count} of the job's "
                f"{world_size} ranks, from rank {first} on. Start $PET_NPROC_PER_NODE processes, and give each "
                "rank=$GRADKEEL_FIRST_RANK plus its index, and world_size=$GRADKEEL_WORLD_SIZE"
            )
        os.environ["RANK"] = str(rank)
    if rank in range(first, first + count):
        os.environ.setdefault("LOCAL_RANK", str(rank - first))
