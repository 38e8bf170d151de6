"""Simulated GPU machines, for tests of `gradkeel run`, the launcher and the sidecar."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import machine
from support.jobs import DIST, ROOT

SIMULATOR = ROOT / "build/release/gpu-sim"
GPU_RANK = str(ROOT / "build/release/tests/allreduce_gpu_in_c")  # prints "sum 2 4 on GPU-…" on two ranks

# A rank that uses CUDA alone. For each argument it holds so many MiB on its GPU in place of the last, says
# so, and waits for a line of input. Only rank 0 has any.
HOLD = """
import ctypes, os, sys
cuda, device, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == cuda.cuDeviceGet(ctypes.byref(device), int(os.environ["LOCAL_RANK"])) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == cuda.cuCtxSetCurrent(context) == 0
for mib in sys.argv[1:]:
    assert not block.value or cuda.cuMemFree_v2(block) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(int(mib) << 20)) == 0
    print("holding", mib, os.environ["GRADKEEL_METRICS_URL"])
    sys.stdin.readline()
"""


class Machine:
    def __init__(self, parent, count, **settings):
        self.folder = parent / "machine"
        # Runs claim GPUs by UUID across the whole host, so no two tests may have the same ones.
        self.gpus = machine.create(self.folder, count, uuid.uuid4().hex, **settings)

    def env(self, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "GPU_SIM_", "SLURM_"))}
        return {**inherited, **machine.environment(self.folder, SIMULATOR), **variables}

    def uuids(self, *indices):
        return ",".join(self.gpus[index].uuid for index in indices)

    def indices(self, uuids):
        return [[gpu.uuid for gpu in self.gpus].index(each) for each in uuids.split(",")]

    def records(self, kind):
        return machine.records(self.folder, kind)


@contextlib.contextmanager
def portable_tree():
    """The programs with their libraries in lib/, as in an image, and the simulator. Any user can run them."""
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        shutil.copytree(DIST, tree, dirs_exist_ok=True)
        shutil.copytree(SIMULATOR, tree / "gpu-sim", symlinks=True)
        needed = subprocess.check_output(["ldd", DIST / "bin/gradkeel", DIST / "bin/gradkeel-sidecar"], text=True)
        for name, path in re.findall(r"(\S+) => (\S+)", needed):
            if not path.startswith(("/lib", "/usr/lib")):
                shutil.copy(path, tree / "lib" / name)
        subprocess.run(["chmod", "-R", "a+rX", tree], check=True)
        yield tree
