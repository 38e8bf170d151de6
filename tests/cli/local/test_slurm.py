"""`gradkeel run` with the variables that srun gives its tasks. tests/releases runs it under Slurm itself."""

import contextlib
import os
import socket

import pytest

from support import gpus, jobs
from support.jobs import finish, job, shell, started, succeeded, write

SHOW = shell('echo "$GROUP_RANK $LOCAL_RANK of $WORLD_SIZE $CUDA_VISIBLE_DEVICES"')


@pytest.fixture
def task(tmp_path):
    """Starts one task of a step."""
    with socket.socket() as reservation, contextlib.ExitStack() as running:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))

        def start(number, *arguments, env=os.environ, nodes=2):
            step = {
                "SLURM_JOB_ID": "7",
                "SLURM_STEP_ID": "0",
                "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
                "SLURM_STEP_NUM_NODES": str(nodes),
                "SLURM_STEP_NUM_TASKS": "2",
                "SLURM_STEP_RESV_PORTS": str(reservation.getsockname()[1]),
                "SLURM_PROCID": str(number),
            }
            return running.enter_context(started(*arguments, env={**env, **step, "XDG_CONFIG_HOME": str(tmp_path)}))

        yield start


def test_tasks_that_differ_in_encryption_are_refused_as_they_count_their_ranks(task):
    first = task(0, "--cpu-ranks", 1, "--encryption", "tls", "--", "true")
    second = task(1, "--cpu-ranks", 1, "--", "true")
    for process, said in [(first, "none where this worker has tls"), (second, "tls where this worker has none")]:
        errors = finish(process).stderr
        assert (f"has encryption: {said}" in errors, "workers to meet" in errors) == (True, False)


def test_encrypting_tasks_of_one_worker_each_get_no_warning(task):
    tasks = [task(number, "--cpu-ranks", number + 1, "--encryption", "tls", "--", jobs.C_RANK) for number in [0, 1]]
    for result in map(finish, tasks):
        assert (succeeded(result)[0].endswith("sum 3 6"), "warning" in result.stderr) == (True, False)


def test_tasks_with_unequal_ranks_make_one_job(task):
    tasks = [task(number, "--cpu-ranks", number + 1, "--exclude", 2, "--", jobs.C_RANK) for number in [1, 0]]
    assert [succeeded(finish(each)) for each in tasks] == [
        ["[rank 1] sum 3 6", "[rank 2] sum 3 6"],
        ["[rank 0] sum 3 6"],
    ]


def test_tasks_restart_in_place_together(task):
    script = shell(f"test $GRADKEEL_ATTEMPT = 1 && exec {jobs.C_RANK}; test $RANK != 2")
    tasks = [task(number, "--cpu-ranks", number + 1, "--max-restarts", 1, "--", *script) for number in [1, 0]]
    results = [finish(each) for each in tasks]
    assert sorted(succeeded(results[0]) + succeeded(results[1])) == [f"[rank {rank}] sum 3 6" for rank in range(3)]
    assert all("restart 1 of 1 (in place)" in each.stderr for each in results)


def test_a_step_of_one_task_passes_over_its_master():
    step = {**os.environ, "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}
    result = jobs.run("--master", "127.0.0.1", "--cpu-ranks", 2, "--", jobs.C_RANK, env=step)
    assert len(succeeded(result)) == 2
    assert "--master has no effect, since srun started only one task" in result.stderr


def test_each_task_takes_the_gpus_that_slurm_gave_it(task, tmp_path):
    sim = gpus.Machine(tmp_path, 8)
    first = task(0, "--", *SHOW, env=sim.env(SLURM_STEP_GPUS="6"))
    second = task(1, "--", *SHOW, env=sim.env(SLURM_STEP_GPUS="2,3"))
    assert succeeded(finish(first)) == [f"[rank 0] 0 0 of 3 {sim.uuids(6)}"]
    assert succeeded(finish(second)) == [f"[rank {1 + local}] 1 {local} of 3 {sim.uuids(2, 3)}" for local in [0, 1]]

    crowded = finish(task(0, "--", *SHOW, env=sim.env(SLURM_STEP_GPUS="2,3"), nodes=1))
    assert crowded.returncode == 2
    assert "use srun --ntasks-per-node 1" in crowded.stderr


def test_a_job_file_needs_a_task_for_each_worker(task, tmp_path):
    path = write(tmp_path, job([jobs.C_RANK], [2, 1]))
    assert [len(succeeded(finish(each))) for each in [task(0, path), task(1, path)]] == [2, 1]

    result = finish(task(0, write(tmp_path, job(["true"], [1, 1, 1]))))
    assert result.returncode == 2
    assert "srun started 2 tasks, but the job needs one for each worker; use srun --ntasks 3" in result.stderr
