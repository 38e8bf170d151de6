"""The operator beside quotas and autoscalers, and with pods that cannot start."""

import pytest

from support.api_server import pods_in
from support.shared_cluster import RUNNING, ended, shared_cluster, team_in

DRA_QUOTA = "gpu.nvidia.com.deviceclass.resource.k8s.io/devices"
STRATEGIES = pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])


def waiting(message):
    state = {"waiting": {"reason": "CreateContainerConfigError", "message": message}}
    return {"containerStatuses": [{"name": "trainer", "state": state}]}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with shared_cluster(tmp_path_factory.mktemp("api")) as server:
        yield server


@pytest.fixture
def team(api):
    with team_in(api) as team:
        yield team


def test_a_job_whose_volume_cannot_be_mounted_gives_its_gpus_to_the_next_and_keeps_saying_why(team):
    team.add_node("devicePlugin")
    with team.operator():
        team.apply()
        slow, stuck = team.pods()
        team.apply("next")
        team.add_event(slow, "Normal", "Pulling", 'Pulling image "large"')
        team.add_event(stuck, "Warning", "FailedMount", 'configmap "settings" not found')
        team.edit(startTimeoutSeconds=2)
        team.start("next")
        status = team.wait(reason="WaitingForGpus", says='configmap "settings" not found')
        assert (status["failures"], status["gpuAssignment"]["reserved"]) == (0, False)


