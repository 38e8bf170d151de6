"""When the launcher and `gradkeel run` start the exit program, and how long they wait for it.

A shell script stands in for the interpreter. The sidecars are real, and so are the pods' launchers.
"""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from support.jobs import DIST, TIMEOUT, finish, job, run, shell, started, wait_for, worker_config, write
from support.process_tree import descendants_named, sidecars_of

NO_BACKOFF = {**os.environ, "GRADKEEL_BACKOFF_SECONDS": "0"}
STRATEGIES = pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
LOST = "gradkeel: warning: the last save may be lost: "
HELLO = """
import json, os, socket
with socket.socket(socket.AF_UNIX) as sidecar:
    sidecar.connect(os.environ["GRADKEEL_SOCKET"] + ".snapshots")
    sidecar.sendall(b'{"op": "hello"}\\n')
    print("worker", json.loads(sidecar.makefile().readline())["worker"], end=" ")
"""


class StandIn:
    """The interpreter. It asks its sidecar which worker it is, shows its arguments, and waits while it is held."""

    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "an interpreter"
        (folder / "hello.py").write_text(HELLO)
        self.ends_with("true")
        # What a Checkpointer does. Each rank also leaves a daemon behind.
        self.announce = (
            f'printf %s "{self.path}" > $GRADKEEL_SOCKET.$RANK; mv $GRADKEEL_SOCKET.$RANK $GRADKEEL_SOCKET.python; '
            f"setsid sleep 999 > /dev/null 2>&1 & echo $! >> {folder}/daemons; echo ready"
        )

    def ends_with(self, command):
        self.path.write_text(
            f'#!/bin/sh\necho $$ >> {self.folder}/started\n{sys.executable} -S {self.folder}/hello.py\necho "$@"\n'
            f"while test -e {self.folder}/held; do sleep 0.05; done\n{command}\n"
        )
        self.path.chmod(0o755)

    def hold(self):
        (self.folder / "held").touch()

    def release(self):
        (self.folder / "held").unlink()

    def pids(self, name="started"):
        path = self.folder / name
        return [int(word) for word in path.read_text().split()] if path.exists() else []

    def await_start(self, count=1):
        wait_for(lambda: len(self.pids()) == count, "the exit programs")

    def job(self, script, ranks=(1, 1), **spec):
        # A rank that ends first has the others stopped, so it waits until all have made their Checkpointer.
        meet = f"until test $(wc -l < {self.folder}/daemons) -ge {len(ranks)}; do sleep 0.05; done"
        command = shell(f"{self.announce}; {meet}; {script}".replace("$", "$$"))
        return write(self.folder, job(command, ranks, **spec))


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path)


def read_until(stream, text, times=1):
    for _ in range(times):
        assert any(text in line for line in stream), f"the output has ended without {text}"


def shown(result):
    return sorted(re.findall(r"^\[exit program.*", result.stdout, re.M))


def lines_of(*workers):
    return [f"[exit program {worker}] worker {worker} -m gradkeel._snapshots" for worker in workers]


@STRATEGIES
@pytest.mark.parametrize(
    ("script", "spec", "code"),
    [
        ("true", {}, 0),
        ("exit 7", {"launch": "perPod"}, 7),
        ("true", {"aggregation": {"mode": "none"}}, 0),
        ("exec sleep 999", {}, 128 + signal.SIGTERM),
    ],
    ids=["success", "failure", "no aggregation", "signal"],
)
def test_each_workers_runs_side_by_side_after_the_ranks_and_with_its_sidecar(stand_in, strategy, script, spec, code):
    stand_in.hold()
    with started(stand_in.job(script, restartStrategy=strategy, **spec)) as process:
        if "sleep" in script:
            wait_for(lambda: len(stand_in.pids("daemons")) == 2, "the ranks")
            process.terminate()
        stand_in.await_start(2)
        assert not any(psutil.pid_exists(pid) for pid in stand_in.pids("daemons"))
        stand_in.release()
        result = finish(process)
    assert (result.returncode, shown(result)) == (code, lines_of(0, 1)), result.stderr
    assert LOST not in result.stderr


@STRATEGIES
def test_it_runs_at_the_deadline(stand_in, strategy):
    result = run(stand_in.job("exec sleep 999", [1], restartStrategy=strategy, activeDeadlineSeconds=4))
    assert (result.returncode, shown(result)) == (1, lines_of(0))
    assert "activeDeadlineSeconds" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("strategy", "times"), [("Recreate", 3), ("InPlace", 1)])
def test_it_runs_whenever_the_sidecars_are_about_to_stop(stand_in, strategy, times):
    result = run(stand_in.job("exit 3", [1], restartStrategy=strategy, backoffLimit=2), env=NO_BACKOFF)
    assert (result.returncode, shown(result)) == (3, lines_of(0) * times)


