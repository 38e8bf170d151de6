"""`gradkeel run` and the launcher, with real processes."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from support import jobs
from support.bad_jobs import BAD_JOBS
from support.jobs import C_RANK, finish, job, run, shell, started, succeeded, wait_for, write
from support.process_tree import sidecars_of


def ranks(count, script):
    return ["--cpu-ranks", count, "--", *shell(script)]


def descendants_once_ready(process, count):
    """All its descendants, once so many ranks have printed a line."""
    for _ in range(count):
        assert process.stdout.readline()
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [each for each in processes if lives(each)]


def test_workers_of_different_sizes_get_their_ranks_and_one_master(tmp_path):
    script = (
        "echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $GRADKEEL_ATTEMPT $MASTER_ADDR:$MASTER_PORT"
    )
    lines = succeeded(run(write(tmp_path, job(shell(script)))))
    master = lines[0].split()[-1]
    assert master.startswith("127.0.0.1:")
    assert lines == [
        f"[rank 0] 0 0 3 1 0 0 {master}",
        f"[rank 1] 1 0 3 2 1 0 {master}",
        f"[rank 2] 2 1 3 2 1 0 {master}",
    ]


def test_a_job_file_gives_command_variables_and_folder(tmp_path):
    trainer = {
        "args": ["echo $0 $NAME $PWD", "$(NAME)!"],
        "env": [{"name": "NAME", "value": "x"}],
        "workingDir": str(tmp_path),
    }
    document = job(["sh", "-c"], [1], trainer=trainer, pod={"volumes": [{"name": "data"}]})
    result = run("-", stdin=write(tmp_path, document).read_text())
    assert succeeded(result) == [f"[rank 0] x! x {tmp_path}"]
    assert "warning: spec.template.spec.volumes needs a cluster" in result.stderr


def test_a_bare_command_reaches_the_ranks_as_it_was_typed():
    words = ["$(HOME)", "$$", "\udcff"]
    code = "import sys; print(ascii(sys.argv[1:]))"
    assert succeeded(run("--cpu-ranks", 1, "--", sys.executable, "-c", code, *words)) == [f"[rank 0] {words!a}"]


@pytest.mark.parametrize("name", ['"\\é', "\udcff"])
def test_a_temporary_folder_may_have_any_name(name):
    with tempfile.TemporaryDirectory(suffix=name, dir="/tmp") as folder:
        assert len(succeeded(run("--cpu-ranks", 3, "--", C_RANK, env={**os.environ, "TMPDIR": folder}))) == 3


def test_the_longest_timeouts_are_accepted():
    succeeded(run("--hang-timeout", 2**31 - 1, "--start-timeout", 2**31 - 1, *ranks(1, "true")))


PINNED = {"policy": "pinned", "ranks": [0]}


@pytest.mark.parametrize(
    ("spec", "flags", "warning"),
    [
        (None, "--cpu-ranks 2 --policy pinned --ranks 0 --exclude 1 -- true", "warning: --exclude: has no effect"),
        ({"aggregation": {"placement": PINNED}}, "--exclude 1", "warning: --exclude: has no effect"),
        ({"aggregation": {"placement": {"exclude": [1]}}}, "--policy pinned --ranks 0", "placement.exclude: has no"),
        ({"gpuVisibility": "own"}, "--start-timeout 99", "line 1: spec.gpuVisibility: own has no effect"),
        (None, "--cpu-ranks 1 --no-standby -- true", "warning: --no-standby has no effect without --max-restarts"),
        ({"masterPort": 1234}, "", "warning: spec.masterPort has no effect here"),
    ],
)
def test_a_flag_or_a_field_that_does_nothing_gets_one_warning(tmp_path, spec, flags, warning):
    file = [write(tmp_path, job(["true"], [2], **spec))] if spec else []
    result = run(*file, *flags.split())
    succeeded(result)
    assert warning in result.stderr
    assert result.stderr.count("warning") == 1


def test_a_c_program_can_be_a_rank_even_twice_in_a_row(tmp_path):
    lines = succeeded(run(write(tmp_path, job(shell(f"{C_RANK} && {C_RANK}")))))
    assert lines == [f"[rank {rank}] sum 3 6" for rank in range(3) for _ in range(2)]


def test_a_rank_outside_gradkeel_is_told_how_to_start():
    result = subprocess.run([C_RANK], capture_output=True, text=True)
    assert "gradkeel run --cpu-ranks" in result.stderr


def test_runs_share_a_machine():
    command = ["--cpu-ranks", 2, "--", sys.executable, "-c", jobs.ALL_REDUCE]
    with started(*command) as first, started(*command) as second:
        for process in (first, second):
            assert succeeded(finish(process)) == ["[rank 0] sum 3 of 2", "[rank 1] sum 3 of 2"]


def test_lines_are_whole_and_keep_their_stream():
    code = "import os\nr = os.environ['RANK'].encode()\n"
    code += "for _ in range(300):\n for p in (r * 3000, r * 3000, b'\\n'): os.write(1, p)"
    result = run(*ranks(3, f'{sys.executable} -c "{code}"; printf unfinished >&2'))
    assert succeeded(result) == [f"[rank {rank}] {str(rank) * 6000}" for rank in range(3) for _ in range(300)]
    assert "[rank 2] unfinished\n" in result.stderr


def test_a_progress_bar_draws_on_a_terminal_before_its_line_ends():
    ours, theirs = pty.openpty()
    with started(
        *ranks(1, r"test -t 1 && printf '\r10%%'; read go; printf '\r99%%\n'"), stdin=subprocess.PIPE, stdout=theirs
    ) as process:
        os.close(theirs)
        assert os.read(ours, 100) == b"\r[rank 0] 10%"
        assert finish(process, "go\n").returncode == 0
        assert os.read(ours, 100) == b"\r[rank 0] 99%\r\n"
    os.close(ours)


def test_a_reader_that_stalls_does_not_keep_signals_from_the_ranks():
    with started(*ranks(1, "yes")) as process:
        descendants = descendants_once_ready(process, 1)
        writer = next(each for each in descendants if each.name() in ("yes", "sh"))
        wait_for(lambda: writer.status() == psutil.STATUS_SLEEPING, "the pipes to fill")
        process.terminate()
        assert process.wait(jobs.TIMEOUT) == 128 + signal.SIGTERM


def test_a_reader_that_goes_ends_the_run():
    with started(*ranks(1, "yes")) as process:
        process.stdout.close()
        assert process.wait(jobs.TIMEOUT) == 128 + signal.SIGPIPE


def test_a_full_disk_is_reported_and_training_goes_on():
    with open("/dev/full", "w") as full:
        result = run(*ranks(1, "echo one; echo two; echo done >&2"), stdout=full)
    assert result.returncode == 0
    assert result.stderr.count("output is being lost: No space left on device") == 1
    assert "[rank 0] done" in result.stderr


def test_only_rank_0_reads_standard_input():
    assert succeeded(run(*ranks(2, 'echo "got $(cat)"'), stdin="text")) == ["[rank 0] got text", "[rank 1] got "]


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [("exit 7", 7, "rank 2 exited with code 7"), ("kill -9 $$$$", 137, "rank 2 was killed by signal 9")],
)
def test_the_first_failure_stops_every_worker_and_gives_the_exit_code(tmp_path, ending, code, message):
    result = run(write(tmp_path, job(shell(f"test $RANK = 2 && {ending}; exec sleep 999"))))
    assert result.returncode == code
    assert message in result.stderr.splitlines()[-1]


def test_a_rank_that_ignores_the_request_to_stop_is_killed(tmp_path):
    script = f"trap '' TERM; {C_RANK}; test $RANK = 0 && exit 3; sleep 999"
    assert run(write(tmp_path, job(shell(script), [2], pod={"terminationGracePeriodSeconds": 1}))).returncode == 3


def test_a_dead_sidecar_stops_the_run(tmp_path):
    with started(write(tmp_path, job(shell("echo up; exec sleep 999")))) as process:
        descendants = descendants_once_ready(process, 3)
        sidecars_of(process)[0].kill()
        result = finish(process)
    assert result.returncode == 1
    assert "sidecar" in result.stderr.splitlines()[-1]
    assert not alive(descendants)


@pytest.mark.parametrize("name", ["TERM", "INT", "USR1"])
def test_signals_reach_every_rank(name):
    with started(*ranks(2, f"trap 'echo saved; exit 0' {name}; echo up; while :; do sleep 0.1; done")) as process:
        descendants_once_ready(process, 2)
        process.send_signal(getattr(signal, f"SIG{name}"))
        assert succeeded(finish(process)) == ["[rank 0] saved", "[rank 1] saved"]


def test_a_rank_behind_a_shell_gets_its_time_to_save():
    inner = "trap 'sleep 0.5; echo saved; exit' TERM; echo up; while :; do sleep 0.1; done"
    with started(*ranks(1, f'sh -c "{inner}"; true')) as process:
        descendants_once_ready(process, 1)
        process.terminate()
        assert "saved" in finish(process).stdout


@pytest.mark.parametrize("ending", ["finishes", "is killed", "loses its supervisor"])
def test_nothing_outlives_a_run(tmp_path, ending):
    script = "setsid sh -c 'echo up; exec sleep 999' & dirname $GRADKEEL_SOCKET >folder; echo up; read go || true"
    with started(*ranks(1, script), stdin=subprocess.PIPE, cwd=tmp_path) as process:
        descendants = descendants_once_ready(process, 2)
        folder = (tmp_path / "folder").read_text().strip()
        assert os.stat(folder).st_mode & 0o777 == 0o700
        if ending == "finishes":
            process.stdin.close()
        else:
            (process if ending == "is killed" else psutil.Process(process.pid).children()[0]).kill()
        wait_for(lambda: not alive(descendants) and not os.path.exists(folder), "every process and file to go")


def test_a_run_on_one_machine_listens_on_loopback_alone(tmp_path):
    with started(write(tmp_path, job(shell("echo up; exec sleep 999"), [1, 1]))) as process:
        sockets = [each for member in descendants_once_ready(process, 2) for each in member.net_connections()]
        listening = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    assert [address.ip for address in listening] == ["127.0.0.1"] * 4  # each sidecar's peers and metrics


def test_per_pod_runs_torchrun_across_workers(tmp_path):
    (tmp_path / "train.py").write_text(jobs.ALL_REDUCE)
    lines = succeeded(run(write(tmp_path, job(["torchrun", str(tmp_path / "train.py")], launch="perPod"))))
    # torchrun's ranks share one pipe, where their lines may mix.
    assert "".join(lines).count("6") == 3
    assert {line[:10] for line in lines} == {"[worker 0]", "[worker 1]"}


@pytest.mark.parametrize("script", ["torchrun train.py", "cd . && accelerate launch train.py", "sh hidden.sh"])
def test_a_launcher_under_per_rank_fails_with_the_remedy(tmp_path, script):
    (tmp_path / "hidden.sh").write_text("torchrun --standalone --no-python sleep 999")
    result = run(*ranks(2, script), cwd=tmp_path)
    assert result.returncode == 2
    assert "starts ranks of its own" in result.stderr
    assert "run the script directly" in result.stderr


def test_a_hidden_launcher_that_would_leave_each_worker_alone_fails(tmp_path):
    (tmp_path / "deepspeed").write_text("import time; time.sleep(999)")
    (tmp_path / "hidden.sh").write_text("python deepspeed train.py")
    result = run(write(tmp_path, job(["sh", "hidden.sh"], launch="perPod")), cwd=tmp_path)
    assert result.returncode == 2
    assert "each worker would train alone" in result.stderr


def test_a_script_that_sets_its_own_world_size_is_told_so():
    code = jobs.ALL_REDUCE.replace('"gradkeel")', '"gradkeel", rank=0, world_size=1, store=dist.HashStore())')
    result = run("--cpu-ranks", 2, "--", sys.executable, "-c", code)
    assert result.returncode == 1
    assert "Leave rank and world_size to gradkeel" in result.stderr


def test_a_script_may_end_with_work_in_flight_and_keep_its_exit_code():
    code = jobs.ALL_REDUCE + (
        "import sys, time\n"
        "if dist.get_rank() == 1: time.sleep(999)\n"
        "dist.all_reduce(torch.ones(10**7), async_op=True).get_future()\n"
        "sys.exit(5)"
    )
    assert run("--cpu-ranks", 2, "--", sys.executable, "-c", code).returncode == 5


@pytest.mark.parametrize(("document", "path", "remedy"), BAD_JOBS)
def test_a_bad_job_is_refused_with_its_path_and_remedy(tmp_path, document, path, remedy):
    result = run(write(tmp_path, document))
    assert result.returncode == 2
    assert f"{path}: " in result.stderr
    assert remedy in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a job file"),
        ("--cpu-ranks 0 -- true", "--cpu-ranks: must be a whole number from 1 to 256, not 0"),
        ("--cpu-ranks -1 -- true", "--cpu-ranks: must be a whole number from 1 to 256, not -1"),
        ("-- true", "--cpu-ranks: is missing"),
        ("--cpu-ranks 2 python train.py", "after --"),
        ("--cpu-ranks 1 --launch often -- true", "--launch: must be perRank or perPod"),
        ("--cpu-ranks 1 -- no-such-program", 'cannot run "no-such-program"'),
        ("missing.yaml", "cannot read missing.yaml"),
        ("--cpu-ranks 1 --worker 0 --master localhost -- true", "--worker: needs a job file"),
        ("--cpu-ranks 1 --aggregation none --hang-timeout 1 -- true", "--hang-timeout needs the aggregation sidecar"),
        ("--gpus 0 --aggregation none --no-watch --hang-timeout 1 -- true", "or GPU ranks that are watched"),
        ("--cpu-ranks 1 --aggregation none --stall-timeout 1 -- true", "--stall-timeout needs the aggregation sidecar"),
        ("--cpu-ranks 1 --stall-timeout 0 -- true", "--stall-timeout: must be a whole number from 1"),
        ("--cpu-ranks 1 --max-restarts -1 -- true", "--max-restarts: must be a whole number from 0 to 10000, not -1"),
        ("--cpu-ranks 1 --mps -- true", "--mps: no worker has GPUs"),
        ("--cpu-ranks 1 -- torchrun train.py", "gradkeel: torchrun starts ranks of its own"),
        ("examples/digits.yaml --worker 1", "--worker and --master go together"),
        ("examples/digits.yaml --worker 2 --master localhost", "the job has workers 0 to 1"),
        ("environment.yml", "kind: TrainingJob"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(arguments, message):
    result = run(*arguments.split(), cwd=jobs.ROOT)
    assert result.returncode == 2
    assert message in result.stderr
