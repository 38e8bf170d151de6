"""Reads and checks what the ranks of checkpointed_rank.py record, and kills them. One thread uses each object."""

import contextlib
import os
import subprocess
import sys
import time

from support import jobs
from support.process_tree import sidecars_of
from support.rank_records import RankRecords, process_of

PROGRAM = jobs.ROOT / "tests/support/checkpointed_rank.py"
INSTANTS = ("anywhere", "save", "restore")
MOST_REPEATED = 2


class TrainingRecords(RankRecords):
    """Every read also fails if a rank has had two states after one step, be they restored or computed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.states = {}  # by world size, step and rank

    def _add(self, record):
        super()._add(record)
        if record.kind in ("step", "restored"):
            state = {key: record.text[key] for key in ("shared", "own", "moments")}
            known = self.states.setdefault((record.size, record.text["step"], record.rank), state)
            assert known == state, f"this step has had the state {known}, and now {record}"

    def steps(self, attempt, kind):
        """The step of each rank's latest record of that kind."""
        return [each.text["step"] for each in self.of(attempt, kind).values()]

    def await_saves(self, after=-1, size=None):
        """Waits until all ranks of an attempt later than `after` have saved three times. Returns that attempt."""
        steps = self.await_training(after, size)
        attempt = steps[0].attempt

        def check():
            assert self.attempts()[-1] == attempt, f"attempt {attempt} has ended"
            saved = self.steps(attempt, "saved")
            return len(saved) == len(steps) and min(saved) >= self.restored(attempt) + 3

        self.wait(check, f"the saves of attempt {attempt}")
        return attempt

    def restored(self, attempt):
        (step,) = set(self.steps(attempt, "restored"))
        return step

    def last_whole_save(self, attempt):
        """The last step whose `save` has returned on every rank."""
        return min(self.steps(attempt, "saved"))

    def check_goes_on(self, old, new):
        """Attempt `new` has restored a recent state of `old`, whatever their sizes. Returns how many steps it repeats.

        A step counts as repeated if any rank had begun it.
        """
        step, begun = self.restored(new), max(self.steps(old, "saved") + self.steps(old, "skipped")) + 1
        assert 0 <= begun - step <= MOST_REPEATED, f"attempt {old} began step {begun}, and {new} restored step {step}"

        def whole_state(attempt):
            size = self.of(attempt, "start")[0].size
            states = [self.states[size, step, rank] for rank in range(size)]
            return {each["shared"] for each in states}, sum(each["moments"] for each in states)

        assert whole_state(new) == whole_state(old)
        return begun - step

    def kill_at_random(self, attempt, instant, rng):
        """Kills a rank of an attempt that trains, at one of INSTANTS. Returns the attempt that then trains.

        To kill a rank in `restore` takes two kills. The first of them is anywhere.
        """
        ranks = self.of(attempt, "saved")
        victim = rng.randrange(len(ranks))
        time.sleep(rng.uniform(0, 0.3))
        if instant == "save":
            self.inject(attempt, victim, f"save {int(rng.random() * ranks[victim].text['calls'])}")
            self.await_record(attempt, "fault", victim)
            return self.await_saves(attempt)
        if instant == "restore":
            calls = self.of(attempt, "restored")[victim].text["calls"]
            self.inject(attempt + 1, victim, f"restore {int(rng.random() * calls)}")
        process_of(ranks[rng.randrange(len(ranks))]).kill()
        if instant == "restore":
            attempt += 1
            self.await_record(attempt, "fault", victim)
        return self.await_saves(attempt)

    def check_same_bits(self, unbroken):
        """Each rank has had the same state as in that other run, after every step."""
        self.read()
        unbroken.read()
        assert unbroken.attempts() == [0]
        different = [key for key, state in sorted(self.states.items()) if unbroken.states.get(key) != state]
        assert not different, f"the first state that differs has the world size, step and rank {different[0]}"

    def last_step(self):
        (step,) = set(self.steps(self.attempts()[-1], "finished"))
        return step


class LocalTraining(contextlib.ExitStack):
    """checkpointed_rank.py under `gradkeel run` with a job file."""

    def __init__(self, folder, layout, *options, **spec):
        super().__init__()
        self.records = TrainingRecords(folder, self._check_running)
        document = jobs.job([sys.executable, *map(str, [PROGRAM, folder, *options])], layout, **spec)
        self._log = folder / "output"
        # With more arenas, memory that malloc keeps after an attempt's threads have ended would look like a leak.
        environment = {**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0", "MALLOC_ARENA_MAX": "1"}
        log = self.enter_context(self._log.open("w"))
        self.process = self.enter_context(
            jobs.started(jobs.write(folder, document), stdout=log, stderr=subprocess.STDOUT, env=environment)
        )
        self.push(self._add_output)

    def _add_output(self, _type, error, _traceback):
        if error:
            error.add_note(f"The job printed:\n{self.output()[-6000:]}")

    def _check_running(self):
        assert self.process.poll() is None, f"gradkeel run has exited with {self.process.returncode}"

    def output(self):
        return self._log.read_text()

    def sidecars(self):
        return sidecars_of(self.process)

    def finish(self):
        """Lets the run end, and returns its last step."""
        self.records.finish()
        return self.await_success()

    def await_success(self):
        assert self.process.wait(jobs.TIMEOUT) == 0
        return self.records.last_step()
