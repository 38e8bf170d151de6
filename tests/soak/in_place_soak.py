"""Injects random faults into jobs that restart in place, and checks what follows each. The seed fixes the faults.

No fault may end in a hang, a wrong result, cause or count, a process, port, message or key of an earlier attempt, or a
leak of memory, descriptors, threads or processes. The jobs run side by side, each watched by a thread, and each keeps
its launcher and its sidecars from its first fault to its last. The ranks make the collectives of
tests/support/random_collectives.py, which the seed fixes too.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from soak_settings import draw_settings

from support import jobs
from support.faults import is_alive
from support.rank_records import RANK_PROGRAM, RankRecords, process_of

LAYOUTS = [(3,), (1, 2), (2, 1, 1), (1, 1, 1, 1)]
HANG_TIMEOUT = 2
GRACE_PERIOD = 2
# What a process holds varies from one restart to the next, so this many early and late samples are compared.
SAMPLES_COMPARED = 20
ALLOWED_GROWTH = {"bytes": 2 << 20, "descriptors": 0, "threads": 0}


class Job(contextlib.ExitStack):
    def __init__(self, settings, limit):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.records = RankRecords(folder, self._check_running)
        document = jobs.job(
            [sys.executable, str(RANK_PROGRAM), str(folder), settings.rank_argument()],
            settings.layout,
            restartStrategy="InPlace",
            backoffLimit=limit,
            hangTimeoutSeconds=HANG_TIMEOUT,
            pod={"terminationGracePeriodSeconds": GRACE_PERIOD},
            **settings.spec(),
        )
        log = self.enter_context((folder / "output").open("w"))
        # Each attempt's threads get other arenas of malloc, which keep freed memory. That would look like a leak.
        returning_memory = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "32768"}
        environment = {**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0", **returning_memory}
        self.process = self.enter_context(
            jobs.started(jobs.write(folder, document), stdout=log, stderr=subprocess.STDOUT, env=environment)
        )
        self._log = self.enter_context((folder / "output").open())
        self._output = ""
        self.size, self.attempt, self.ranks = sum(settings.layout), -1, []

    def _check_running(self):
        assert self.process.poll() is None, f"gradkeel run has exited with {self.process.returncode}"

    def output(self):
        """What it has printed since forget_output()."""
        self._output += self._log.read()
        return self._output

    def forget_output(self):
        self.output()
        self._output = ""

    def await_training(self):
        steps = self.records.await_training(self.attempt, self.size)
        self.attempt, self.ranks = steps[0].attempt, [process_of(each) for each in steps]

    def inject(self, rank, fault):
        self.records.inject(self.attempt, rank, fault)

    def processes(self):
        """All but the ranks, by their role."""
        run = psutil.Process(self.process.pid)
        roles = collections.defaultdict(list)
        for each in {run, *run.children(recursive=True)} - set(self.ranks):
            with contextlib.suppress(psutil.NoSuchProcess):
                name = each.name()
                if name.startswith("gradkeel-side"):
                    roles["sidecars"].append(each)
                elif run.pid in (each.pid, each.ppid()):
                    roles["launcher"].append(each)
                else:
                    roles["standbys" if name == "standby" else "others"].append(each)  # such as one that is loading
        return roles

    def await_standbys(self):
        def ready():
            time.sleep(0.1)
            standbys = self.processes()["standbys"]
            return len(standbys) >= self.size and standbys

        return self.records.wait(ready, "the standbys")

    def lasting_processes(self):
        roles = self.processes()
        return {*roles["launcher"], *roles["sidecars"]}


def killed(rank):
    return rf"rank {rank} .*was killed by signal 9"


def disagrees(rank):
    return rf"ranks disagree: (.*; )?rank {rank} called "


def waited_for(rank):
    return rf"timed out .*(waiting for|held up in turn by) rank {rank}\b(?!,)"


def exited(rank, code):
    return rf"rank {rank} .*exited with code {code}"


# Each fault returns a pattern for the cause of each restart that it must lead to. `other` is another rank.


def kill_rank(job, rank, other):
    job.ranks[rank].kill()
    return [killed(rank)]


def kill_two_ranks(job, rank, other):
    for each in (rank, other):
        with contextlib.suppress(psutil.NoSuchProcess):
            job.ranks[each].kill()
    return [killed(f"({rank}|{other})")]


def crash(job, rank, other):
    job.inject(rank, "exit 3")
    return [exited(rank, 3)]


def quit_early(job, rank, other):
    job.inject(rank, "exit 0")
    return [rf"rank {rank} (\(node |ended in the middle of an operation)"]


def other_count(job, rank, other):
    job.inject(rank, "count")
    return [disagrees(rank)]


def other_reduction(job, rank, other):
    job.inject(rank, "reduction")
    return [disagrees(rank)]


def other_group(job, rank, other):
    job.inject(rank, "group")
    return ["wait for each other in different groups"]  # at the hang timeout, since the ranks have a second thread


def hang(job, rank, other):
    job.inject(rank, "hang")
    return [waited_for(rank)]


def freeze_rank(job, rank, other):
    job.ranks[rank].suspend()
    return [waited_for(rank)]


def leave_orphan(job, rank, other):
    job.inject(other, "orphan")
    job.records.await_record(job.attempt, "orphan", other)
    return kill_rank(job, rank, other)


def hold_port(job, rank, other):
    return leave_orphan(job, rank, 0)


def kill_while_stopping(job, rank, other):
    with job.records.held(job.attempt):
        job.ranks[rank].kill()
        job.records.await_record(job.attempt, "stopping", other)
        with contextlib.suppress(psutil.NoSuchProcess):
            job.ranks[other].kill()
    return [killed(rank)]


def refuse_to_stop(job, rank, other):
    with job.records.held(job.attempt):
        job.ranks[rank].kill()
        job.records.await_record(job.attempt + 1, "start", other)
    return [killed(rank)]


def kill_while_starting(job, rank, other):
    # It hangs at its start, so the attempt is still starting however late the signal comes.
    job.records.inject(job.attempt + 1, other, "hang")
    job.ranks[rank].kill()
    process_of(job.records.await_record(job.attempt + 1, "start", other)).kill()
    return [killed(rank), killed(other)]


def crash_while_starting(job, rank, other):
    job.records.inject(job.attempt + 1, other, "exit 4")
    job.ranks[rank].kill()
    return [killed(rank), exited(other, 4)]


def kill_rank_with_standbys(job, rank, other):
    standbys = {each.pid for each in job.await_standbys()}
    job.ranks[rank].kill()
    steps = job.records.await_training(job.attempt, job.size)
    assert standbys & {each.pid for each in steps}, "no standby has become a rank"
    return [killed(rank)]


def kill_standbys_and_rank(job, rank, other):
    standbys = job.await_standbys()
    for each in standbys:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    job.records.wait(lambda: not any(map(is_alive, standbys)), "the standbys to die")
    return kill_rank(job, rank, other)


def pause_sidecar_and_kill_rank(job, rank, other):
    sidecars = sorted(job.processes()["sidecars"], key=lambda each: each.pid)
    sidecar = sidecars[other % len(sidecars)]
    sidecar.suspend()
    job.ranks[rank].kill()
    time.sleep(0.2)
    sidecar.send_signal(signal.SIGCONT)
    return [killed(rank)]


# Each fault's weight in the random choice. The last five are slow, as they wait out a timer.
FAULTS = {
    kill_rank: 6,
    **dict.fromkeys([kill_two_ranks, crash, quit_early, other_count, other_reduction, leave_orphan, hold_port], 3),
    **dict.fromkeys([kill_while_stopping, kill_while_starting, crash_while_starting], 3),
    **dict.fromkeys([kill_rank_with_standbys, pause_sidecar_and_kill_rank], 3),
    **dict.fromkeys([kill_standbys_and_rank, other_group, hang, freeze_rank, refuse_to_stop], 1),
}


def check_fault(job, fault, rank, other):
    first, old = job.attempt, job.ranks
    job.forget_output()
    causes = fault(job, rank, other)
    job.attempt = first + len(causes) - 1
    job.await_training()
    assert job.attempt == first + len(causes), f"{len(causes)} restarts led from attempt {first} to {job.attempt}"

    job.records.wait(lambda: f"gradkeel: restart {job.attempt} of " in job.output(), "the restart's line")
    *reports, _ = re.split(r"^gradkeel: restart \d+ of .*", job.output(), flags=re.M)
    assert len(reports) == len(causes), f"{len(causes)} restarts were reported as {len(reports)}"
    for cause, report in zip(causes, reports, strict=True):
        assert re.search(f"^gradkeel: (?!Then ).*{cause}", report, re.M), f"the cause should be '{cause}'"
        assert not re.search(r"^gradkeel: rank \d+ .*exited with code 1\b", report, re.M), (
            "a rank that only followed is blamed"
        )

    for each in job.records.of(first, "orphan").values():
        with contextlib.suppress(psutil.NoSuchProcess):
            old = [*old, process_of(each)]
    assert not [each for each in old if each.is_running()], "a process has outlived its attempt, or was not reaped"


def sample(job):
    """What the processes of each role hold. Standbys come and go, so for them it is the most that one holds."""
    roles, held = job.processes(), {}
    assert len(roles["standbys"] + roles.pop("others", [])) <= 2 * job.size, "a rank has more than two standbys"
    for role, processes in roles.items():
        each_holds = []
        for each in processes:
            with contextlib.suppress(psutil.Error):
                each_holds.append((each.memory_info().rss, each.num_fds(), each.num_threads()))
        if each_holds:
            amounts = map(max if role == "standbys" else sum, zip(*each_holds, strict=True))
            held.update({(role, unit): amount for unit, amount in zip(ALLOWED_GROWTH, amounts, strict=True)})
    return held


def check_for_leaks(samples):
    """A leak makes even the least of the last samples more than the most of the first. Returns those two, by series."""
    series = collections.defaultdict(list)
    for each in samples:
        for key, amount in each.items():
            series[key].append(amount)
    compared = {}
    for (role, unit), amounts in series.items():
        early, late = compared[role, unit] = max(amounts[:SAMPLES_COMPARED]), min(amounts[-SAMPLES_COMPARED:])
        assert late <= early + ALLOWED_GROWTH[unit], f"a leak in the {role}: from {early} {unit} to {late}"
    return compared


def soak(settings, faults, rng, given_up):
    """Returns the number of restarts, and what check_for_leaks() compared."""
    with Job(settings, 2 * len(faults)) as job:
        doing = "the start"
        try:
            job.await_training()
            lasting, samples = job.lasting_processes(), []
            for number, fault in enumerate(faults):
                if given_up.is_set():
                    return None
                rank, other = rng.sample(range(job.size), 2)
                doing = f"fault {number}, {fault.__name__}({rank}, {other}) in attempt {job.attempt}"
                time.sleep(rng.uniform(0, 0.05))
                check_fault(job, fault, rank, other)
                assert job.lasting_processes() == lasting, "the launcher or a sidecar has been replaced"
                samples.append(sample(job))
            doing = "the end"
            compared = check_for_leaks(samples)
            everything = psutil.Process(job.process.pid).children(recursive=True)
            job.records.finish()
            assert job.process.wait(jobs.TIMEOUT) == 0
            assert job.records.attempts() == list(range(job.attempt + 1))
            assert not [each for each in everything if is_alive(each)], "a process has outlived the job"
        except BaseException as error:
            given_up.set()
            error.add_note(f"At {doing}, with {settings}. The job printed:\n{job.output()[-6000:]}")
            raise
        return job.attempt, compared


def choose_faults(count, rng):
    """Every kind once, as far as the count allows, and the rest by their weights."""
    faults = [*FAULTS, *rng.choices(list(FAULTS), list(FAULTS.values()), k=count)][:count]
    rng.shuffle(faults)
    return faults


def print_results(faults, results):
    for name, count in sorted(collections.Counter(each.__name__ for each in faults).items()):
        print(f"{name:28} {count:5}")
    print(f"\nThe most in the first {SAMPLES_COMPARED} restarts, and the least in the last {SAMPLES_COMPARED}")
    print(f"{'ranks':13} {'restarts':>8}  {'':9}{'MiB':>14}{'descriptors':>14}{'threads':>14}")
    for layout, (restarts, compared) in zip(LAYOUTS, results, strict=True):
        for role in sorted({role for role, _ in compared}):
            cells = ["{:.1f}, {:.1f}".format(*(each / 2**20 for each in compared[role, "bytes"]))]
            cells += ["{}, {}".format(*compared[role, unit]) for unit in ("descriptors", "threads")]
            print(f"{layout!s:13} {restarts:8}  {role:9}" + "".join(f"{cell:>14}" for cell in cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng, given_up = random.Random(arguments.seed), threading.Event()
    faults = choose_faults(arguments.faults, rng)
    with concurrent.futures.ThreadPoolExecutor(len(LAYOUTS)) as pool:
        running = [
            pool.submit(soak, settings, faults[number :: len(LAYOUTS)], random.Random(rng.random()), given_up)
            for number, settings in enumerate(draw_settings(LAYOUTS, rng))
        ]
        try:
            results = [each.result() for each in running]
        finally:
            given_up.set()
    print_results(faults, results)
    print(f"{len(faults)} faults in place, seed {arguments.seed}: all passed")


if __name__ == "__main__":
    main()
