"""The exit program, against real sidecars. The tests take the place of the ranks and of the launchers."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gradkeel._snapshots import disk, exit_plan
from gradkeel._snapshots import exit as exit_program
from gradkeel._snapshots.memory import Answer, SidecarMemory
from gradkeel._snapshots.parts import DiskSettings, Part, Save
from support import jobs

SIZE = 100_000
NEVER = 10 * jobs.TIMEOUT


def save_at(step, run="0123abcd"):
    return Save(step, step, run)


def bytes_of(step, rank):
    return random.Random(f"{step} {rank}").randbytes(SIZE)


def part_of(step, rank, role="own", partner=-1, name="main", run="0123abcd"):
    return Part(name, save_at(step, run), rank, 4, SIZE, None, role, partner)


# The decisions


def test_each_checkpointer_has_its_turn_in_the_same_order_on_every_pod():
    parts = [part_of(1, 0, name="b"), part_of(2, 0, name="a"), part_of(1, 0, name="a")]
    assert exit_plan.by_checkpointer(parts) == [[parts[2], parts[1]], [parts[0]]]
    assert exit_plan.saves_of(parts) == [save_at(2), save_at(1)]


@pytest.mark.parametrize(
    ("parts", "steps"),
    [
        ([part_of(1, 0), part_of(1, 1), part_of(2, 0), part_of(2, 1)], {1, 2}),
        ([part_of(1, 0), part_of(1, 1), part_of(2, 0)], {1}),
        ([part_of(1, 0), part_of(2, 1, "copy")], {1}),
        ([part_of(1, 0), part_of(1, 1, "copy"), part_of(2, 0)], {1, 2}),
        ([part_of(1, 0), part_of(1, 1), part_of(2, 3, run="ffffffff")], {1, 2}),
    ],
    ids=["whole", "a-rank-was-killed", "only-the-partner-got-there", "a-copy-is-late", "other-ranks-after-a-resize"],
)
def test_a_save_that_one_of_the_pods_ranks_did_not_finish_is_not_worth_keeping(parts, steps):
    assert {part.save.step for part in exit_plan.worth_keeping(parts)} == steps


def test_partners_from_before_a_resize_are_not_asked():
    parts = [part_of(1, 0, partner=partner) for partner in (-1, 0, 1, 2, 2, 3)]
    assert exit_plan.likely_holders(parts, worker=1, workers=3) == [0, 2]


@pytest.mark.parametrize("workers", [1, 2, 17, 18, 19, 100, 2048])
def test_every_other_worker_is_asked_once_and_the_lowest_first(workers):
    for worker in {0, workers // 2, workers - 1}:
        rounds = exit_plan.rounds_of_asking(worker, workers)
        others = [each for each in range(workers) if each != worker]
        assert sorted(each for asked in rounds for each in asked) == others
        assert all(0 < len(asked) <= 16 for asked in rounds)
        assert not others or (rounds[0][:8] == others[:8] and max(rounds[0]) >= 0.8 * others[-1])


def test_parts_are_spread_over_the_pods_that_stay_and_the_oldest_go_first():
    receivers = [exit_plan.receivers_for(part_of(1, rank), {5, 0, 2}) for rank in range(4)]
    assert receivers == [[0, 2, 5], [2, 5, 0], [5, 0, 2], [0, 2, 5]]
    ordered = [part_of(1, 1), part_of(1, 0, "copy"), part_of(2, 1)]
    assert exit_plan.order_of_sending(reversed(ordered)) == ordered


def test_a_slow_disk_is_waited_for_longer_and_a_change_starts_the_wait_again():
    assert exit_plan.SECONDS_TO_TRUST_A_STAY < exit_plan.patience(0.01) < 10 < exit_plan.patience(10)
    progress = exit_plan.Progress({"a": 1}, 5)
    assert [progress.updated(sizes, 9).changed_at for sizes in ({"a": 1}, {"a": 2}, {})] == [5, 9, 9]


# Real sidecars


class Pods:
    """A job of one rank for each pod. A pod's partner is the next one."""

    def __init__(self, sockets, settings):
        self.sockets, self.settings, self.count = sockets, settings, len(sockets)
        self.sidecars = [SidecarMemory(each) for each in sockets]
        self.staying = set(range(self.count))

    def save(self, step, ranks=None, copied=True, name="main", keep=None):
        for rank in range(self.count) if ranks is None else ranks:
            sidecar, partner = self.sidecars[rank], (rank + 1) % self.count if copied else -1
            part = Part(name, save_at(step), rank, self.count, SIZE, self.settings, partner=partner)
            sidecar.begin(part, save_at(keep or step - 1))[:SIZE] = bytes_of(step, rank)
            sidecar.commit(part)
            assert sidecar.wait_for_copy(part, jobs.TIMEOUT)[0] == ("done" if copied else "none")

    def lose(self, *workers):
        """To the others, a pod that refuses is the same as one that does not answer."""
        for worker in workers:
            self.sidecars[worker].leave()
            self.staying.discard(worker)

    def exit(self, worker, job_goes_on=True, connection=SidecarMemory):
        self.staying.discard(worker)
        return exit_program.run(lambda: connection(self.sockets[worker]), job_goes_on)

    def exit_together(self, workers, **options):
        self.lose(*workers)
        with ThreadPoolExecutor(self.count) as threads:
            return all(list(threads.map(lambda worker: self.exit(worker, **options), workers)))

    def start_program(self, worker, *arguments):
        self.staying.discard(worker)
        command = [sys.executable, "-m", "gradkeel._snapshots", *arguments]
        environment = {**os.environ, "GRADKEEL_SOCKET": self.sockets[worker]}
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def on_disk(self):
        """The complete steps, newest first."""
        saves = disk.list_saves(self.settings.path)
        for stored in saves:
            assert [stored.open(rank)[:] for rank in range(stored.ranks)] == [
                bytes_of(stored.save.step, rank) for rank in range(self.count)
            ]
        return [stored.save.step for stored in saves]

    def held(self):
        """(step, rank) for each part in a pod that stays."""
        found = []
        for sidecar in (self.sidecars[worker] for worker in self.staying):
            for part in sidecar.parts():
                assert sidecar.open(part)[:SIZE] == bytes_of(part.save.step, part.rank)
                found.append((part.save.step, part.rank))
        return sorted(found)

    def in_memory(self):
        """The steps that are whole in the pods that stay, newest first."""
        held = set(self.held())
        steps = sorted({step for step, _ in held}, reverse=True)
        return [step for step in steps if all((step, rank) in held for rank in range(self.count))]

    def folders(self):
        return sorted(Save.parse(each.name).step for each in Path(self.settings.path).glob("step-*"))


