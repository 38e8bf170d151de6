"""What the chart renders from its values. tests/cluster/test_release.py installs it."""

import json
import re
import shutil

import pytest
import yaml

from support.chart import CHART, WITH_PROMETHEUS_OPERATOR, helm, render, settings
from support.jobs import ROOT

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
OPERATOR = ("Deployment", "gk-operator")


def operator_pod(objects):
    return objects[OPERATOR]["spec"]["template"]


def flag(objects, name):
    arguments = operator_pod(objects)["spec"]["containers"][0]["args"]
    return arguments[arguments.index(name) + 1]


def kinds(objects):
    return {kind for kind, _ in objects}


def test_the_schema_and_the_manual_have_every_value_and_no_other():
    schema = json.loads((CHART / "values.schema.json").read_text())["properties"]
    described = {name: each.get("properties") for name, each in schema.items() if name != "global"}
    table = (ROOT / "docs/install.md").read_text().split("## Values")[1].split("\n## ")[0]
    documented = [name for cell in re.findall(r"^\|(.*?)\|", table, re.M) for name in re.findall("`(.*?)`", cell)]
    assert sorted(settings(described)) == sorted(documented) == sorted(settings(VALUES))


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"gpuAllocation": "any"}, ["gpuAllocation", "devicePlugin"]),
        ({"operator": {"replica": 3}}, ["operator", "replica"]),
        ({"operator": {"image": ""}}, ["operator", "image"]),
        ({"operator": {"imagePullSecrets": ["plain"]}}, ["imagePullSecrets", "object"]),
        ({"registry": "https://example.com"}, ["registry"]),
        ({"watchNamespace": "a,b"}, ["watchNamespace"]),
        ({"sidecar": {"resources": {"cpu": 1}}}, ["resources", "cpu"]),
        # Without matchLabels it would select every pod.
        ({"networkPolicy": {"metricsFrom": [{"podSelector": {"app": "x"}}]}}, ["podSelector", "app"]),
        ({"monitoring": {"alerts": True, "disabledAlerts": ["Slow"]}}, ["no alert Slow", "GradkeelStraggler"]),
    ],
)
def test_a_bad_value_is_refused_by_name(values, said):
    result = helm("template", CHART, values=values)
    assert result.returncode != 0
    assert all(words in result.stderr for words in said), result.stderr


