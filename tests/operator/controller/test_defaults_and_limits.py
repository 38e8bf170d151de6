"""The chart's jobDefaults, and a namespace's LimitRanges and quotas, with a real API server and its admission.

There are no kubelets, so the tests write the pods' status.
"""

import json

import pytest

from support import operator_jobs
from support.api_server import pods_in
from support.chart import render
from support.jobs import gradkeel, job, wait_for


def deployment(**values):
    return render(**values)["Deployment", "gk-operator"]


def chart_flags(**values):
    """As a kubelet passes them."""
    words = deployment(**values)["spec"]["template"]["spec"]["containers"][0]["args"]
    names = [name for name in ("--sidecar-settings", "--job-defaults") if name in words]
    return [f"{name}={words[words.index(name) + 1].replace('$$', '$')}" for name in names]


class Team(operator_jobs.Team):
    def operator(self, **values):
        return super().operator("--identity=one", *chart_flags(**values))

    def apply(self, name, pod=None, **more):
        document = job(["true"], [1], name=name, pod={"nodeName": "node", **(pod or {})}, **more)
        if "backoffLimit" not in more:
            del document["spec"]["backoffLimit"]
        self.create(document)

    def status(self, name):
        return self.get(name)["status"]

    def pod(self, name, attempt=0):
        def find():
            status = self.status(name)
            reasons = {each["reason"] for each in status.get("conditions", [])}
            assert not reasons & {"Invalid", "Blocked"}, status["message"]
            path = f"{pods_in(self.name)}?labelSelector=gradkeel.io/job={name},gradkeel.io/attempt={attempt}"
            return status.get("phase") and self.api("GET", path)["items"]

        return wait_for(find, f"the pod of {name}")[0]

    def add(self, resource, spec):
        path = f"/api/v1/namespaces/{self.name}/{resource}"
        self.api("POST", path, {"metadata": {"name": "rules"}, "spec": spec})
        if hard := spec.get("hard"):  # as the quota controller would
            self.api("PATCH", f"{path}/rules/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})

    def refuses(self, resources):
        pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"name": "c", "image": "i", "resources": resources}]}}
        return self.api.request("POST", f"{pods_in(self.name)}?dryRun=All", pod)[0] >= 400


@pytest.fixture
def team(api):
    return Team(api)


def defaults(value, **spec):
    return {**spec, "template": {"spec": {"containers": [{"env": [{"name": "FROM", "value": value}]}]}}}


def variable(pod):
    return next((each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == "FROM"), None)


def test_a_job_keeps_the_defaults_that_it_arrived_with_through_later_attempts(team):
    with team.operator():
        team.apply("before")
        before = team.pod("before")
    with team.operator(jobDefaults=defaults("$(POD_NAME) $$", backoffLimit=1, ttlSecondsAfterFinished=0)):
        team.apply("first")
        team.apply("own", backoffLimit=0, ttlSecondsAfterFinished=999)
        first = team.pod("first")
        team.report(team.pod("own"), trainer=1)
        assert team.wait("own", phase="Failed")["restarts"] == 0
    with team.operator(jobDefaults=defaults("second", backoffLimit=0)):
        team.apply("second")
        team.report(before, trainer=1)
        team.report(first, trainer=1)
        assert variable(team.pod("second")) == "second"
        assert variable(team.pod("before", 1)) is None
        again = team.pod("first", 1)
        assert variable(first) == variable(again) == "$(POD_NAME) $$"
        assert "backoffLimit" not in team.get("first")["spec"]
        team.report(again, trainer=1)
        wait_for(lambda: team.api.request("GET", team.path("first"))[0] == 404, "the default time to live")


def test_a_field_from_the_defaults_changes_only_while_the_job_is_suspended(team):
    def edit(**spec):
        team.edit(**spec)
        return team.wait()

    with team.operator(jobDefaults={"restartStrategy": "InPlace"}):
        team.apply("job")
        team.pod("job")
        assert "inPlace" in edit(restartStrategy="Recreate")
        edit(suspend=True)
        team.wait("job", phase="Suspended")
        assert "inPlace" not in edit(suspend=False)