@pytest.fixture
def start_pods(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(count, path=True):
            command = jobs.shell('echo "socket $RANK $GRADKEEL_SOCKET"; exec sleep 1000')
            document = jobs.job(command, ranks=[1] * count, restartStrategy="InPlace")
            process = stack.enter_context(jobs.started(jobs.write(tmp_path, document), stderr=subprocess.DEVNULL))
            sockets = dict(process.stdout.readline().split()[-2:] for _ in range(count))
            settings = DiskSettings(str(tmp_path / "saves"), 2, "ours") if path else None
            if path:
                disk.Claim(settings, "this job").release()
            pods = Pods([sockets[str(rank)] for rank in range(count)], settings)
            for each in pods.sidecars:
                stack.callback(each.close)
            pods.save(1)
            pods.save(2)
            return pods

        yield start


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """How long a pod waits decides only how much is written twice, and never what survives."""
    monkeypatch.setattr(exit_plan, "SECONDS_TO_TRUST_A_STAY", 0.1)
    monkeypatch.setattr(exit_plan, "_SHORTEST_PATIENCE", 0.15)


@pytest.fixture
def files_written(monkeypatch):
    """The name of each part's file, as often as it has been begun."""
    names, real_open = [], os.open

    def recording_open(path, flags, *rest, **options):
        if flags & os.O_CREAT and ".safetensors." in str(path):
            names.append((Save.parse(Path(path).parent.name).step, int(Path(path).name[5:10])))
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", recording_open)
    return names


def test_the_program_writes_the_newest_save_says_so_and_has_nothing_to_do_the_second_time(start_pods):
    pods = start_pods(2)
    first, second = (jobs.finish(each) for each in [pods.start_program(worker) for worker in range(2)])
    assert (first.returncode, second.returncode, pods.on_disk()[0]) == (0, 0, 2)
    folder = f"{pods.settings.path}/{save_at(2)}"
    assert any(
        f"gradkeel: wrote {what} to {folder}; " in first.stderr + second.stderr
        for what in ("1 of the 2 parts of step 2 (97.7 KiB)", "2 of the 2 parts of step 2 (195.3 KiB)")
    )
    again = jobs.finish(pods.start_program(0, "--job-goes-on"))
    assert (again.returncode, again.stderr) == (0, "")


def test_the_program_outlasts_the_signals_that_end_a_job(start_pods):
    pods = start_pods(2)
    pods.lose(1)
    program = pods.start_program(0)
    jobs.wait_for(pods.folders, "the first write")  # it then waits for the lost pod
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        program.send_signal(number)
    assert (jobs.finish(program).returncode, pods.on_disk()) == (0, [2])


def test_the_program_names_a_failure_and_exits_with_1(start_pods):
    pods = start_pods(2)
    disk.Claim(pods.settings._replace(owner="theirs"), "a later job").release()
    result = jobs.finish(pods.start_program(0))
    assert (result.returncode, pods.folders()) == (1, [])
    assert result.stderr.startswith(f"gradkeel: {pods.settings.path} is in use by another job or Checkpointer (a later")
    assert len(result.stderr.splitlines()) == 1


def test_the_program_names_a_missing_sidecar_and_imports_no_pytorch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "gradkeel._snapshots"]
    environment = {**os.environ, "GRADKEEL_SOCKET": str(tmp_path / "none")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    *imports, error = result.stderr.splitlines()
    assert result.returncode == 1
    assert error.startswith(f"gradkeel: cannot reach the sidecar's snapshots at {tmp_path}/none: ")
    modules = {line.split()[-1] for line in imports}
    assert "gradkeel._snapshots.disk" in modules
    assert not modules & {"torch", "numpy"}
    assert subprocess.run([*command, "--other"], env=environment, capture_output=True).returncode == 2


@pytest.mark.parametrize("job_goes_on", [False, True], ids=["the-job-has-ended", "a-suspension"])
def test_pods_that_all_leave_write_each_part_of_one_save_once(
    start_pods, monkeypatch, files_written, capsys, job_goes_on
):
    monkeypatch.setattr(exit_plan, "_SHORTEST_PATIENCE", NEVER)
    pods = start_pods(4)
    assert pods.exit_together(range(4), job_goes_on=job_goes_on)
    assert pods.on_disk() == [2]
    assert sorted(files_written) == [(2, rank) for rank in range(4)]
    assert [line.split(" to ")[0] for line in capsys.readouterr().err.splitlines()] == [
        "gradkeel: wrote 1 of the 4 parts of step 2 (97.7 KiB)"
    ] * 4


def test_a_partner_that_stays_takes_over_and_the_disk_is_left_alone(start_pods, capsys):
    pods = start_pods(3)
    assert pods.exit(1)
    assert (pods.folders(), pods.in_memory()) == ([], [2, 1])
    assert {part.role for part in pods.sidecars[2].parts() if part.rank == 1} == {"handed_over"}
    assert 0 not in {part.rank for part in pods.sidecars[2].parts()}  # worker 0 still has its own
    assert (
        capsys.readouterr().err == "gradkeel: handed this pod's parts of steps 1 and 2 (195.3 KiB) over to worker 2\n"
    )


def test_a_part_whose_copy_had_not_arrived_is_sent(start_pods):
    pods = start_pods(2)
    pods.save(3, copied=False)
    assert pods.exit(0)
    assert (pods.folders(), pods.in_memory()) == ([], [3, 2])


def test_a_partner_that_leaves_during_the_wait_is_not_relied_on(start_pods, monkeypatch, files_written):
    monkeypatch.setattr(exit_plan, "SECONDS_TO_TRUST_A_STAY", NEVER)
    monkeypatch.setattr(exit_plan, "_SHORTEST_PATIENCE", NEVER)
    pods = start_pods(2)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(pods.exit, 0)
        jobs.wait_for(lambda: "handed_over" in {part.role for part in pods.sidecars[1].parts()}, "the first offer")
        assert pods.exit(1)
        assert first.result()
    assert (pods.on_disk(), sorted(files_written)) == ([2], [(2, 0), (2, 1)])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 1, 3)])