def test_it_has_the_jobs_variables_and_folder_and_not_the_secret(stand_in, tmp_path):
    stand_in.ends_with('echo "$PWD $PYTHONPATH secret=$GRADKEEL_SECRET"')
    trainer = {"workingDir": str(tmp_path), "env": [{"name": "PYTHONPATH", "value": "/own"}]}
    result = run(stand_in.job("true", [1], trainer=trainer), env={**os.environ, "GRADKEEL_SECRET": "s" * 16})
    assert f"[exit program 0] {tmp_path} {DIST.resolve()}/python:/own secret=" in shown(result)


def test_the_standbys_have_ended_before_it_starts(stand_in, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text("import os, sys, time, psutil\nos.system(sys.argv[1])\ntime.sleep(999)\n")
    stand_in.hold()
    with started("--cpu-ranks", 1, "--max-restarts", 1, "--", sys.executable, script, stand_in.announce) as process:

        def standbys():
            with contextlib.suppress(psutil.NoSuchProcess):
                return descendants_named(process, lambda name: name == "standby")

        before = wait_for(standbys, "a standby")
        wait_for(lambda: stand_in.pids("daemons"), "the rank")
        process.terminate()
        stand_in.await_start()
        assert not any(each.is_running() for each in before)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("fails", "exited with code 5"),
        ("is missing", 'was not started: cannot run ".*an interpreter": No such file'),
        ("is not named", r"was not started: .*\.python does not hold the path of an interpreter"),
    ],
)
def test_a_failure_gets_a_line_and_leaves_the_exit_code_alone(stand_in, fault, words):
    stand_in.ends_with("exit 5")
    if fault == "is missing":
        stand_in.path.unlink()
    result = run(stand_in.job(": > $GRADKEEL_SOCKET.python" if fault == "is not named" else "true", [1]))
    assert result.returncode == 0
    assert re.search(f"^{LOST}exit program 0 {words}", result.stderr, re.M), result.stderr


@pytest.mark.parametrize(
    ("fault", "words"), [(signal.SIGKILL, "cannot be reached"), (signal.SIGSTOP, "has not answered for 10 s")]
)
def test_a_worker_without_its_sidecar_is_passed_over(stand_in, fault, words):
    with started(stand_in.job("exec sleep 999", restartStrategy="InPlace")) as process:
        wait_for(lambda: len(stand_in.pids("daemons")) == 2, "the ranks")
        sidecars = sidecars_of(process)
        next(each for each in sidecars if worker_config(each).get("worker") == 1).send_signal(fault)
        if fault == signal.SIGSTOP:
            process.terminate()
        result = finish(process)
    assert shown(result) == lines_of(0)
    assert f"{LOST}exit program 1 was not started: its sidecar {words}" in result.stderr


def test_a_long_wait_is_explained_and_only_the_second_ctrl_c_ends_it(stand_in):
    stand_in.hold()
    with started(stand_in.job("true", [1], pod={"terminationGracePeriodSeconds": 600})) as process:
        read_until(process.stderr, "waiting for the last checkpoint to be written, for at most another 1")
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, "for at most another")
        assert psutil.pid_exists(*stand_in.pids())
        process.send_signal(signal.SIGINT)
        result = finish(process)
    assert result.returncode == 0
    assert f"{LOST}exit program 0 was stopped by signal 2" in result.stderr
    assert not psutil.pid_exists(*stand_in.pids())


def test_after_a_signal_it_has_a_grace_period_of_its_own(stand_in):
    stand_in.hold()
    script = "trap '' TERM; echo deaf; sleep 999"
    with started(stand_in.job(script, [1], pod={"terminationGracePeriodSeconds": 3})) as process:
        read_until(process.stdout, "deaf")
        process.terminate()
        result = finish(process)
    assert "rank 0 did not stop when asked, and was killed" in result.stderr
    assert len(stand_in.pids()) == 1
    assert f"{LOST}exit program 0 was stopped after the grace period of 3 s" in result.stderr


def test_a_run_that_is_killed_outright_starts_none(stand_in):
    with started(stand_in.job("exec sleep 999", [1])) as process:
        read_until(process.stdout, "ready")
        process.kill()
        finish(process)
    assert not stand_in.pids()


@contextlib.contextmanager
def reserved_port():
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@STRATEGIES
def test_another_machine_hears_of_a_signal_while_it_runs(stand_in, tmp_path, strategy):
    stand_in.hold()
    path = stand_in.job("exec sleep 999", restartStrategy=strategy)
    environment = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    with reserved_port() as port, contextlib.ExitStack() as stack:
        machines = [
            stack.enter_context(started(path, "--worker", worker, "--master", f"127.0.0.1:{port}", env=environment))
            for worker in range(2)
        ]
        wait_for(lambda: len(stand_in.pids("daemons")) == 2, "the ranks")
        machines[1].terminate()
        stand_in.await_start(2)
        stand_in.release()
        assert [shown(finish(each)) for each in machines] == [lines_of(0), lines_of(1)]


