"""Which jobs and changes the CRD's rules accept, on a real API server with no operator."""

import copy
import json
import re
import uuid

import pytest
import yaml

from support.api_server import api_server, jobs_in
from support.bad_jobs import BAD_JOBS, GOOD_JOBS
from support.jobs import ROOT, job

JOBS = jobs_in("default")
CRD = yaml.safe_load((ROOT / "crds/trainingjobs.yaml").read_text())
FIELDS = CRD["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
ELASTIC = {"cpuRanks": 1, "minReplicas": 2, "replicas": 3}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api")) as server:
        yield server


class StoredJob:
    def __init__(self, api, phase=None, **spec):
        self.api = api
        self.document = api("POST", JOBS, job(["true"], name=f"job-{uuid.uuid4()}", **spec))
        self.path = f"{JOBS}/{self.document['metadata']['name']}"
        if phase:
            self.document = api("PATCH", f"{self.path}/status", {"status": {"phase": phase}})

    def refusals(self, **spec):
        """The causes for which the patch is refused. The job stays as it is either way."""
        status, answer = self.api.request("PATCH", f"{self.path}?dryRun=All", {"spec": spec})
        if status == 200:
            return []
        assert self.api.request("PATCH", self.path, {"spec": spec})[0] == status
        assert self.api("GET", self.path) == self.document
        return [f"{cause['field']}: {cause['message']}" for cause in json.loads(answer)["details"]["causes"]]

    def refusal(self, **spec):
        (only,) = self.refusals(**spec)
        return only


def test_the_crd_has_no_key_and_no_column_twice():
    """Helm and kubectl take the last of two keys, and kustomize refuses the file."""

    class Strict(yaml.SafeLoader):
        def construct_mapping(self, node, deep=False):
            keys = [key.value for key, _ in node.value]
            assert len(keys) == len(set(keys)), str(node.start_mark)
            return super().construct_mapping(node, deep)

    (version,) = yaml.load((ROOT / "crds/trainingjobs.yaml").read_text(), Strict)["spec"]["versions"]
    columns = [column["name"] for column in version["additionalPrinterColumns"]]
    assert len(columns) == len(set(columns))


@pytest.mark.parametrize("document", GOOD_JOBS)
def test_a_good_job_is_accepted(api, document):
    api("POST", f"{JOBS}?dryRun=All&fieldValidation=Strict", document)


def test_a_refused_change_names_its_field_and_no_other(api):
    spec = {"workers": [{"gpuCount": 2}], "fatalExitCodes": [3]}
    stored = StoredJob(api, **spec)
    suspended, stopping, finished = (
        StoredJob(api, phase, suspend=True, **spec) for phase in ("Suspended", "Running", "Failed")
    )
    free = {"suspend": True} | {name: 5 for name in FIELDS if "Seconds" in name}
    fixed = {
        "workers": [{"gpuCount": 3}],
        "template": {"spec": {"tolerations": [{"key": "a", "operator": "Exists"}]}},
        "code": {"secrets": ["a"]},
        "sidecar": {"image": "x"},
        "launch": "perPod",
        "gpuVisibility": "own",
        "encryption": "tls",
        "masterPort": 1,
        "restartStrategy": "InPlace",
        "warmStandby": False,
        "backoffLimit": 9,
        "fatalExitCodes": None,
    }
    aggregation = {"mode": "none", "intercept": True, "watch": False, "mps": True, "placement": {"exclude": [1]}}
    aggregation["compression"] = "bfloat16"
    assert set(FIELDS) == {*free, *fixed, "aggregation"}
    assert set(FIELDS["aggregation"]["properties"]) == set(aggregation)
    changes = {name: {name: value} for name, value in fixed.items()}
    changes |= {f"aggregation.{name}": {"aggregation": {name: value}} for name, value in aggregation.items()}
    for path, change in changes.items():
        refusal = stored.refusal(**change)
        assert refusal.startswith(f"spec.{path}: ")
        assert "cannot be changed unless the job is suspended; suspend it first" in refusal
        assert suspended.refusals(**change) == suspended.refusals(suspend=False, **change) == []
        assert "until the operator has suspended the job" in stopping.refusal(**change)
        assert "since the job has finished" in finished.refusal(**change)
    assert stored.refusals(**free) == stopping.refusals(**free) == finished.refusals(**free) == []


def test_a_placement_can_be_neither_changed_nor_removed(api):
    stored = StoredJob(api, aggregation={"placement": {"exclude": [0]}})
    for placement in (None, {"exclude": [1]}):
        assert "cannot be changed" in stored.refusal(aggregation={"placement": placement})


def test_a_job_stored_without_a_field_may_spell_out_its_default(api):
    stored = StoredJob(api)
    aggregation = {"watch": True, "intercept": False, "mps": False, "mode": "sidecar"}
    assert stored.refusals(aggregation=aggregation, restartStrategy="Recreate", warmStandby=True) == []
    assert stored.refusals(launch="perRank", gpuVisibility="pod", masterPort=29500) == []
    assert stored.refusals(aggregation={"compression": "none"}, encryption="none") == []


def test_a_job_stored_with_the_former_default_of_replicas_can_be_applied_again(api):
    assert StoredJob(api, workers=[{"cpuRanks": 1, "replicas": 1}]).refusals(workers=[{"cpuRanks": 1}]) == []


def test_no_field_inside_a_list_has_a_default():
    """With one, kubectl apply would never say "unchanged"."""

    def defaults(schema, in_list):
        inner = [(each, in_list) for each in schema.get("properties", {}).values()]
        inner += [(schema["items"], True)] if "items" in schema else []
        return [schema] * (in_list and "default" in schema) + [found for each in inner for found in defaults(*each)]

    assert defaults({"properties": FIELDS}, False) == []


def test_a_refused_change_to_a_worker_names_its_field(api):
    resources = {"limits": {"memory": "1Gi"}}
    workers = [{"node": "a", "gpus": [0, "GPU-1"]}, {"gpuCount": 1, "resources": resources}, ELASTIC]
    stored = StoredJob(api, workers=workers, restartStrategy="InPlace")
    suspended, stopping = (
        StoredJob(api, phase, workers=workers, restartStrategy="InPlace", suspend=True) for phase in (None, "Running")
    )
    changes = [
        (0, "gpus", [1, "GPU-1"]),
        (0, "gpus", [0, "GPU-2"]),
        (0, "node", "b"),
        (1, "node", "a"),
        (1, "gpuCount", 2),
        (1, "replicas", 2),
        (1, "minReplicas", 1),
        (1, "resources", {"limits": {"memory": "2Gi"}}),
        (1, "resources", None),
        (2, "resources", resources),
        (2, "cpuRanks", 2),
        (2, "minReplicas", 1),
        (2, "minReplicas", None),
    ]
    assert {name for _, name, _ in changes} == set(FIELDS["workers"]["items"]["properties"])
    for entry, name, value in changes:
        changed = copy.deepcopy(workers)
        changed[entry][name] = value
        assert f": {name} cannot be changed" in stored.refusal(workers=changed)
        assert suspended.refusals(workers=changed) == []
        assert "until the operator has suspended the job" in stopping.refusal(workers=changed)
    for changed in (workers[1:], [*workers, ELASTIC]):
        assert "the number of entries cannot be changed" in stored.refusal(workers=changed)
    assert stored.refusals(workers=None)


def test_replicas_can_change_within_its_limits_where_there_is_min_replicas(api):
    stored = StoredJob(api, workers=[{"cpuRanks": 1}, ELASTIC | {"cpuRanks": 16}], restartStrategy="InPlace")

    def resized(replicas):
        return [{"cpuRanks": 1}, ELASTIC | {"cpuRanks": 16, "replicas": replicas}]

    for replicas in (2, 4, 1023):
        assert stored.refusals(workers=resized(replicas)) == []
    assert "is above replicas" in stored.refusal(workers=resized(1))
    assert "at most 16384 ranks" in stored.refusal(workers=resized(1024))


@pytest.mark.parametrize("limit", ["hangTimeoutSeconds", "stallTimeoutSeconds"])
def test_in_place_a_limit_that_pods_hold_changes_only_with_a_suspension(api, limit):
    running = StoredJob(api, restartStrategy="InPlace", **{limit: 5})
    for seconds in (6, None):
        assert re.match(f"spec.{limit}: .*suspend it", running.refusal(**{limit: seconds}))
    assert running.refusals(suspend=True, **{limit: 6}) == []
    assert StoredJob(api, restartStrategy="InPlace", suspend=True).refusals(suspend=False, **{limit: 6}) == []


def test_the_rules_stay_within_their_budget_for_the_largest_job(api):
    resources = {"limits": {"cpu": 1, "memory": "1Gi"}}
    workers = [{"node": f"node-{i}", "gpus": list(range(16)), "resources": resources} for i in range(1023)]
    workers.append(ELASTIC)
    placement = {"exclude": list(range(16000)), "reserved": {str(rank): "1Gi" for rank in range(1024)}}
    stored = StoredJob(api, workers=workers, restartStrategy="InPlace", aggregation={"placement": placement})
    assert stored.refusals(workers=[*workers[:-1], ELASTIC | {"replicas": 4}], suspend=True) == []
    stopping = StoredJob(api, "Running", **stored.document["spec"], suspend=True)
    assert stopping.refusals(suspend=False) == []


@pytest.mark.parametrize(("document", "path", "remedy"), BAD_JOBS)
def test_a_bad_job_is_refused_with_its_path_and_remedy(api, document, path, remedy):
    status, answer = api.request("POST", f"{JOBS}?dryRun=All&fieldValidation=Strict", document)
    assert status in (400, 422)
    assert path in json.loads(answer)["message"]
    assert remedy in json.loads(answer)["message"]