def test_pods_that_leave_one_after_another_pass_everything_on_and_the_last_writes_it(start_pods, order):
    pods = start_pods(4)
    for worker in order[:-1]:
        assert pods.exit(worker)
        assert [*pods.on_disk(), *pods.in_memory()][0] == 2
    assert pods.exit(order[-1])
    assert pods.on_disk() == [2]


def test_a_lost_pods_parts_are_written_from_its_partners_copies(start_pods):
    pods = start_pods(3)
    pods.lose(0)
    assert pods.exit_together([1, 2], job_goes_on=False)
    assert pods.on_disk()[0] == 2


def test_a_lost_pods_parts_are_passed_on_when_its_partner_leaves_too(start_pods):
    pods = start_pods(3)
    pods.lose(0)
    assert pods.exit(1)
    assert (pods.folders(), pods.in_memory()) == ([], [2, 1])


def test_the_save_before_is_written_if_some_pod_did_not_finish_the_newest(start_pods, files_written):
    pods = start_pods(3)
    pods.save(3, ranks=[0, 1])
    assert pods.exit_together(range(3), job_goes_on=False)
    assert pods.on_disk() == [2]
    assert (3, 0) in files_written


def test_a_copy_is_not_written_while_another_process_is_writing_that_part(start_pods, monkeypatch, files_written):
    pods = start_pods(2)
    temporary = Path(pods.settings.path, str(save_at(2)), "rank-00001.safetensors.0123456789abcdef.tmp")
    real_progress_of, looks = disk.progress_of, []

    def growing_for_five_looks(*arguments):
        if len(looks) < 5:
            with temporary.open("ab") as file:
                file.write(b"more")
        looks.append(list(files_written))
        time.sleep(0.1)  # so that five looks take longer than its patience
        return real_progress_of(*arguments)

    monkeypatch.setattr(disk, "progress_of", growing_for_five_looks)
    assert pods.exit(0, job_goes_on=False)
    assert looks[:6] == [[(2, 0)]] * 6
    assert (pods.on_disk(), temporary.exists()) == ([2], False)


