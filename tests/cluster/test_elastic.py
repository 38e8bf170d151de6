"""Jobs with `minReplicas`. Every wait also checks the sums, and that no two attempts or halves run at once."""

import time

import faults
import pytest
from recorded_job import counts, one_pod_for_each_node

from support.jobs import wait_for


@pytest.mark.slow
def test_a_job_goes_from_three_pods_to_two_to_four_and_a_refused_change_leaves_it_alone(start, namespace):
    job = start([{"cpuRanks": 1, "replicas": 3, "minReplicas": 2}], backoffLimit=0)
    resized = job.await_training(3)["restarts"]  # 0, unless one pod was much slower than the others
    three = job.identities()

    for path, value, cause in [
        ("workers/0/replicas", 1, "is above replicas"),
        ("workers/0/cpuRanks", 2, "cpuRanks cannot be changed"),
        ("restartStrategy", "Recreate", "cannot be changed"),
    ]:
        assert cause in job.set(path, value, check=False)
    job.records.await_step(job.attempt)
    assert job.await_status()["restarts"] == resized

    attempt = job.attempt
    job.set("workers/0/replicas", 2)
    status = job.await_training(2)
    assert job.identities() == three[:2]
    assert sorted(job.records.of(attempt, "saved")) == [0, 1, 2]
    assert counts(status) == (0, {"Resized": resized + 1})
    wait_for(lambda: sorted(job.pods()) == sorted(job.members), "the third pod to go")

    attempt = job.attempt
    job.set("workers/0/replicas", 4)
    status = job.await_training(4)
    assert job.identities()[:2] == three[:2]
    assert sorted(job.records.of(attempt, "saved")) == [0, 1]
    assert counts(status) == (0, {"Resized": resized + 2}), "two pods that arrive together make one restart"
    assert len(job.records.attempts()) == resized + 3
    wait_for(lambda: "Resized" in [each["reason"] for each in namespace.events("job")], "the event")

    job.records.finish()
    assert job.await_end()["phase"] == "Succeeded"


def test_a_job_starts_with_the_pods_that_fit_grows_and_goes_on_without_its_first(start, namespace):
    with faults.no_new_pods_on("node-1"):
        job = start([{"cpuRanks": 2, "replicas": 2, "minReplicas": 1}], backoffLimit=0, pod=one_pod_for_each_node())
        assert counts(job.await_training(2)) == (0, {})
        (first,) = job.identities()
    assert counts(job.await_training(4)) == (0, {"Resized": 1})
    kept, second = job.identities()
    assert kept == first

    with faults.no_new_pods_on("node-0"):
        faults.evict(namespace, job.members[0])
        assert counts(job.await_training(2)) == (0, {"Resized": 1, "Evicted": 1})
        assert job.identities() == [second]
    assert counts(job.await_training(4)) == (0, {"Resized": 2, "Evicted": 1})
    assert job.identities()[0] == second


@pytest.mark.slow  # Restarts.ACutStopsBothSides* and InPlace.AJobThatIsCutOffWhole* show it in virtual time
def test_a_cut_network_never_leaves_two_halves_training(start):
    """Each job has a pod on each node, and may run with one. One has its first pod on node-0, the other on node-1.

    Ranks record that they live through a folder of this machine, which no cut affects. Reading the records fails if
    two attempts have lived at once, as tests/soak/test_in_place_soak.py shows.
    """

    def nodes(status):
        return [each["node"] for each in status["ranks"]]

    def lived_since(job, moment):
        return sorted(rank for rank, each in job.records.of(job.attempt, "alive").items() if each.time > moment)

    jobs = {}
    for node in ("node-0", "node-1"):
        name = f"led-from-{node}"
        pod = {**one_pod_for_each_node(name, first=node), "terminationGracePeriodSeconds": 2}
        workers = [{"cpuRanks": 1, "replicas": 1, "minReplicas": 1}]
        jobs[node] = start(workers, name, backoffLimit=1, hangTimeoutSeconds=5, pod=pod)
    for node, job in jobs.items():
        assert nodes(job.await_training(1)) == [node]
        job.set("workers/0/replicas", 2)
    for node, job in jobs.items():
        assert nodes(job.await_training(2))[0] == node
    before = {node: job.identities() for node, job in jobs.items()}

    # Kubernetes reaches both halves and finds them well. They stop, and go on together once they meet again.
    with faults.pods_cut_off_from_each_other():
        for job in jobs.values():
            for rank in (0, 1):
                job.records.await_record(job.attempt, "stopping", rank)
    for node, job in jobs.items():
        attempts = [each for each in job.records.attempts() if each <= job.attempt]
        assert counts(job.await_training(2)) == (1, {"Resized": 1, "WorkerLost": 1})
        assert job.records.attempts() == [*attempts, job.attempt]
        assert job.identities() == before[node]

    # Now nothing reaches node-1, so nobody can stop its pods. Their ranks never exit by themselves.
    far_pods = {"node-0": jobs["node-0"].members[1], "node-1": jobs["node-1"].members[0]}
    holds = [job.records.held(job.attempt) for job in jobs.values()]
    with holds[0], holds[1], faults.node_1_unplugged():
        cut = time.monotonic()
        for node, job in jobs.items():
            job.delete(far_pods[node])  # as Kubernetes would in the end
        for job in jobs.values():
            wait_for(lambda job=job: lived_since(job, cut) == [0, 1], "records from both sides of the cut")
        for node, job in jobs.items():
            assert nodes(job.await_training(1)) == ["node-0"]
            assert job.identities()[0] in before[node]
            assert job.pods()[far_pods[node]]["status"]["phase"] == "Running", "Kubernetes does not know better"

    for node, job in jobs.items():
        status = job.await_training(2)
        assert (nodes(status), status["failures"]) == (["node-0", "node-1"], 1)
        assert far_pods[node] not in job.members
