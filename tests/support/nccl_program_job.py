"""nccl_program.py as a job of `gradkeel run` on simulated GPUs, for tests and the soak.

A thread reads the job's output. Everything else runs on the caller's thread, and several jobs may run side by side.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request

from support import jobs
from support.gpus import Machine
from support.nccl_program_steps import captured_ops, expected_counts
from support.process_tree import sidecars_of

PROGRAM = jobs.ROOT / "tests/support/nccl_program.py"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PATIENCE = 90  # only a broken test ever waits this long
LONG_WAIT = 1.5  # the monitors compare a wait with the other ranks' calls once it has lasted a second

# Releases of NCCL, as ncclGetVersion gives them, and the newest interface of the plugin that each has.
NCCL_V3, NCCL_V4, NCCL_V5, NCCL_NEWEST = 22602, 22707, 22809, 23203
RELEASES = (NCCL_V3, NCCL_V4, NCCL_V5, NCCL_NEWEST)

# Does what torchrun does, without the seconds that it takes to import. Its arguments are the first rank of each
# worker, the number of ranks, and the command.
START_RANKS = """
first=($1) size=$2; shift 2
for ((local = 0; local < PET_NPROC_PER_NODE; ++local)); do
  RANK=$((first[PET_NODE_RANK] + local)) LOCAL_RANK=$local WORLD_SIZE=$size LOCAL_WORLD_SIZE=$PET_NPROC_PER_NODE \\
    GROUP_RANK=$PET_NODE_RANK MASTER_ADDR=$PET_MASTER_ADDR MASTER_PORT=$PET_MASTER_PORT "$@" &
  ranks+=($!)