def test_a_job_whose_volume_claim_is_missing_releases_its_gpus(team):
    team.add_node("devicePlugin")
    with team.operator():
        volume = {"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}
        team.apply(startTimeoutSeconds=1, pod={"volumes": [volume]})
        status = team.wait(reason="Requeued", says='persistentvolumeclaim "absent" not found')
        assert not status["gpuAssignment"]["reserved"]


def test_auto_leaves_dra_when_the_first_nodes_for_a_job_turn_out_to_lack_it(team):
    with team.operator():
        team.apply()
        assert team.wait(reason="ClusterTooSmall")["gpuAssignment"]["allocation"] == "dra"
        team.add_node("devicePlugin")
        team.start()
        assert team.status()["gpuAssignment"]["allocation"] == "devicePlugin"


def test_auto_follows_the_nodes_that_a_job_may_use_and_its_namespaces_quotas(team):
    dra_node = team.add_node("dra")
    team.add_node("devicePlugin")

    def allocation(name, **options):
        team.apply(name, **{"workers": [{"gpuCount": 1}], **options})
        team.pods(name, count=1)
        return team.status(name)["gpuAssignment"]["allocation"]

    with team.operator():
        assert allocation("anywhere") == "dra"
        assert allocation("without-dra", nodes={"kind": "devicePlugin"}) == "devicePlugin"
    team.add_quota("gpus", {"requests.nvidia.com/gpu": "2"})
    with team.operator():
        assert allocation("counted") == "devicePlugin"
        team.apply("over", workers=[{"gpuCount": 1}])
        team.wait("over", says="exceeded quota: gpus")
        team.apply("apart", sidecar={"container": "own"})
        team.wait("apart", says="the ResourceQuota gpus limits nvidia.com/gpu")
        team.edit("apart", suspend=True)
        team.apply("named", workers=[{"node": dra_node, "gpus": [3]}])
        team.wait("named", reason="WaitingForGpus", says="the ResourceQuota gpus limits nvidia.com/gpu")
        assert team.all_pods("named") == []
        team.add_quota("devices", {DRA_QUOTA: "2"})
        team.pods("named", count=1)


@STRATEGIES
@pytest.mark.parametrize(("resource", "keeps_logs"), [("pods", True), ("count/pods", False)])
def test_a_job_restarts_under_quotas_that_it_fills(team, strategy, resource, keeps_logs):
    team.add_node("dra")
    team.add_quota("full", {resource: "2", "secrets": "1", "count/resourceclaims.resource.k8s.io": "2"})
    with team.operator():
        team.apply(backoffLimit=1, restartStrategy=strategy)
        old = team.start()
        team.report(old[:1], ended(1))
        team.pods(other_than=old, count=2 if strategy == "Recreate" else 1)
        assert (old[0]["metadata"]["uid"] in {pod["metadata"]["uid"] for pod in team.all_pods()}) == keeps_logs


def test_a_job_whose_node_is_being_added_says_so_past_its_start_timeout(team):
    reason, message = "TriggeredScaleUp", "pod triggered scale-up: [{gpus 1->2 (max: 4)}]"
    team.add_node("devicePlugin")
    with team.operator():
        pod = {"containers": [{"name": "trainer", "image": "i", "command": ["true"]}]}
        pod["containers"][0]["resources"] = {"requests": {"cpu": "60"}}
        team.apply(pod=pod, workers=[{"cpuRanks": 1, "replicas": 2}], startTimeoutSeconds=2)
        # On a busy machine the job may be requeued before the event is written.
        told = set()

        def announce_and_read():
            for each in team.all_pods():
                if "nodeName" not in each["spec"] and each["metadata"]["uid"] not in told:
                    told.add(each["metadata"]["uid"])
                    team.add_event(each, "Normal", reason, message)
            return message in team.status()["message"]

        team.until(announce_and_read, "the autoscaler's message")
        assert team.status()["reason"] == "Scheduling"


def the_new_secret(team, pods, earlier_pods):
    """A kubelet keeps an immutable Secret's value by its name, so no earlier pod may have had that name."""
    (secret,) = set(map(team.secret_of, pods))
    assert team.api.serves(secret)
    assert secret not in map(team.secret_of, earlier_pods)
    return secret


@STRATEGIES
def test_a_deleted_service_and_secret_are_made_again_and_no_two_pods_get_different_secrets(team, strategy):
    team.add_node("devicePlugin")
    with team.operator():
        team.apply(restartStrategy=strategy)
        first = team.start()
        secret, service = team.secret_of(first[0]), f"{team.core}/services/{first[0]['spec']['subdomain']}"
        team.api("DELETE", secret)
        team.api("DELETE", service)
        team.until(lambda: team.api.serves(service), "the Service")
        assert not team.api.serves(secret), "the pods that run have no use for another"

        team.api("DELETE", f"{pods_in(team.name)}/{first[1]['metadata']['name']}")
        second = team.pods(other_than=first)
        secret = the_new_secret(team, second, first)

        team.api("DELETE", secret)
        team.report(second[:1], RUNNING)
        team.report(second[1:], waiting(f'secret "{secret.split("/")[-1]}" not found'))
        the_new_secret(team, team.pods(other_than=first + second), first + second)
        assert team.status()["failures"] == 0


@STRATEGIES
def test_a_secret_that_is_deleted_while_the_job_has_no_pods_gets_a_new_name_too(team, strategy):
    team.add_node("devicePlugin")
    with team.operator():
        team.apply(restartStrategy=strategy)
        first = team.start()
        team.edit(suspend=True)
        team.wait(phase="Suspended")
        team.api("DELETE", team.secret_of(first[0]))
        team.api("DELETE", f"{team.core}/services/{first[0]['spec']['subdomain']}")
        team.edit(suspend=False)
        the_new_secret(team, team.pods(other_than=first), first)


def test_after_an_upgrade_a_pod_that_is_replaced_in_place_gets_the_sidecar_of_those_that_remain(team):
    def images(pods):
        return {container["image"] for pod in pods for container in pod["spec"]["initContainers"]}

    team.add_node("devicePlugin")
    with team.operator():
        team.apply(workers=[{"cpuRanks": 1, "replicas": 2}], restartStrategy="InPlace")
        before = team.start()
    with team.operator(sidecar_image="newer"):
        team.api("DELETE", f"{pods_in(team.name)}/{before[0]['metadata']['name']}")
        replacement = team.pods(count=1, other_than=before)
        assert images(replacement) == images(before) == {"sidecar"}
        assert replacement[0]["metadata"]["annotations"]["gradkeel.io/sidecar-image"] == "sidecar"
        team.edit(suspend=True)
        team.wait(phase="Suspended")
        team.edit(suspend=False)
        assert images(team.pods(other_than=before + replacement)) == {"newer"}
