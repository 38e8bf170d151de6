"""The chart, as Helm renders it."""

import json
import subprocess

import yaml

from support.jobs import ROOT

CHART = ROOT / "charts/gradkeel"
WITH_PROMETHEUS_OPERATOR = [
    f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")
]


def helm(*arguments, values):
    command = ["helm", *arguments, "--namespace=system", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(*flags, chart=CHART, **values):
    """The objects of a release `gk` in the namespace `system`, by kind and name."""
    result = helm("template", "gk", chart, *flags, values=values)
    assert result.returncode == 0, result.stderr
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each}


def settings(values, prefix=""):
    """The dotted names of a chart's values, down to those that are a user's own objects."""
    for name, value in values.items():
        if not prefix and isinstance(value, dict) and value:
            yield from settings(value, f"{name}.")
        else:
            yield prefix + name
