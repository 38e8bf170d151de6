"""What only real kubelets can show: how they report pods that cannot start, and that pods use a new Secret."""

import pytest

from support.cluster import Namespace
from support.jobs import job, wait_for

ABSENT = {"name": "absent"}
INIT = {"name": "fetch", "image": "gradkeel-example:dev", "command": ["true"]}
# For each job: what its status must name, and its settings.
CANNOT_START = {
    "image": ("ErrImageNeverPull", {"trainer": {"image": "absent", "imagePullPolicy": "Never"}}),
    "init": (
        'configmap "absent" not found',
        {"pod": {"initContainers": [{**INIT, "envFrom": [{"configMapRef": ABSENT}]}]}, "restartStrategy": "InPlace"},
    ),
    "volume": (
        'secret "absent" not found',
        {
            "pod": {"volumes": [{"name": "keys", "secret": {"secretName": "absent"}}]},
            "trainer": {"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]},
        },
    ),
}


@pytest.fixture(scope="module")
def jobs(cluster):
    space = Namespace("neighbours")
    space.create()
    for name, (_, settings) in CANNOT_START.items():
        space.apply(job(["true"], name=name, workers=[{"gpuCount": 1}], startTimeoutSeconds=5, **settings))
    space.apply(job(["sleep", "999"], [1, 1], name="renewed", restartStrategy="InPlace"))
    yield space
    print(space.kubectl("get", "trainingjobs,pods,events", "-o", "wide"))
    space.kubectl("delete", "trainingjobs", "--all", "--cascade=foreground")
    space.kubectl("delete", "namespace", space.name, "--wait=false")


@pytest.mark.parametrize("name", CANNOT_START)
def test_a_job_that_cannot_start_releases_its_gpus_and_names_the_cause(jobs, name):
    def requeued():
        status = jobs.status(name)
        return status if status.get("requeued") and CANNOT_START[name][0] in status["message"] else None

    status = wait_for(requeued, "the job to be requeued")
    assert (status["gpuAssignment"]["reserved"], status["failures"]) == (False, 0)
    jobs.kubectl("delete", "trainingjob", name)


def test_a_job_whose_secret_and_service_are_deleted_runs_again_after_it_loses_a_pod(jobs):
    before = {rank["pod"] for rank in jobs.wait("Running", "renewed")["ranks"]}
    base = jobs.pods("renewed")[0]["spec"]["subdomain"]
    jobs.kubectl("delete", f"secret/{base}", f"service/{base}")
    jobs.kubectl("delete", "pod", max(before), "--wait=false")

    def runs_on_new_pods():
        status = jobs.status("renewed")
        return status["phase"] == "Running" and before.isdisjoint(rank["pod"] for rank in status["ranks"])

    wait_for(runs_on_new_pods, "new pods that reach each other")
    assert jobs.status("renewed")["failures"] == 0
    assert jobs.get("service", base)["spec"]["clusterIP"] == "None"
