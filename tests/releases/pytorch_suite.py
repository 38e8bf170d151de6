"""Runs the distributed tests that ship in PyTorch's package, on Gloo or under interception.

    scripts/dev $(scripts/setup extra pytorch-suite)/python tests/releases/pytorch_suite.py \
        gloo|gradkeel RANKS RESULTS.json [TEST...]

It writes each test's outcome, which is "passed", "skipped: REASON" or the failure's text. The suite gives every test
new processes. Here they are forked from this one, so that PyTorch is imported only once. For gradkeel each test also
gets a `gradkeel run`, whose command only stands in for the ranks: they take its variables, and so use its sidecar.
"""

import base64
import contextlib
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import unittest
import unittest.mock
from pathlib import Path

import gradkeel


@contextlib.contextmanager
def job_environment(ranks):
    stand_in = ["sh", "-c", "env -0 | base64 -w0; echo; cat"]
    command = ["gradkeel", "run", "--cpu-ranks", ranks, "--launch", "perPod", "--intercept", "--", *stand_in]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        entries = base64.b64decode(job.stdout.readline().split()[-1]).decode().split("\0")
        yield dict(each.split("=", 1) for each in entries if each.startswith("GRADKEEL_"))


def make_test_class(is_intercepted):
    import torch._dynamo  # noqa: F401  (or each rank that uses DDP would import it)
    import torch.distributed as dist
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    from gradkeel.torch import ProcessGroupGradkeel

    class Suite(TestDistBackend, DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            variables = self.enterContext(job_environment(self.world_size)) if is_intercepted else {}
            with unittest.mock.patch.dict(os.environ, variables):
                self._start_processes(multiprocessing.get_context("fork").Process)

        @classmethod
        def _run(cls, rank, *arguments, **keywords):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            super()._run(rank, *arguments, **keywords)

        def run_test(self, *arguments):
            assert type(dist.group.WORLD) is (ProcessGroupGradkeel if is_intercepted else dist.ProcessGroup)
            super().run_test(*arguments)

        def _check_return_codes(self, *arguments):
            """The suite looks only at rank 0's, and so would miss another rank that fails as it ends."""
            super()._check_return_codes(*arguments)
            codes = [each.exitcode for each in self.processes]
            assert not any(codes), f"the ranks' exit codes are {codes}"

    return Suite


def outcome_of(test):
    unittest.TestSuite([test]).run(result := unittest.TestResult())
    if result.skipped:
        return f"skipped: {result.skipped[0][1]}"
    return "".join(text for _, text in result.failures + result.errors) or "passed"


def main(backend, ranks, results, *names):
    is_intercepted = {"gloo": False, "gradkeel": True}[backend]
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(BACKEND="gloo", WORLD_SIZE=ranks, INIT_METHOD=f"file://{folder}/store")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", XDG_STATE_HOME=folder)
        if is_intercepted:
            os.environ["GRADKEEL_INTERCEPT"] = "1"
            runpy.run_path(str(Path(gradkeel.__file__).parent / "_startup/sitecustomize.py"))
        suite = make_test_class(is_intercepted)
        outcomes = {}
        for name in names or unittest.TestLoader().getTestCaseNames(suite):
            outcomes[name] = outcome_of(suite(name))
            print(name, outcomes[name], flush=True)
    Path(results).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