done
for rank in "${ranks[@]}"; do wait $rank || exit; done
"""


@dataclasses.dataclass(frozen=True)
class Setting:
    nccl: int = NCCL_V5
    layout: tuple = (3,)  # the number of ranks in each worker
    mode: str = "sidecar"
    launch: str = "perRank"
    kernel_events: str = ""  # "on" or "off". By default they depend on NCCL's release, the program and the machine

    @property
    def size(self):
        return sum(self.layout)


# Each has three ranks. Between them they have every interface, mode and launch, and one, two and three workers.
SETTINGS = (
    Setting(NCCL_V3, (1, 2), "sidecar"),
    Setting(NCCL_V4, (3,), "none"),
    Setting(NCCL_V5, (1, 1, 1), "none"),
    Setting(NCCL_NEWEST, (2, 1), "sidecar", "perPod"),
)


def with_kernel_events(settings=SETTINGS):
    return [dataclasses.replace(each, kernel_events="on") for each in settings]


def series(text, name):
    """{(rank, op): value} from a page of metrics. The op is None in a series that has none."""
    found = {}
    for labels, value in re.findall(rf"^{name}{{(.*)}} (\S+)$", text, re.M):
        named = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        found[int(named["rank"]), named.get("op")] = float(value)
    return found


def counts_in(text):
    """{(rank, op): (calls, bytes)} from a page of metrics."""
    calls = series(text, "gradkeel_collective_duration_seconds_count")
    volume = series(text, "gradkeel_collective_bytes_total")
    counts = {key: (int(calls.get(key, 0)), int(volume.get(key, 0))) for key in {*calls, *volume}}
    return {key: count for key, count in counts.items() if count != (0, 0)}


class NcclJob(contextlib.ExitStack):
    """Runs each plan in turn in every rank. `wrap` changes the command, and `spec` holds fields of the job."""

    def __init__(self, folder, setting, *plans, env=None, flags=(), wrap=None, **spec):
        super().__init__()
        self.folder, self.setting, self.log = folder, setting, []
        self.expected = expected_counts(plans, setting.size)
        # A graph's replays show only in kernel events.
        env = ({"GRADKEEL_KERNEL_EVENTS": setting.kernel_events} if setting.kernel_events else {}) | (env or {})
        self.uncertain_ops = set() if env.get("GRADKEEL_KERNEL_EVENTS") == "on" else captured_ops(plans)
        self.machine = Machine(folder, setting.size, nccl=setting.nccl)
        commands = [[sys.executable, str(PROGRAM), str(self._write(*each))] for each in enumerate(plans)]
        command = commands[0] if len(plans) == 1 else jobs.shell(" && ".join(map(" ".join, commands)))
        firsts = [0, *itertools.accumulate(setting.layout)]
        if setting.launch == "perPod" and wrap is None:
            command = ["bash", "-c", START_RANKS, "bash", " ".join(map(str, firsts)), str(setting.size), *command]
        document = jobs.job(
            wrap(command) if wrap else command,
            workers=[{"gpus": list(range(*ends))} for ends in itertools.pairwise(firsts)],
            launch=setting.launch,
            aggregation={"mode": setting.mode, **spec.pop("aggregation", {})},
            **{"pod": {"terminationGracePeriodSeconds": 1}, **spec},
        )
        path, environment = jobs.write(folder, document), self.machine.env(**env)
        self.process = self.enter_context(jobs.started(path, *flags, stderr=subprocess.STDOUT, env=environment))
        self._reader = threading.Thread(target=self._read)
        self._reader.start()
        self.callback(self._reader.join)
        self.callback(self.process.kill)
        self.push(self._explain)

    def _write(self, number, plan):
        path = self.folder / f"plan-{number}.json"
        path.write_text(json.dumps(plan))
        return path

    def _read(self):
        for line in self.process.stdout:
            if not re.match(jobs.SUMMARY_LINE, line):
                self.log.append(line.rstrip("\n"))

    def _explain(self, kind, error, traceback):
        if error is not None:
            error.add_note("\n".join([f"{self.setting} in {self.folder} printed:", *self.log[-60:]]))

    def wait_for(self, condition, what):
        """Fails if the job ends first."""

        def check():
            ended = not self._reader.is_alive()
            result = condition()
            assert result or not ended, f"the job ended before {what}"
            return result

        return jobs.wait_for(check, what, PATIENCE)

    def signal(self, name):
        (self.folder / name).touch()

    def await_said(self, text, ranks=None):
        """Waits until these ranks, or all, have taken the step that says the text."""
        lines = [f"rank {rank} says {text}" for rank in ranks or range(self.setting.size)]
        self.wait_for(lambda: all(any(each.endswith(line) for each in self.log) for line in lines), f"'{text}'")

    def messages(self):
        """What `gradkeel run` has said so far, but for what it says at every start."""
        return "\n".join(line.removeprefix("gradkeel: ") for line in self.remarks() if line.startswith("gradkeel: "))

    def remarks(self):
        """Every line from any process that a job without trouble would not print."""
        usual = r"gradkeel: .* has (metrics at|GPUs?) |(\[(rank|worker) \d+\] )?rank \d+ says "
        return [line for line in self.log if not re.match(usual, line)]

    def await_message(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.messages(), re.S), f"a message like {pattern!r}")

    def metrics(self, workers=None):
        """The pages of these workers, or of all, one after another."""

        def announced():
            found = dict(re.findall(r"^gradkeel: worker (\d+) .* has metrics at (\S+)$", "\n".join(self.log), re.M))
            return len(found) == len(self.setting.layout) and found

        urls = self.wait_for(announced, "the metrics' addresses")
        chosen = urls.values() if workers is None else [urls[str(worker)] for worker in workers]
        return "".join(HTTP.open(url, timeout=PATIENCE).read().decode() for url in chosen)

    def by_rank(self, name):
        return collections.defaultdict(float, {key[0]: n for key, n in series(self.metrics(), name).items()})

    def await_waiting(self, rank, seconds=LONG_WAIT):
        self.wait_for(lambda: self.by_rank("gradkeel_rank_waiting_seconds")[rank] >= seconds, f"rank {rank} waited")

    def await_counts(self, expected=None, workers=None):
        """Waits until the metrics count exactly what the plans call, and no rank is thought to wait."""
        if expected is None:
            expected = self.expected
        if workers is not None:
            worker_of = [worker for worker, ranks in enumerate(self.setting.layout) for _ in range(ranks)]
            expected = {key: count for key, count in expected.items() if worker_of[key[0]] in workers}
        deadline = time.monotonic() + PATIENCE / 3
        while True:
            page = self.metrics(workers)
            found, waiting = counts_in(page), series(page, "gradkeel_rank_waiting_seconds")
            wrong = {key: (found.get(key), expected.get(key)) for key in sorted({*found, *expected})}
            wrong = {
                key: pair for key, pair in wrong.items() if pair[0] != pair[1] and key[1] not in self.uncertain_ops
            }
            if not wrong and not any(waiting.values()):
                return
            # Counters only rise, so one that is too high will never be right.
            too_high = any(
                max(n - m for n, m in zip(a or (0, 0), b or (0, 0), strict=True)) > 0 for a, b in wrong.values()
            )
            if too_high or time.monotonic() > deadline:
                raise AssertionError(f"(calls, bytes) counted and called: {wrong}; seconds of waiting: {waiting}")
            time.sleep(0.1)

    def sidecars(self):
        return sidecars_of(self.process)

    @contextlib.contextmanager
    def sidecars_stopped(self):
        sidecars = self.sidecars()
        assert len(sidecars) == len(self.setting.layout)
        for each in sidecars:
            each.suspend()
        yield
        for each in sidecars:
            each.resume()

    def end(self):
        """The exit code."""
        code = self.process.wait(PATIENCE)
        self._reader.join()
        return code

    def cause(self):
        """Waits for the job to fail, and returns what gradkeel said."""
        assert self.end() != 0
        return self.messages()

    def check_no_alarm(self, ranks=None, workers=None):
        """For a job whose last plan ends with FINISH: it is counted exactly, hears nothing, and succeeds."""
        self.await_said("done", ranks)
        self.await_counts(workers=workers)
        time.sleep(LONG_WAIT)  # time for a monitor to count a call twice, or to find a wait where there is none
        self.await_counts(workers=workers)
        self.finish_quietly()

    def finish_quietly(self, but=None):
        self.signal("finish")
        assert self.end() == 0
        assert [line for line in self.remarks() if not (but and but in line)] == []
        assert self.machine.records("misuse") == []


def side_by_side(check, folder, cases=SETTINGS):
    """Calls check(folder, case) for all the cases at once, since jobs mostly wait. Each gets a folder of its own."""
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        runs = [pool.submit(check, folder / str(number), case) for number, case in enumerate(cases)]
    if errors := [(case, run.exception()) for case, run in zip(cases, runs, strict=True) if run.exception()]:
        raise ExceptionGroup(f"failed for {[case for case, _ in errors]}", [error for _, error in errors])


def in_each(*cases):
    """Makes a test of check(folder, case), which runs it side by side for these cases, or for SETTINGS."""

    def make_test(check):
        def test(tmp_path):
            side_by_side(check, tmp_path, cases or SETTINGS)

        return test

    return make_test
