"""The values for a platform team: use as a subchart, a proxy, and jobDefaults."""

import json
import shutil

import pytest
import yaml

from support.chart import CHART, WITH_PROMETHEUS_OPERATOR, helm, render
from support.jobs import ROOT


def operator(objects):
    return objects["Deployment", "gk-operator"]["spec"]["template"]["spec"]["containers"][0]


def test_it_works_as_a_subchart(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/gradkeel")
    dependency = {"name": "gradkeel", "version": "*", "condition": "gradkeel.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    shared = {"global": {"domain": "example.com"}}
    assert render(chart=tmp_path, gradkeel={"enabled": True}, **shared) == render()
    assert render(chart=tmp_path, gradkeel={"enabled": False}, **shared) == {}
    names = {name for _, name in render(chart=tmp_path, gradkeel={"fullnameOverride": "training"})}
    assert {name for name in names if not name.startswith("training-")} == {"trainingjobs.gradkeel.io"}


def test_enabled_false_makes_nothing_without_a_parents_condition_too():
    assert render(*WITH_PROMETHEUS_OPERATOR, enabled=False, networkPolicy={"enabled": True}) == {}


def test_the_proxy_reaches_the_operator_and_the_test_that_asks_the_api_server():
    own = {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}
    objects = render(operator={"httpsProxy": "http://a:$(B)@proxy", "noProxy": "10.0.0.0/8,.svc", "env": [own]})
    expected = [
        {"name": "HTTPS_PROXY", "value": "http://a:$$(B)@proxy"},
        {"name": "NO_PROXY", "value": "10.0.0.0/8,.svc"},
    ]
    for container in (operator(objects), objects["Pod", "gk-test"]["spec"]["containers"][0]):
        assert container["env"][-3:] == [*expected, own]


def test_the_runtime_class_reaches_the_operator():
    words = operator(render(gpuAllocation="direct", directRuntimeClass="nvidia"))["args"]
    assert words[words.index("--direct-runtime-class") + 1] == "nvidia"


def test_every_field_of_a_spec_may_have_a_default_unless_the_api_server_fills_it_in():
    crd = yaml.safe_load((ROOT / "crds/trainingjobs.yaml").read_text())
    fields = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    allowed = json.loads((CHART / "values.schema.json").read_text())["definitions"]["jobDefaults"]["properties"]
    assert fields.keys() ^ allowed.keys() == {"workers", "suspend", "code"}
    fields, allowed = (each | each["aggregation"]["properties"] for each in (fields, allowed))
    refused = {name for name, field in allowed.items() if field.get("$ref") == "#/definitions/filledIn"}
    assert {name for name, field in fields.items() if field.get("default")} == refused


def in_pod(**pod):
    return {"template": {"spec": pod}}


@pytest.mark.parametrize(
    ("defaults", "said"),
    [
        ({"backofLimit": 1}, "backofLimit"),
        ({"launch": "perPod"}, "the API server fills this field in"),
        ({"backoffLimit": -1}, "backoffLimit"),
        ({"workers": [{"cpuRanks": 1}]}, "workers"),
        ({"template": {"metadata": {"labels": {"a": 1}}}}, "labels"),
        (in_pod(toleration=[]), "toleration"),
        (in_pod(tolerations={"key": "a"}), "tolerations"),
        (in_pod(volumes=[{"name": "data", "claimName": "data"}]), "claimName"),
        (in_pod(containers=[{"env": [{"name": "A", "value": 1}]}]), "value"),
        (in_pod(containers=[{"command": ["true"]}]), "command"),
        (in_pod(containers=[{}, {"image": "shipper"}]), "name"),
        (in_pod(containers=[{"env": [{"name": "A", "value": "a" * 40000}]}]), "32 KiB"),
    ],
)
def test_malformed_defaults_are_refused_by_name(defaults, said):
    result = helm("template", CHART, values={"jobDefaults": defaults})
    assert (result.returncode != 0, "jobDefaults" in result.stderr, said in result.stderr) == (True,) * 3, result.stderr