def test_the_first_releases_values_alone_still_do(tmp_path):
    """As under `helm upgrade --reuse-values`, which drops the new chart's defaults."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shared = {"imagePullPolicy": "Never", "resources": {}}
    first = {
        "gpuAllocation": "direct",
        "operator": {"image": "example.com/operator:1", "logLevel": "debug", **shared},
        "sidecar": {"image": "example.com/sidecar:1", "securityContext": {}, **shared},
    }
    (chart / "values.yaml").write_text(json.dumps(first))
    objects = render(*WITH_PROMETHEUS_OPERATOR, chart=chart)
    assert (objects[OPERATOR]["spec"]["replicas"], flag(objects, "--gpu-allocation")) == (1, "direct")
    assert "CustomResourceDefinition" in kinds(objects)
    assert "ConfigMap" in kinds(render("--set=dashboards.enabled=true", chart=chart))
    notes = helm("install", "gk", chart, "--dry-run=client", values={})
    assert (notes.returncode, "has no effect" in notes.stdout.split("NOTES:")[-1]) == (0, False), notes.stderr


def test_registry_and_tag_leave_other_peoples_images_alone():
    def images(**values):
        objects = render(registry="example.com:5000/ml/", **values)
        return operator_pod(objects)["spec"]["containers"][0]["image"], flag(objects, "--sidecar-image")

    assert images() == ("example.com:5000/ml/gradkeel-operator:dev", "example.com:5000/ml/gradkeel-sidecar:dev")
    assert images(tag="1.0", sidecar={"image": "example.org/own:2"}) == (
        "example.com:5000/ml/gradkeel-operator:1.0",
        "example.org/own:2",
    )
    # As an installation from before those two values has them.
    whole = {part: {"image": f"example.org:5000/gradkeel-{part}:dev"} for part in ("operator", "sidecar")}
    assert images(tag="v2", **whole) == (
        "example.org:5000/gradkeel-operator:v2",
        "example.org:5000/gradkeel-sidecar:v2",
    )


@pytest.mark.parametrize(
    ("values", "same"),
    [
        ({}, True),
        ({"registry": "example.com/ml", "tag": "v2"}, True),
        ({"sidecar": {"image": "gradkeel-sidecar:older"}}, False),
        ({"operator": {"image": "gradkeel-operator:newer"}}, False),
        ({"tag": "v2", "sidecar": {"image": "example.org/own:v2"}}, False),
    ],
)
def test_the_operator_is_told_whether_the_sidecars_image_is_of_its_release(values, same):
    variables = operator_pod(render(**values))["spec"]["containers"][0]["env"]
    assert ({"name": "GRADKEEL_SIDECAR_SAME_RELEASE", "value": "true"} in variables) == same


def test_scheduling_settings_reach_the_operators_pods_and_cannot_break_its_selector():
    placement = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {**VALUES["operator"]["nodeSelector"], "pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "priorityClassName": "high",
    }
    labels = {"team": "ml", "app.kubernetes.io/name": "other"}
    own = {"podLabels": labels, "podAnnotations": {"a": "b"}, "resources": {"limits": {"memory": "1Gi"}}}
    pod = operator_pod(render(operator={**placement, **own}))
    assert {name: pod["spec"][name] for name in placement} == placement
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    selector = {"app.kubernetes.io/name": "gradkeel", "app.kubernetes.io/instance": "gk"}
    assert pod["metadata"]["labels"] == {"team": "ml", **selector}
    assert pod["metadata"]["annotations"]["a"] == "b"


@pytest.mark.parametrize(
    ("values", "gone"),
    [
        ({"operator": {"replicas": 1}}, ["gk-operator"]),
        ({"operator": {"disruptionBudget": False}}, ["gk-operator"]),
        ({"installCRD": False}, ["trainingjobs.gradkeel.io"]),
        ({"aggregateRoles": False}, ["gk-edit", "gk-view"]),
        ({"monitoring": {"podMonitors": False}}, ["gk-jobs", "gk-operator"]),
        ({"monitoring": {"alerts": False}}, ["gk-alerts"]),
    ],
)
def test_a_part_can_be_left_out(values, gone):
    left = render(*WITH_PROMETHEUS_OPERATOR, **values)
    assert sorted(name for _, name in render(*WITH_PROMETHEUS_OPERATOR).keys() - left.keys()) == gone


def test_the_prometheus_operators_kinds_come_only_where_they_are_served_or_asked_for():
    theirs = {"PodMonitor", "PrometheusRule"}
    assert not theirs & kinds(render())
    objects = render(monitoring={"podMonitors": True, "alerts": True, "labels": {"release": "stack"}})
    assert [each["metadata"]["labels"]["release"] for each in objects.values() if each["kind"] in theirs] == [
        "stack"
    ] * 3


def test_in_one_namespace_the_operator_only_reads_nodes_and_gpu_listings_beyond_it():
    objects = render("--skip-tests", watchNamespace="team", aggregateRoles=False, networkPolicy={"enabled": True})
    (role,) = (each for each in objects.values() if each["kind"] == "ClusterRole")
    assert {(resource, verb) for rule in role["rules"] for resource in rule["resources"] for verb in rule["verbs"]} == {
        (resource, verb)
        for resource in ("nodes", "priorityclasses", "deviceclasses", "resourceslices")
        for verb in ("list", "watch")
    }


def test_with_nobody_to_scrape_it_the_operators_policy_admits_nobody():
    policy = render(networkPolicy={"enabled": True, "metricsFrom": []})["NetworkPolicy", "gk-operator"]["spec"]
    assert (policy["policyTypes"], policy.get("ingress")) == (["Ingress"], None)


@pytest.mark.parametrize(
    ("values", "note"),
    [
        ({}, "No registry is set"),
        ({"watchNamespace": "team"}, "kubectl get trainingjobs -n team"),
        ({"gpuAllocation": "devicePlugin"}, "but not name them"),
        ({"monitoring": {"podMonitors": True}}, "monitoring.labels.release"),
    ],
)
def test_the_notes_say_what_is_left_to_do(values, note):
    assert note in helm("install", "gk", CHART, "--dry-run=client", values=values).stdout.split("NOTES:")[1]


def ignored_values(values):
    result = helm("install", "gk", CHART, "--dry-run=client", values=values)
    assert result.returncode == 0, result.stderr
    return re.findall(r"^Warning: ([^ ,]+).* has no effect, since ", result.stdout.split("NOTES:")[1], re.M)


OWN_IMAGES = {part: {"image": f"example.org/own-{part}:1"} for part in ("operator", "sidecar")}
GRAFANA = {"namespace": "grafana", "labels": {"a": "b"}, "annotations": {"a": "b"}}
ANY_POD = [{"podSelector": {}}]


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ({}, []),
        ({"dashboards": {"enabled": False}, "operator": {"replicas": 1}, "gpuAllocation": "devicePlugin"}, []),
        ({"registry": "example.com", "tag": "dev"}, []),
        ({"registry": "example.com", "tag": "v2", "sidecar": OWN_IMAGES["sidecar"]}, []),
        ({"registry": "example.com", "tag": "v2", **OWN_IMAGES}, ["registry", "tag"]),
        ({"operator": {"podLabels": {"team": "ml", "app.kubernetes.io/instance": "gk"}}}, []),
        ({"operator": {"podLabels": {"app.kubernetes.io/name": "a"}}}, ["operator.podLabels.app.kubernetes.io/name"]),
        ({"directRuntimeClass": "nvidia", "gpuAllocation": "direct"}, []),
        ({"directRuntimeClass": "nvidia"}, ["directRuntimeClass"]),
        ({"sidecar": {"logFormat": "json"}}, []),
        ({"sidecar": {"logFormat": "json"}, "gpuAllocation": "devicePlugin"}, ["sidecar.logFormat"]),
        ({"monitoring": {"podMonitors": True, "interval": "5s", "labels": {"a": "b"}}}, []),
        ({"monitoring": {"alerts": True, "disabledAlerts": ["GradkeelStraggler"], "labels": {"a": "b"}}}, []),
        (
            {"monitoring": {"interval": "5s", "disabledAlerts": ["GradkeelStraggler"], "labels": {"a": "b"}}},
            ["monitoring.disabledAlerts", "monitoring.interval", "monitoring.labels"],
        ),
        ({"dashboards": GRAFANA}, []),
        ({"dashboards": {"enabled": False, **GRAFANA}}, [f"dashboards.{name}" for name in sorted(GRAFANA)]),
        ({"networkPolicy": {"enabled": True, "metricsFrom": ANY_POD}}, []),
        ({"networkPolicy": {"metricsFrom": ANY_POD}}, ["networkPolicy.metricsFrom"]),
    ],
)
def test_the_notes_warn_of_exactly_the_values_that_do_nothing(values, names):
    assert ignored_values(values) == names
