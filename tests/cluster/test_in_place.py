"""`restartStrategy: InPlace` under faults from outside. Each wait checks the sums, and that no attempts overlap."""

import contextlib
import re

import faults
import pytest
from gpu_jobs import machine_of, uuids
from recorded_job import counts

import machine
from support.cluster import ON_EACH_NODE
from support.jobs import TIMEOUT, wait_for

THREE_RANKS = [{"node": "node-0", "cpuRanks": 1}, {"node": "node-1", "cpuRanks": 2}]
NEVER_KILLED = {"terminationGracePeriodSeconds": TIMEOUT}


def test_a_killed_rank_keeps_every_pod_and_is_reported_and_limited_as_under_recreate(start, namespace):
    def report(status):
        failure = status["lastFailure"]
        cause = re.sub(r"pod \S+", "pod POD", failure["message"])
        conditions = {each["type"]: (each["status"], each["reason"]) for each in status["conditions"]}
        return counts(status), status["attempt"], failure["attempt"], failure["reason"], cause, conditions

    def warnings(job):
        namespace.warning("BackoffLimitExceeded", job.name)
        return [reason for reason, _ in namespace.warnings(job.name)]

    job = start(THREE_RANKS, backoffLimit=1)
    twin = start(THREE_RANKS, "twin", backoffLimit=1, restartStrategy="Recreate")
    job.await_training()
    twin.await_training()
    before = job.identities()

    job.kill(2)
    twin.kill(2)
    status = job.await_training()
    assert job.identities() == before
    assert len(job.pods()) == 2
    assert report(status)[:4] == ((1, {"RankFailed": 1}), 1, 0, "RankFailed")
    assert report(status) == report(twin.await_training())
    assert f"rank 2 was killed by signal 9 (Killed) in pod {job.members[1]} (node node-1)" in namespace.warning(
        "RankFailed"
    )

    job.inject(0, "exit 3")
    twin.inject(0, "exit 3")
    status = job.await_end()
    assert (status["phase"], counts(status)) == ("Failed", (2, {"RankFailed": 1}))
    assert re.match(r"rank 0 exited with code 3 .*node node-0.*giving up", status["message"], re.S)
    assert report(status) == report(twin.await_end())
    assert warnings(job) == warnings(twin)
    assert job.records.attempts() == [0, 1]
    assert job.identities() == before


def test_a_deleted_first_pod_and_an_evicted_one_are_each_replaced_alone_and_for_free(start, namespace):
    job = start(THREE_RANKS, backoffLimit=0)
    job.await_training()
    first, second = job.identities()
    deleted = job.members[0]

    job.delete(deleted)
    status = job.await_training()
    new_first, kept = job.identities()
    assert (new_first != first, kept) == (True, second)
    assert sorted(job.records.of(0, "saved")) == [0, 1, 2], "all ranks get SIGTERM, and can still finish a step"
    assert counts(status) == (0, {"PodDeleted": 1})
    assert deleted in namespace.warning("PodDeleted")

    faults.evict(namespace, job.members[1])
    status = job.await_training()
    kept, new_second = job.identities()
    assert (kept, new_second != second) == (new_first, True)
    assert counts(status) == (0, {"PodDeleted": 1, "Evicted": 1})

    job.records.finish()
    status = job.await_end()
    assert (status["phase"], counts(status)) == ("Succeeded", (0, {"PodDeleted": 1, "Evicted": 1}))
    assert sorted(job.records.of(job.attempt, "finished")) == [0, 1, 2]


def test_a_dead_sidecar_replaces_only_its_pod_and_a_fatal_exit_code_ends_the_job(start, namespace):
    job = start(ON_EACH_NODE, backoffLimit=5, fatalExitCodes=[42])
    job.await_training()
    first, second = job.identities()

    (sidecar,) = faults.processes("gradkeel-sidecar", "serve", containing=f'"{job.members[1]}"')
    sidecar.kill()
    status = job.await_training()
    kept, new_second = job.identities()
    assert (kept, new_second != second) == (first, True)
    assert status["lastFailure"]["reason"] in ("SidecarDied", "SidecarFailed")
    assert counts(status) == (1, {status["lastFailure"]["reason"]: 1})

    job.inject(1, "exit 42")
    status = job.await_end()
    assert (status["phase"], status["restarts"]) == ("Failed", 1)
    assert "rank 1 exited with code 42" in namespace.warning("FatalExitCode")
    assert job.records.attempts()[-1] == job.attempt