@STRATEGIES
def test_under_slurm_the_sidecars_outlive_a_signal_to_every_process(stand_in, tmp_path, strategy):
    path = stand_in.job("exec sleep 999", restartStrategy=strategy)
    with reserved_port() as port, contextlib.ExitStack() as stack:
        step = {
            "SLURM_JOB_ID": "7",
            "SLURM_STEP_ID": "0",
            "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_STEP_RESV_PORTS": str(port),
            "XDG_CONFIG_HOME": str(tmp_path),
        }
        tasks = [stack.enter_context(started(path, env={**os.environ, **step, "SLURM_PROCID": task})) for task in "01"]
        wait_for(lambda: len(stand_in.pids("daemons")) == 2, "the ranks")
        for each in [*(child for task in tasks for child in psutil.Process(task.pid).children(True)), *tasks]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.terminate()
        assert [shown(finish(each)) for each in tasks] == [lines_of(0), lines_of(1)]


@pytest.fixture
def pod(tmp_path):
    """Starts the launcher of a job's only pod, and its sidecar beside it or within it."""
    with reserved_port() as port, contextlib.ExitStack() as stack:

        def start(command):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(
                subprocess.Popen(command, env={**os.environ, "GRADKEEL_SECRET": "secret"}, **options)
            )
            stack.callback(process.kill)
            return process

        def launch(script, strategy, container):
            counts = {"failures": 0, "byCause": {}}
            members = {"version": 1, "members": [["pod", "127.0.0.1", port, 1]], "masterPort": 29500, "nextAttempt": 0}
            config = {
                "ranks": "1",
                "job": "job",
                "jobId": "1",
                "node": "node",
                "pod": "pod",
                "master": "127.0.0.1:29500",
                "peers": f"127.0.0.1:{port}",
                "metricsHost": "127.0.0.1",
                "socket": str(tmp_path / "socket"),
                "terminationLog": str(write(tmp_path, None, "log")),
            }
            if strategy == "InPlace":
                listed = write(tmp_path, {**members, "bySidecars": counts, "byOperator": counts}, "members")
                config |= {
                    "restartStrategy": strategy,
                    "member": "pod",
                    "membersFile": str(listed),
                    "replaceable": True,
                }
            flags = ["--config", json.dumps(config)]
            if container == "own":
                start(["gradkeel-sidecar", "serve", *flags])
            else:
                flags.append("--with-sidecar")
            return start(["gradkeel-launcher", *flags, "--", *shell(script)])

        yield launch


@pytest.mark.parametrize("container", ["own", "trainer"])
@STRATEGIES
@pytest.mark.parametrize("is_deleted", [False, True], ids=["failed", "deleted"])
def test_a_pod_leaves_its_message_first_and_says_whether_the_job_goes_on(
    pod, stand_in, tmp_path, container, strategy, is_deleted
):
    stand_in.hold()
    launcher = pod(f"{stand_in.announce}; {'exec sleep 999' if is_deleted else 'exit 7'}", strategy, container)
    if is_deleted:
        wait_for(lambda: stand_in.pids("daemons"), "the rank")
        launcher.terminate()
    stand_in.await_start()
    message = (tmp_path / "log").read_text()
    assert ("stopped by signal 15" if is_deleted else "rank 0 exited with code 7") in message
    assert ('"exitProgram":true' in message) == (strategy == "InPlace")
    stand_in.release()
    result = finish(launcher)
    flag = " --job-goes-on" if is_deleted and strategy == "InPlace" else ""
    assert shown(result) == [f"[exit program] worker 0 -m gradkeel._snapshots{flag}"]
    assert result.returncode == (128 + signal.SIGTERM if is_deleted else 7)


def test_a_pod_without_a_checkpointer_has_none(pod, tmp_path):
    result = finish(pod("true", "InPlace", "trainer"))
    assert result.returncode == 0
    assert "exit program" not in result.stdout + result.stderr
    assert "exitProgram" not in (tmp_path / "log").read_text()


def test_a_pod_refuses_hand_overs_from_its_signal_on_while_its_ranks_still_run(pod, tmp_path):
    launcher = pod("trap '' TERM; echo deaf $$; exec sleep 999", "InPlace", "trainer")
    rank = int(next(line for line in launcher.stdout if "deaf" in line).split()[-1])
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(TIMEOUT)
        listener.bind(str(tmp_path / "listener"))
        listener.listen()
        (tmp_path / "listener").replace(tmp_path / "socket.snapshots")
        launcher.terminate()
        with listener.accept()[0] as client:
            assert json.loads(client.recv(4096)) == {"op": "leave"}
    assert psutil.Process(rank).status() != psutil.STATUS_ZOMBIE
