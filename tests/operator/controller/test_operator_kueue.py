"""The operator beside Kueue: the real one where $KUEUE_SOURCE names its checkout, and otherwise a stand-in."""

import os

import pytest

from support import kueue, real_kueue
from support.api_server import jobs_in, pods_in
from support.gpu_cluster import DRA
from support.jobs import wait_for
from support.kueue import group_of
from support.shared_cluster import ended, shared_cluster, team_in

KUEUE = real_kueue if os.environ.get("KUEUE_SOURCE") else kueue
QUEUED = {kueue.QUEUE: kueue.NAME}
STRATEGIES = pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with shared_cluster(tmp_path_factory.mktemp("api")) as server, KUEUE.installed(server):
        yield server


@pytest.fixture
def team(api):
    with team_in(api) as team:
        team.queue = KUEUE.Queue(api, team.name)
        yield team


@STRATEGIES
def test_kueue_counts_admits_preempts_and_deactivates_a_job_under_dra(team, strategy):
    team.add_node("dra")
    with team.operator("dra"):
        team.apply(labels=QUEUED, restartStrategy=strategy)
        team.wait(says="waiting for Kueue to admit it")
        team.queue.open(4)
        first = team.start()
        assert team.queue.size_of(first) == kueue.Size(gpus=4, roles=1, max_seconds=None)
        if strategy == "Recreate":
            team.until(lambda: {rank.get("gpu") for rank in team.status()["ranks"]} == {0, 1, 2, 3}, "the ranks' GPUs")

        team.queue.preempt(first)
        second = team.start(other_than=first)
        assert group_of(second) != group_of(first)

        team.queue.deactivate(second)
        team.wait(phase="Suspended", reason="Deactivated", says="The workload is deactivated")
        team.apply("next", labels=QUEUED)
        team.start("next")
        team.until(lambda: not team.all_pods("job"), "its pods to go")
        assert team.status()["reason"] == "Deactivated"

        team.edit(suspend=True)
        team.edit(suspend=False)
        assert team.wait(says="waiting for Kueue to admit it")["failures"] == 0


def test_a_queued_job_that_has_claims_keeps_its_pods_and_gets_templates_at_its_next_attempt(team):
    team.add_node("dra")
    team.queue.open(4)
    with team.operator("dra"):
        team.apply()
        old = team.start()
    # It is now as an earlier release left a job with this label.
    team.api("PATCH", f"{jobs_in(team.name)}/job", {"metadata": {"labels": QUEUED}})
    claims = f"{DRA}/namespaces/{team.name}/resourceclaims?labelSelector=gradkeel.io/job"
    with team.operator("dra") as operator:
        wait_for(
            lambda: any('phase="Running"' in key and value for key, value in operator.metrics().items()),
            "the job to be reconciled",
        )
        assert team.pods()[0]["metadata"]["uid"] == old[0]["metadata"]["uid"]
        assert len(team.api("GET", claims)["items"]) == 2
        team.api("DELETE", f"{pods_in(team.name)}/{old[0]['metadata']['name']}")
        for pod in team.start(other_than=old):
            assert "resourceClaimTemplateName" in pod["spec"]["resourceClaims"][0]
        team.until(lambda: not team.api("GET", claims)["items"], "the claims to go")


def test_the_maximum_execution_time_holds_although_it_runs_out_while_the_operator_is_down(team):
    team.add_node("devicePlugin")
    team.queue.open(4)
    with team.operator():
        team.apply(labels={**QUEUED, kueue.MAX_SECONDS: "3600"})
        pods = team.start()
    assert team.queue.size_of(pods).max_seconds == 3600
    team.queue.let_time_pass(pods, 3600)
    team.until(lambda: not team.all_pods(), "the pods to go")
    with team.operator():
        team.wait(phase="Suspended", reason="Deactivated", says="exceeding the maximum execution time")
        assert team.all_pods() == []


@pytest.mark.parametrize("allocation", ["dra", "direct"])
def test_named_gpus_are_not_reserved_while_kueue_queues_the_job_nor_taken_from_another_afterwards(team, allocation):
    workers = [{"node": team.add_node("dra" if allocation == "dra" else "devicePlugin"), "gpus": [1, 2]}]
    with team.operator(allocation):
        team.apply("queued", labels=QUEUED, workers=workers)
        team.wait("queued", says="waiting for Kueue to admit it")
        team.apply("other", workers=workers)
        team.start("other", count=1)
        team.queue.open(4)
        team.until(lambda: "Kueue" not in team.status("queued")["message"], "Kueue to admit it")
        team.wait("queued", says="other")
        team.pods("queued", count=1, scheduled=False)
        team.edit("other", suspend=True)
        team.start("queued", count=1)
        team.edit("other", suspend=False)
        team.wait("other", reason="WaitingForGpus", says="queued")


@STRATEGIES
def test_a_queued_job_gets_past_a_failure_and_a_lost_pod_and_gives_its_quota_back_when_it_fails(team, strategy):
    team.add_node("devicePlugin")
    team.queue.open(4)
    with team.operator():
        team.apply(labels=QUEUED, restartStrategy=strategy, backoffLimit=1)
        seen = pods = team.start()
        team.apply("next", labels=QUEUED, suspend=True)
        replaced = 2 if strategy == "Recreate" else 1
        team.report(pods[:1], ended(1))
        pods = team.start(other_than=seen, count=replaced)
        seen = seen + pods
        team.api("DELETE", f"{pods_in(team.name)}/{pods[0]['metadata']['name']}")
        team.start(other_than=seen, count=replaced)

        team.edit("next", suspend=False)
        team.wait("next", says="waiting for Kueue to admit it")
        team.edit(activeDeadlineSeconds=1)
        assert team.wait(phase="Failed")["failures"] == 1
        team.start("next")
