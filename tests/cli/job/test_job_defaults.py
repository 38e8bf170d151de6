"""How the chart's jobDefaults are merged into a job, as `gradkeel render --values` shows it."""

import json

import pytest

from support.chart import render
from support.jobs import gradkeel, job, write


def run(folder, document, values, *command):
    return gradkeel(
        *(command or ["render", "--output=json"]), "-", "--values", write(folder, values), stdin=json.dumps(document)
    )


def pod_with(folder, document, values):
    result = run(folder, document, values)
    assert result.returncode == 0, result.stderr
    return next(each for each in json.loads(result.stdout)["items"] if each["kind"] == "Pod")


def in_pod(trainer=None, **pod):
    return {"jobDefaults": {"template": {"spec": {"containers": [trainer or {}], **pod}}}}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_a_job_gets_the_entries_that_it_lacks_and_keeps_its_own_whole(tmp_path):
    claim = {"persistentVolumeClaim": {"claimName": "shared"}}
    values = in_pod(
        {
            "env": variables(CACHE="/cache", LEVEL="chart"),
            "volumeMounts": [{"name": "cache", "mountPath": "/cache"}, {"name": "data", "mountPath": "/data"}],
        },
        volumes=[{"name": "cache", **claim}, {"name": "data", **claim}],
        tolerations=[{"key": "a", "operator": "Exists"}, {"key": "b", "operator": "Exists"}],
        nodeSelector={"pool": "chart", "zone": "chart"},
        priorityClassName="chart",
        schedulerName="chart",
    )
    values["jobDefaults"]["template"]["spec"]["containers"].append({"name": "logs", "image": "shipper"})
    own = job(
        ["true"],
        trainer={"env": variables(LEVEL="$(CACHE)/own"), "volumeMounts": [{"name": "data", "mountPath": "/data/"}]},
        pod={
            "volumes": [{"name": "data", "emptyDir": {}}],
            "tolerations": [{"key": "b", "value": "own"}],
            "nodeSelector": {"pool": "own"},
            "priorityClassName": "own",
        },
    )
    spec = pod_with(tmp_path, own, values)["spec"]
    trainer, other = spec["containers"]
    assert other["image"] == "shipper"
    assert [each for each in trainer["env"] if each["name"] in ("CACHE", "LEVEL")] == variables(
        CACHE="/cache", LEVEL="$(CACHE)/own"
    )
    assert [each["mountPath"] for each in trainer["volumeMounts"]][:3] == ["/data/", "/cache", "/dev/shm"]
    assert spec["volumes"][:2] == [{"name": "data", "emptyDir": {}}, {"name": "cache", **claim}]
    assert spec["tolerations"] == [{"key": "b", "value": "own"}, {"key": "a", "operator": "Exists"}]
    assert spec["nodeSelector"] == {"pool": "own", "zone": "chart"}
    assert (spec["priorityClassName"], spec["schedulerName"]) == ("own", "chart")


def test_a_default_request_never_meets_the_jobs_own_limit(tmp_path):
    values = in_pod({"resources": {"requests": {"cpu": 4, "memory": "8Gi", "ephemeral-storage": "1Gi"}}})
    workers = [{"cpuRanks": 1, "resources": {"limits": {"cpu": 1}}}]
    own = job(["true"], workers=workers, trainer={"resources": {"limits": {"memory": "1Gi"}}})
    assert pod_with(tmp_path, own, values)["spec"]["containers"][0]["resources"] == {
        "requests": {"ephemeral-storage": "1Gi"},
        "limits": {"cpu": 1, "memory": "1Gi"},
    }


def test_a_default_queue_makes_a_pod_group_and_the_jobs_own_label_wins(tmp_path):
    label = "kueue.x-k8s.io/queue-name"
    values = {"gradkeel": {"jobDefaults": {"template": {"metadata": {"labels": {label: "chart"}}}}}, "other": {}}
    own = job(["true"])
    labels = pod_with(tmp_path, own, values)["metadata"]["labels"]
    assert (labels[label], "kueue.x-k8s.io/pod-group-name" in labels) == ("chart", True)
    own["metadata"]["labels"] = {label: "own"}
    assert pod_with(tmp_path, own, values)["metadata"]["labels"][label] == "own"


def test_the_charts_test_job_has_the_label_that_keeps_the_defaults_from_it(tmp_path):
    test_job, values = render()["TrainingJob", "gk-test"], in_pod(schedulerName="chart")
    assert "schedulerName" not in pod_with(tmp_path, test_job, values)["spec"]
    del test_job["metadata"]["labels"]["gradkeel.io/job-defaults"]
    assert pod_with(tmp_path, test_job, values)["spec"]["schedulerName"] == "chart"


@pytest.mark.parametrize(("own", "is_encrypted"), [({}, True), ({"encryption": "none"}, False)])
def test_a_job_takes_the_charts_encryption_unless_it_has_its_own(tmp_path, own, is_encrypted):
    # An image that the job names gets flags, so one that is too old for this flag fails.
    document = job(["true"], sidecar={"image": "older"}, **own)
    pod = pod_with(tmp_path, document, {"jobDefaults": {"encryption": "tls"}})
    assert ('"--encryption", "tls"' in json.dumps(pod)) == is_encrypted


def test_a_job_may_mount_a_volume_that_only_the_defaults_have(tmp_path):
    own = job(["true"], trainer={"volumeMounts": [{"name": "data", "mountPath": "/data"}]})
    assert run(tmp_path, own, {}, "validate").returncode == 2
    assert run(tmp_path, own, in_pod(volumes=[{"name": "data", "emptyDir": {}}]), "validate").returncode == 0


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"jobDefaults": {"aggregation": {"mps": True}}}, "jobDefaults make this job invalid: spec.aggregation.mps"),
        ({"jobDefaults": {"backofLimit": 1}}, "jobDefaults make this job invalid: spec.backofLimit"),
        ({"jobDefaults": {"workers": []}}, "jobDefaults: only a job can set workers"),
        ({"jobDefaults": {"launch": "perPod"}}, "launch can have no default"),
        ({"jobDefaults": []}, "jobDefaults: must be a mapping"),
        ({"jobDefault": {}}, "did you mean jobDefaults?"),
    ],
)
def test_bad_defaults_are_named(tmp_path, values, said):
    result = run(tmp_path, job(["true"]), values, "validate")
    assert (result.returncode, said in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("image", ["gradkeel-sidecar:dev", "own:1", "a.io:1/gradkeel-sidecar:1", "a.io/own:1"])
def test_the_sidecars_image_is_the_one_that_helm_would_give(tmp_path, image):
    values = {"registry": "example.com/ml", "tag": "v2", "sidecar": {"image": image}}
    words = render(**values)["Deployment", "gk-operator"]["spec"]["template"]["spec"]["containers"][0]["args"]
    install = pod_with(tmp_path, job(["true"]), values)["spec"]["initContainers"][0]
    assert install["image"] == words[words.index("--sidecar-image") + 1]