def test_defaults_that_make_a_job_invalid_are_named_and_disturb_no_other(team):
    pod = {"volumes": [{"name": "data", "emptyDir": {"medum": "Memory"}}]}
    sound = {"volumes": [{"name": "data", "emptyDir": {}}]}
    with team.operator(jobDefaults={"aggregation": {"intercept": True}, "template": {"spec": pod}}):
        team.apply("by-the-operator", sound, aggregation={"mode": "none"})
        team.apply("by-the-api-server")
        team.apply("own-fault", {**sound, "dnsPolicy": "Wrong"})
        team.apply("fine", sound)
        for name, cause in [("by-the-operator", "spec.aggregation.intercept"), ("by-the-api-server", "medum")]:
            message = team.wait(name, phase="Failed")["message"]
            assert message.startswith("the chart's jobDefaults (see status.defaults) make this job invalid")
            assert cause in message
        message = team.wait("own-fault", phase="Failed")["message"]
        assert ("dnsPolicy" in message, "make this job invalid" in message) == (True, False)
        team.pod("fine")


def test_a_default_that_names_what_does_not_exist_makes_jobs_wait_and_is_named(team):
    with team.operator(jobDefaults={"template": {"spec": {"priorityClassName": "absent"}}}):
        team.apply("cpu")
        team.create(job(["true"], name="gpu", workers=[{"gpuCount": 1}]))
        for name in ("cpu", "gpu"):
            assert "jobDefaults (see status.defaults) make this job wait" in team.wait(name, "absent")["message"]


def test_the_defaults_are_not_blamed_when_another_child_is_refused(team):
    team.add("resourcequotas", {"hard": {"services": "0"}})
    services = f"/api/v1/namespaces/{team.name}/services?dryRun=All"
    service = {"metadata": {"name": "s"}, "spec": {"clusterIP": "None"}}
    wait_for(lambda: b"exceeded quota" in team.api.request("POST", services, service)[1], "the quota")
    with team.operator(jobDefaults=defaults("chart")):
        team.apply("job")
        assert "jobDefaults" not in team.wait(saying="exceeded quota")["message"]


def test_render_shows_the_installed_releases_defaults_or_those_that_a_job_has(team):
    team.api.add_namespace("system")
    team.api("POST", "/apis/apps/v1/namespaces/system/deployments", deployment(jobDefaults=defaults("$(A) $$")))
    with team.operator(jobDefaults=defaults("older")):
        team.apply("job")
        team.pod("job")
    for document, value in [(job(["true"]), "$(A) $$"), (team.get("job"), "older")]:
        flags = ["--release=system/gk", "--kubeconfig", team.api.kubeconfig("default")]
        result = gradkeel("render", "-", "--output=json", *flags, stdin=json.dumps(document))
        assert result.returncode == 0, result.stderr
        assert variable(json.loads(result.stdout)["items"][-1]) == value


LIMITS = {"limits": {"cpu": "4", "memory": "8Gi"}}
BURSTABLE = {"requests": {"cpu": "2", "memory": "4Gi"}, **LIMITS}


def added(pod):
    """The resources of the install container, and of the sidecar."""
    return [each["resources"] for each in pod["spec"]["initContainers"][-2:]]


def test_a_guaranteed_pod_stays_so_and_any_other_gets_no_limit(team):
    with team.operator():
        team.apply("plain", trainer={"resources": LIMITS})
        team.apply("snapshots", trainer={"resources": LIMITS}, sidecar={"resources": {"requests": {"memory": "42Gi"}}})
        team.apply("small", trainer={"resources": {"limits": {"cpu": 0.5, "memory": "2e8"}}})
        team.apply("burstable", trainer={"resources": BURSTABLE})
        team.apply("init", {"initContainers": [{"name": "a", "image": "a"}]}, trainer={"resources": LIMITS})
        for name, cpu, memory in [("plain", "1", "1Gi"), ("snapshots", "1", "42Gi"), ("small", "500m", "200M")]:
            pod = team.pod(name)
            assert pod["status"]["qosClass"] == "Guaranteed"
            assert added(pod)[1]["limits"] == {"cpu": cpu, "memory": memory}
        for name in ("burstable", "init"):
            assert added(team.pod(name)) == [{"requests": {"cpu": "100m", "memory": "64Mi"}}] * 2