def test_a_part_whose_memory_is_taken_during_the_write_does_not_reach_the_disk(start_pods, monkeypatch):
    pods = start_pods(2)
    real_write, once = os.write, threading.Lock()

    def write_while_a_rank_begins_a_save(descriptor, data):
        if f"{save_at(2)}/rank-00001" in os.readlink(f"/proc/self/fd/{descriptor}") and once.acquire(blocking=False):
            pods.save(3, ranks=[0], copied=False, keep=1)
        return real_write(descriptor, data)

    monkeypatch.setattr(os, "write", write_while_a_rank_begins_a_save)
    assert pods.exit(0, job_goes_on=False)
    assert (once.locked(), pods.on_disk()) == (True, [1])


def test_a_copy_that_displaces_a_save_just_after_the_first_list_does_no_harm(start_pods):
    pods = start_pods(2)
    once = threading.Lock()

    class WithALateCopy(SidecarMemory):
        def parts(self):
            parts = sorted(super().parts(), reverse=True)
            if once.acquire(blocking=False):
                pods.save(3, ranks=[1], keep=1)
            return parts

    assert pods.exit(0, job_goes_on=False, connection=WithALateCopy)
    assert pods.on_disk() == [1]


@pytest.mark.parametrize("path", [True, False], ids=["with-a-path", "without"])
def test_a_scale_down_by_more_than_half_loses_nothing(start_pods, path):
    pods = start_pods(6, path)
    assert pods.exit_together(range(2, 6))
    assert pods.in_memory() == [2, 1]
    assert min(len(pods.sidecars[worker].parts()) for worker in range(2)) > 4  # both have taken some


