"""A running job whose ranks call the functions that a test sends them, so that PyTorch is imported only once.

The test holds `Ranks`. Each rank runs this file as a script, and answers in `serve`.
"""

import builtins
import contextlib
import os
import pickle
import socket
import sys
import traceback
from multiprocessing.connection import Client, Connection, wait

import cloudpickle

from support import jobs

GLOO_RESERVED = {0: 2048}  # the placement of the job that runs on Gloo


class Ranks:
    def __init__(self, folder, layout, env=None, backend="gradkeel", **spec):
        self.size = sum(layout)
        self.broken = False
        self._cleanup = contextlib.ExitStack()
        self._log = folder / "output"
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("w") as log:
            listener.bind(str(folder / "tests"))
            listener.listen()
            listener.settimeout(jobs.TIMEOUT)
            path = os.pathsep.join(
                str(jobs.ROOT / each) for each in ["tests", "tests/trainer/python", "tests/gpu-sim", "scripts/lib"]
            )
            trainer = {"env": [{"name": "PYTHONPATH", "value": path}]}
            document = jobs.job(
                [sys.executable, __file__, str(folder / "tests"), backend], layout, trainer=trainer, **spec
            )
            self.process = self._cleanup.enter_context(
                jobs.started(jobs.write(folder, document), stdout=log, stderr=log, env=env)
            )
            self._links = [
                self._cleanup.enter_context(Connection(listener.accept()[0].detach())) for _ in range(self.size)
            ]

    def run(self, function):
        """Calls function(rank, size) on every rank, and returns the results by rank."""
        self.broken = True
        for link in self._links:
            link.send_bytes(cloudpickle.dumps(function))
        results, waiting = {}, list(self._links)
        while waiting:
            ready = wait(waiting, jobs.TIMEOUT)
            assert ready, f"the ranks hang:\n{self._log.read_text()}"
            for link in ready:
                waiting.remove(link)
                rank, error, results[rank] = pickle.loads(link.recv_bytes())
                assert not error, f"on rank {rank}:\n{error}"
        self.broken = False
        return [results[rank] for rank in range(self.size)]

    def sidecars(self):
        from support.process_tree import sidecars_of  # it needs psutil, which the ranks' own Python may lack

        return sidecars_of(self.process)

    def output(self):
        return self._log.read_text()

    def close(self):
        self._cleanup.close()


def serve(address, backend):
    import torch.distributed as dist

    import gradkeel.torch  # noqa: F401

    # The tests use names that the oldest PyTorch lacks.
    vars(dist).setdefault("all_gather_single", dist.all_gather_into_tensor)
    vars(dist).setdefault("reduce_scatter_single", dist.reduce_scatter_tensor)
    if sys.version_info < (3, 10):  # noqa: UP036  (and zip's strict, which the oldest Python lacks)
        builtins.zip = lambda *lists, strict=False, plain=zip: plain(*lists)
    link = Client(address)
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    while True:
        request = link.recv_bytes()
        try:
            answer = rank, None, pickle.loads(request)(rank, size)
        except BaseException:
            answer = rank, traceback.format_exc(), None
        link.send_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    serve(*sys.argv[1:])