@pytest.mark.slow  # restart_test.cc and test_in_place_soak.py have faults that overlap
def test_a_second_fault_arrives_during_a_restart(start):
    job = start(THREE_RANKS, backoffLimit=9, pod=NEVER_KILLED)
    job.await_training()
    first, second = job.identities()

    # While the ranks stop. It is one failure, with the first cause.
    with job.records.held(0):
        job.kill(1)
        job.records.await_record(0, "stopping", 0)
        job.kill(0)
    status = job.await_training()
    assert (job.attempt, counts(status)) == (1, (1, {"RankFailed": 1}))
    assert status["lastFailure"]["message"].startswith("rank 1 was killed by signal 9")

    # While they start, before they have met.
    job.records.inject(2, 0, "exit 4")
    job.kill(2)
    job.records.await_record(2, "fault", 0)
    status = job.await_training()
    assert (job.attempt, counts(status)) == (3, (3, {"RankFailed": 3}))
    assert status["lastFailure"]["message"].startswith("rank 0 exited with code 4")
    assert job.identities() == [first, second]

    # The pod that leads the restart is deleted in the middle of it.
    with job.records.held(3):
        job.kill(2)
        job.records.await_record(3, "stopping", 0)
        job.delete(job.members[0])
        wait_for(lambda: "PodDeleted" in job.status()["restartsByCause"], "the operator to notice")
    status = job.await_training()
    new_first, kept = job.identities()
    assert (new_first != first, kept) == (True, second)
    assert status["restarts"] == 4


@pytest.mark.slow  # test_operator_recovery.py kills it at every write, and restart_test.cc restarts without it
def test_the_operator_is_killed_during_a_restart_and_ranks_restart_while_it_is_down(start):
    replacing = start(ON_EACH_NODE, "replacing", backoffLimit=0, pod=NEVER_KILLED)
    restarting = start(ON_EACH_NODE, "restarting", backoffLimit=2, pod=NEVER_KILLED)
    replacing.await_training()
    restarting.await_training()
    (first, second), before = replacing.identities(), restarting.identities()

    with contextlib.ExitStack() as outage:
        with replacing.records.held(0), restarting.records.held(0):
            replacing.delete(replacing.members[0])
            wait_for(lambda: replacing.status()["phase"] != "Running", "the operator to begin the replacement")
            restarting.kill(1)
            restarting.records.await_record(0, "stopping", 0)
            outage.enter_context(faults.operator_killed())
        restarting.await_ranks()
        restarting.kill(0)
        restarting.await_ranks()
        assert (restarting.attempt, faults.processes("gradkeel-operator")) == (2, [])

    status = restarting.await_status()
    assert counts(status) == (2, {"RankFailed": 2})
    assert status["lastFailure"]["message"].startswith("rank 0 was killed")
    assert restarting.identities() == before
    assert counts(replacing.await_training()) == (0, {"PodDeleted": 1})
    new_first, kept = replacing.identities()
    assert (new_first != first, kept) == (True, second)
    assert len(replacing.records.attempts()) == 2


@pytest.mark.slow  # tests/operator/decide shows the requeue, and test_checkpoints.py suspends such a job
def test_a_pod_that_does_not_return_in_time_requeues_the_job_and_a_suspended_job_resumes(start, namespace):
    job = start(ON_EACH_NODE, backoffLimit=0)
    job.await_training()
    kept = job.members[0]
    with faults.no_new_pods_on("node-1"):
        job.delete(job.members[1])
        wait_for(lambda: "taint" in job.status()["message"], "the scheduler's reason")
        assert job.pods()[kept]["status"]["phase"] == "Running"
        job.set("startTimeoutSeconds", 2)
        assert "not every pod was scheduled within 2 s" in namespace.warning("Requeued")
        wait_for(lambda: kept not in job.pods(), "the waiting pod to be released")
        job.set("suspend", True)
        namespace.wait("Suspended")
    job.set("startTimeoutSeconds", TIMEOUT)
    job.set("suspend", False)
    assert counts(job.await_training()) == (0, {"PodDeleted": 1})

    job.set("suspend", True)
    wait_for(lambda: not job.pods(), "its pods to go")
    assert job.ranks_that_saved() == [0, 1]
    job.set("suspend", False)
    assert counts(job.await_training()) == (0, {"PodDeleted": 1})


def test_a_gpu_with_a_fatal_xid_is_left_out_of_the_pod_that_replaces_its_own(start, namespace):
    def gpus():
        ranks = job.status()["ranks"][1:]
        return all("uuid" in each for each in ranks) and [each["uuid"] for each in ranks]

    # With seven of the node's eight GPUs, the new pod needs those of the old one, and only one choice is right.
    job = start([{"node": "node-0", "cpuRanks": 1}, {"node": "node-1", "gpuCount": 7}], backoffLimit=1)
    job.await_training()
    first, second = job.identities()
    all_gpus, broken = uuids("node-1", *range(8)), wait_for(gpus, "the GPUs' UUIDs")[0]

    machine.change_health(machine_of("node-1"), all_gpus.index(broken), xid=95)
    job.inject(1, "exit 3")
    status = job.await_training()
    kept, new_second = job.identities()
    assert (kept, new_second != second) == (first, True)
    assert set(wait_for(gpus, "the GPUs' UUIDs")) == set(all_gpus) - {broken}
    assert counts(status) == (0, {"GpuUnhealthy": 1})
    (avoided,) = status["badNodes"]["avoided"]
    assert re.search(f"{broken}.*Xid 95", avoided["message"], re.S)
    assert namespace.warning("Avoiding") == avoided["message"]
    assert not namespace.get("node", "node-1")["spec"].keys() & {"taints", "unschedulable"}

    job.records.finish()
    assert job.await_end()["phase"] == "Succeeded"
    wait_for(lambda: not namespace.get("resourceclaims")["items"], "the claims to be released")