def test_a_job_that_an_earlier_release_began_gets_the_same_pods_as_before(team):
    team.apply("old", trainer={"resources": LIMITS})
    team.api("PATCH", team.path("old") + "/status", {"status": {"phase": "Pending"}})
    with team.operator(jobDefaults=defaults("new")):
        pod = team.pod("old")
        team.wait("old")
    assert (variable(pod), "limits" in added(pod)[1]) == (None, False)
    assert "sidecar.istio.io/nativeSidecar" not in pod["metadata"]["annotations"]
    shown = gradkeel("render", "-", "--output=json", stdin=json.dumps(team.get("old")))
    assert added(json.loads(shown.stdout)["items"][-1]) == added(pod)


def container_range(**item):
    return "limitranges", {"limits": [{"type": "Container", **item}]}


@pytest.mark.parametrize(
    ("rule", "trainer", "sidecar"),
    [
        (
            ("resourcequotas", {"hard": {"limits.cpu": "99", "limits.memory": "99Gi"}}),
            BURSTABLE,
            {"requests": {"cpu": "100m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        ),
        (
            container_range(min={"cpu": "250m", "memory": "2Gi"}),
            BURSTABLE,
            {"requests": {"cpu": "250m", "memory": "2Gi"}},
        ),
        (
            container_range(maxLimitRequestRatio={"cpu": "3", "memory": "2"}),
            BURSTABLE,
            {"requests": {"cpu": "334m", "memory": "512Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}},
        ),
        (
            container_range(max={"cpu": "50m"}, default={"memory": "256Mi"}, defaultRequest={"memory": "128Mi"}),
            {},
            {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "50m", "memory": "256Mi"}},
        ),
    ],
    ids=["quota", "min", "ratio", "max-and-default"],
)
def test_the_added_containers_pass_a_namespaces_rules(team, rule, trainer, sidecar):
    team.add(*rule)
    wait_for(lambda: team.refuses({"requests": {"cpu": "100m", "memory": "64Mi"}}), "the rule to refuse the chart's")
    with team.operator():
        team.apply("job", trainer={"resources": trainer})
        assert added(team.pod("job"))[1] == sidecar


def test_a_limit_ranges_max_does_not_become_a_guaranteed_sidecars_request(team):
    team.add(*container_range(max={"cpu": "64", "memory": "512Gi"}))
    wait_for(lambda: team.refuses({"limits": {"cpu": "65"}}), "the LimitRange")
    with team.operator():
        team.apply("job", trainer={"resources": LIMITS})
        assert [each["requests"] for each in added(team.pod("job"))] == [{"cpu": "1", "memory": "1Gi"}] * 2


def test_a_default_limit_gives_way_to_the_snapshots_and_to_the_install_containers_copy(team):
    team.add(*container_range(default={"memory": "32Mi"}))
    team.add("resourcequotas", {"hard": {"cpu": "99"}})
    wait_for(lambda: team.refuses({}), "the quota")
    with team.operator():
        team.apply("job", trainer={"resources": BURSTABLE})
        team.apply(
            "snapshots", trainer={"resources": BURSTABLE}, sidecar={"resources": {"requests": {"memory": "42Gi"}}}
        )
        assert [each["limits"] for each in added(team.pod("job"))] == [{"memory": "1Gi"}, {"memory": "64Mi"}]
        assert added(team.pod("snapshots"))[1] == {
            "requests": {"cpu": "100m", "memory": "42Gi"},
            "limits": {"memory": "42Gi"},
        }
