"""Jobs with a Checkpointer. Every wait also checks that no rank has had two different states after one step."""

import functools
import random
import re
from pathlib import Path

import faults
import pytest

from support.checkpointed import PROGRAM, TrainingRecords
from support.cluster import ON_EACH_NODE
from support.jobs import wait_for
from support.rank_records import process_of

MIB = 1 << 20
NO_BACK_OFF = {"env": [{"name": "GRADKEEL_BACKOFF_SECONDS", "value": "0"}]}


@pytest.fixture
def train(start):
    def train(workers, name, *options, **spec):
        command = ["python", f"/support/{PROGRAM.name}", "/shared", *map(str, options)]
        spec = {"warmStandby": False, **spec}  # each standby would import PyTorch too
        return start(workers, name, command=command, records=TrainingRecords, **spec)

    return train


def await_saves(job, size=None):
    """Waits until a later attempt has saved, and returns that attempt."""
    job.records.await_saves(job.attempt, size)
    job.await_ranks(size)
    return job.attempt


def await_restored_from(job, source):
    line = f"gradkeel: restored step {job.records.restored(job.attempt)} from {source}"
    read_log = functools.partial(job.namespace.kubectl, "logs", job.members[0], check=False)
    wait_for(lambda: re.search(f"{line}$", read_log(), re.M), f"the line '{line}'")


def sidecar_of(pod):
    (sidecar,) = faults.processes("gradkeel-sidecar", "serve", containing=f'"{pod}"')
    return sidecar


def shared_memory_charged_to(process):
    """The bytes of shared memory that its container's cgroup is charged for."""
    paths = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{process.pid}/cgroup").read_text().splitlines())
    folder = f"/sys/fs/cgroup/memory{paths['memory']}" if "memory" in paths else f"/sys/fs/cgroup{paths['']}"
    return int(re.search(r"^shmem (\d+)", Path(folder, "memory.stat").read_text(), re.M)[1])


def test_killed_ranks_and_lost_pods_cost_at_most_two_steps_each_and_change_no_bit(train, namespace):
    extra = ["--extra-mib", 16]
    job = train(ON_EACH_NODE, "job", *extra, backoffLimit=5, warmStandby=True, sidecar=NO_BACK_OFF)
    records, rng = job.records, random.Random(1)
    await_saves(job)
    pods = job.identities()

    # A sidecar holds two saves of its own pod, and two of its partner.
    assert 4 * 16 * MIB <= shared_memory_charged_to(sidecar_of(job.members[0])) < 5 * 16 * MIB
    assert shared_memory_charged_to(process_of(job.steps[0])) < 16 * MIB

    old = job.attempt
    records.kill_at_random(old, "anywhere", rng)  # test_checkpoint_soak.py also kills within `save` and `restore`
    records.check_goes_on(old, await_saves(job))
    await_restored_from(job, "memory")
    assert job.identities() == pods

    for worker, remove in [
        (0, job.delete),
        (1, lambda pod: namespace.kubectl("delete", "pod", pod, "--force", "--grace-period=0")),
        (0, lambda pod: sidecar_of(pod).kill()),  # so that the pod can do nothing on its way out
    ]:
        job.await_status()
        old, pods = job.attempt, job.identities()
        remove(job.members[worker])
        records.check_goes_on(old, await_saves(job))
        await_restored_from(job, "memory and a partner's copy")
        assert [now == before for now, before in zip(job.identities(), pods, strict=True)] == [worker != 0, worker != 1]

    records.finish()
    assert job.await_end()["phase"] == "Succeeded"
    unbroken = train(ON_EACH_NODE, "unbroken", *extra, "--steps", records.last_step())
    namespace.wait("Succeeded", "unbroken")
    records.check_same_bits(unbroken.records)


@pytest.mark.slow  # test_elastic.py resizes pods, and test_snapshot_exit.py shows that a scale-down loses no part
def test_an_elastic_job_goes_on_from_its_step_with_a_third_of_its_pods_and_then_with_more(train):
    """With no disk. Of the three parts, one is only on the two pods that leave."""
    job = train([{"cpuRanks": 1, "replicas": 3, "minReplicas": 1}], "job")
    await_saves(job, 3)
    for size in (1, 2):
        job.await_status()
        old = job.attempt
        job.set("workers/0/replicas", size)
        job.records.check_goes_on(old, await_saves(job, size))
    assert job.await_status()["failures"] == 0


def test_a_suspended_job_writes_its_last_step_and_resumes_from_disk_under_either_strategy(train):
    path = "/shared/checkpoints"
    jobs = [
        train(ON_EACH_NODE, strategy.lower(), "--path", path, restartStrategy=strategy)
        for strategy in ("InPlace", "Recreate")
    ]
    for job in jobs:
        await_saves(job)
        assert not list(job.records.folder.glob("checkpoints/step-*"))
        job.set("suspend", True)
    for job in jobs:
        wait_for(lambda job=job: not job.pods(), "its pods to go")
        job.set("suspend", False)
    for job in jobs:
        old = job.attempt
        job.records.check_goes_on(old, await_saves(job))
        assert job.records.restored(job.attempt) >= job.records.last_whole_save(old)
        await_restored_from(job, rf"disk \({path}.*\)")
        job.records.finish()


@pytest.mark.slow  # test_checkpoint_memory.py shows the refusal
def test_under_a_limit_with_room_for_only_one_save_the_first_says_how_much_is_lacking(train, namespace, tmp_path):
    """This cluster enforces no limits. So the sidecar is shown the files of a limited cgroup, of either version."""
    limit, used, margin, part = 128 * MIB, 8 * MIB, 32 * MIB, 64 * MIB
    cgroup = tmp_path / "job/cgroup"
    (cgroup / "memory").mkdir(parents=True)
    for names, value in [
        (("memory.max", "memory/memory.limit_in_bytes"), limit),
        (("memory.current", "memory/memory.usage_in_bytes"), used),
    ]:
        for name in names:
            (cgroup / name).write_text(f"{value}\n")
    sidecar = {"volumeMounts": [{"name": "shared", "subPath": "cgroup", "mountPath": "/sys/fs/cgroup"}]}
    job = train([{"cpuRanks": 1}], "job", "--extra-mib", part // MIB, sidecar=sidecar)

    assert namespace.wait("Failed")["lastFailure"]["reason"] == "RankFailed"
    assert (job.records.steps(0, "step"), job.records.steps(0, "saved")) == ([1], [])
    advice = r"a memory limit of 128.0 MiB leaves .*; raise spec.sidecar.resources.limits.memory by at least (\d+) MiB"
    lacking = int(re.search(f"CheckpointError: .*{advice}", namespace.logs(0))[1]) * MIB
    assert 0 <= lacking - (2 * part + used + margin - limit) <= 4 * MIB  # a buffer is a little larger than its part
