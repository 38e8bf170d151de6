"""The shipped dashboards and alerts, as a real Prometheus answers their queries."""

import functools
import json
import re
import subprocess
import time

import yaml

from support.chart import CHART
from support.jobs import extra

RULES = CHART / "rules/alerts.yaml"
WINDOW = 4  # seconds, for rates
# Those of both dashboards that only tests/charts/test_restart_panels.py reads.
RESTART_PANELS = {
    "Attempt",
    "Mean restart",
    "Restart duration",
    "Restart duration by job",
    "Standby memory",
    "Time spent training",
    "Time spent training by job",
    "Training",
    "World size",
}
# Those that only tests/charts/test_snapshot_panels.py reads.
SNAPSHOT_PANELS = {
    "Age of the newest save",
    "Failed copies and writes",
    "Newest save",
    "Restores",
    "Skipped saves",
    "Snapshot memory",
    "Time in save",
}
# Those that only tests/charts/test_progress_panels.py reads.
PROGRESS_PANELS = {"Done", "Loss", "Step", "Steps", "Time left", "Time per step"}


@functools.cache
def promtool(*arguments, stdin=None):
    result = subprocess.run([extra("promtool", "promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def measured_by(alert):
    """What the alert compares with its threshold."""
    (rule,) = (each for each in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if each["alert"] == alert)
    return re.sub(r" (>|>=|==) [\d.]+$", "", rule["expr"])


class Dashboard:
    """Its queries are evaluated at the time of its creation. `unseen` is the panels that no test has read yet."""

    def __init__(self, name, server, **variables):
        self._model = json.loads((CHART / f"dashboards/gradkeel-{name}.json").read_text())
        self._panels = {panel["title"]: panel for panel in self._model["panels"] if panel["type"] != "row"}
        self._server, self.time = server, time.time()
        self._variables = {"__rate_interval": f"{WINDOW}s", "__range": "3600s"}
        self._variables |= {each["name"]: each.get("allValue") for each in self._model["templating"]["list"]}
        self._variables |= variables
        self.unseen = set(self._panels)

    def _filled(self, text):
        return re.sub(r"\$([a-z_]+)", lambda found: self._variables[found[1]], text)

    def choices(self, variable):
        (query,) = (each["query"] for each in self._model["templating"]["list"] if each["name"] == variable)
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", self._filled(query)).groups()
        return self._server.get(f"label/{label}/values", {"match[]": selector})

    def shows(self, title, unit):
        """The panel's values by their legend; or, where Grafana makes a matrix of them, by row and column."""
        panel, shown = self._panels[title], {}
        self.unseen.discard(title)
        assert panel["fieldConfig"]["defaults"].get("unit") == unit
        matrices = [each["options"] for each in panel.get("transformations", []) if each["id"] == "groupingToMatrix"]
        for target in panel["targets"]:
            for labels, value in self._server.query(self._filled(target["expr"]), self.time):
                name, cell = _in_matrix(*matrices, labels, value) if matrices else (_legend(target, labels), value)
                assert name not in shown, f"{title} has two series named {name}"
                shown[name] = cell
        return shown


def _legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda found: labels.get(found[1], ""), target["legendFormat"]).strip()


def _in_matrix(options, labels, value):
    fields = {**labels, "Value": value}
    return (fields[options["rowField"]].strip(), fields[options["columnField"]]), fields[options["valueField"]]