def test_a_disk_that_fails_does_not_keep_the_parts_from_a_pod_that_stays(start_pods, capsys):
    pods = start_pods(3)
    pods.lose(2)
    shutil.rmtree(pods.settings.path)
    assert not pods.exit(1)
    assert pods.in_memory() == [2, 1]
    error, handed_over = capsys.readouterr().err.splitlines()
    assert error.startswith(f"gradkeel: cannot keep checkpoints in {pods.settings.path}")
    assert handed_over.endswith("over to worker 0")


def test_a_hand_over_that_fails_does_not_keep_the_parts_from_the_disk(start_pods, capsys):
    class WithFewerWorkersByNow(SidecarMemory):
        def hand_over(self, part, worker, send):
            return super().hand_over(part, worker + 2, send)

    pods = start_pods(2)
    assert not pods.exit(0, connection=WithFewerWorkersByNow)
    assert pods.on_disk() == [2]
    assert capsys.readouterr().err.startswith("gradkeel: a part can be handed only to another worker")


class WithNoRoomElsewhere(SidecarMemory):
    def hand_over(self, part, worker, send):
        answer = super().hand_over(part, worker, False)
        return Answer(False, True, "it lacks 3 MiB") if send and answer.staying and not answer.kept else answer


def test_state_that_a_scale_down_is_about_to_lose_is_announced(start_pods, capsys):
    pods = start_pods(3, path=False)
    pods.lose(2)
    assert not pods.exit(1, connection=WithNoRoomElsewhere)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("gradkeel: ERROR: TRAINING STATE IS ABOUT TO BE LOST. ")
    assert "parts of steps 1 and 2 (195.3 KiB) that no pod that stays has taken (it lacks 3 MiB)" in line


@pytest.mark.parametrize("job_goes_on", [False, True])
def test_nothing_is_said_when_all_pods_leave_and_there_is_no_path(start_pods, capsys, job_goes_on):
    assert start_pods(3, path=False).exit_together(range(3), job_goes_on=job_goes_on)
    assert capsys.readouterr().err == ""


def test_every_checkpointer_of_a_pod_is_written_to_its_own_folder(start_pods, tmp_path):
    pods = start_pods(2)
    first, pods.settings = pods.settings, DiskSettings(str(tmp_path / "second"), 2, "second")
    disk.Claim(pods.settings, "this job").release()
    pods.save(7, name="second")
    assert pods.exit_together(range(2), job_goes_on=False)
    assert pods.on_disk() == [7]
    pods.settings = first
    assert pods.on_disk()[0] == 2


def test_parts_from_before_a_resize_are_kept_until_a_save_at_the_new_size_is_whole(start_pods):
    pods = start_pods(2)
    grown = Part("main", save_at(3, "ffffffff"), 0, 3, SIZE, pods.settings)
    pods.sidecars[0].begin(grown, save_at(2))
    pods.sidecars[0].commit(grown)
    assert pods.exit_together(range(2))
    assert pods.on_disk() == [2]


@pytest.mark.parametrize("seed", range(8))
def test_the_newest_whole_save_survives_whichever_pods_leave_and_whenever(start_pods, seed):
    generator = random.Random(seed)
    pods = start_pods(5)
    finished = generator.sample(range(5), generator.choice([2, 4, 5, 5]))
    pods.save(3, ranks=finished)
    pods.lose(*generator.sample(range(5), generator.choice([0, 1])))
    leaving = generator.sample(sorted(pods.staying), generator.choice([len(pods.staying), generator.randint(1, 4)]))
    delays = {worker: generator.choice([0, generator.uniform(0, 0.6)]) for worker in leaving}

    def leave_after_its_delay(worker):
        time.sleep(delays[worker])
        return pods.exit(worker)

    with ThreadPoolExecutor(5) as threads:
        assert all(list(threads.map(leave_after_its_delay, leaving)))
    assert max([*pods.on_disk(), *pods.in_memory()]) == (3 if len(finished) == 5 else 2), delays
