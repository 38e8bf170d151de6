"""`gradkeel validate`, `render` and `top` beside the real API server and operator."""

import copy
import json

from gpu_jobs import places

from support.bad_jobs import BAD_PODS, GOOD_JOBS
from support.cluster import GPU_ALL_REDUCE, in_cluster
from support.jobs import gradkeel, wait_for


def listed(items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def named(document, name):
    return {**copy.deepcopy(document), "metadata": {"name": name}}


def children(namespace):
    found = namespace.get("secrets,services,resourceclaims,pods")["items"]
    return {(each["kind"], each["metadata"]["name"]): each for each in found}


def comparable(stored):
    """The object without the fields that the API server generates, and without the secret's value."""
    for field in ("name", "uid", "resourceVersion", "creationTimestamp", "generation"):
        stored["metadata"].pop(field, None)
    return {**stored, "status": None, "data": sorted(stored.get("data", ()))}


def test_the_operator_fails_the_rest_of_what_validate_refuses(namespace):
    jobs = [named(case.values[0], f"job-{number}") for number, case in enumerate(BAD_PODS)]
    namespace.kubectl("create", "-f", "-", stdin=listed(jobs))
    for each in jobs:
        namespace.wait("Failed", each["metadata"]["name"])
    assert namespace.pods() == []


def test_render_prints_what_the_operator_creates(namespace):
    files = [copy.deepcopy(case.values[0]) for case in GOOD_JOBS]
    for number, each in enumerate(files):
        each["metadata"]["name"] += f"-{number}"
        # The pods never start, and get no volume with a random name.
        each["spec"]["template"]["spec"].update(schedulingGates=[{"name": "test"}], automountServiceAccountToken=False)
        for worker in each["spec"]["workers"]:
            if "minReplicas" in worker:  # pods beyond it would wait for the other entries' nodes
                worker["minReplicas"] = worker["replicas"]
            if "gpuCount" in worker:  # the operator would keep it off node-1, where a job waits for named GPUs
                worker["node"] = "node-0"
    namespace.kubectl("create", "-f", "-", stdin=listed(files))

    def render():
        result = gradkeel("render", "-", "-o", "json", stdin=listed(files))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["items"]

    # With its placeholders, it is fit for a cluster's own checks.
    namespace.kubectl("create", "--dry-run=server", "-f", "-", stdin=listed(render()).replace('"default"', '""'))
    wait_for(lambda: len(children(namespace)) == len(render()), "the jobs' objects")
    for each in files:
        stored = namespace.get("trainingjob", each["metadata"]["name"])
        each.update(metadata=stored["metadata"], status=stored.get("status", {}))
    rendered, created = render(), children(namespace)
    keys = [(each["kind"], each["metadata"]["name"]) for each in rendered]
    assert sorted(keys) == sorted(created)

    # The API server fills in the same defaults as it did for the operator.
    for each in rendered:
        each["metadata"]["name"] += "x"
    template = "jsonpath={@}{'\\n'}"
    lines = namespace.kubectl("create", "--dry-run=server", "-o", template, "-f", "-", stdin=listed(rendered))
    for key, line in zip(keys, lines.splitlines(), strict=True):
        defaulted = json.loads(line)
        defaulted["metadata"].pop("managedFields", None)
        assert comparable(defaulted) == comparable(created.pop(key)), key
    assert not created
    namespace.kubectl("delete", "trainingjobs", "--all")


def test_top_reads_every_pod_through_the_api_server(gpu_jobs, namespace):
    def top(*arguments, **options):
        return in_cluster("gradkeel", "top", "--namespace", namespace.name, *arguments, **options)

    gpu_jobs.apply([{"node": "node-0", "gpus": [5]}, {"node": "node-1", "gpus": [6, 2]}], GPU_ALL_REDUCE)
    status = gpu_jobs.running()
    wait_for(lambda: len(gpu_jobs.output()) == 3, "the sums")
    (found,) = json.loads(top("-o", "json"))["jobs"]
    assert (found["name"], found["phase"], found["silentWorkers"]) == ("job", "Running", [])
    assert places(found) == places(status)
    assert all(rank["memory"]["used"] > 0 for rank in found["ranks"])
    assert found["collectives"]["allreduce"]["calls"] >= 1
    assert "did you mean job?" in top("jbo", check=False)

    # The ranks are in a shell by now. One pod answers for both.
    stacks = ["gradkeel", "stacks", "job", "--namespace", namespace.name]
    wait_for(lambda: in_cluster(*stacks) == "ranks 0-2: no stack (not connected to the sidecar)\n", "the stacks")
    gpu_jobs.finish()
    assert "has no running pod (Succeeded)" in in_cluster(*stacks, check=False)
    assert top("job").startswith(f"job (namespace {namespace.name}): Succeeded")
    assert "no unfinished TrainingJob" in top(check=False)
