"""Good and bad jobs, which the API server and gradkeel's commands must accept and refuse alike.

Each refusal must name the field's path and the remedy.
"""

import pytest

from support.jobs import job


def _bad(name, path, remedy, *, command=("true",), without=None, **spec):
    document = job(command, **spec)
    if without == "command":
        del document["spec"]["template"]["spec"]["containers"][0]["command"]
    elif without:
        del document["spec"][without]
    return pytest.param(document, path, remedy, id=name)


def _misplaced(name, field, remedy, **placement):
    return _bad(name, f"spec.aggregation.placement.{field}", remedy, aggregation={"placement": placement})


def _without_mps(name, remedy, mode="sidecar", **spec):
    spec.setdefault("workers", [{"gpuCount": 1}])
    return _bad(name, "spec.aggregation.mps", remedy, aggregation={"mode": mode, "mps": True}, **spec)


def _in_place(name, path, remedy, **worker):
    return _bad(name, path, remedy, restartStrategy="InPlace", workers=[worker])


def _misplaced_when_small(name, field, **placement):
    """The job has from three to seven ranks."""
    spec = {
        "workers": [{"cpuRanks": 1}, {"cpuRanks": 2, "minReplicas": 1, "replicas": 3}],
        "restartStrategy": "InPlace",
    }
    path = f"spec.aggregation.placement.{field}"
    return _bad(name, path, "smallest size that minReplicas allows", aggregation={"placement": placement}, **spec)


MIN_REPLICAS = "spec.workers[0].minReplicas"
COMMAND = "spec.template.spec.containers[0].command"
BAD_JOBS = [
    _bad("workers missing", "spec.workers", "add one", without="workers"),
    _bad("workers empty", "spec.workers", "add one", ranks=[]),
    _bad("ranks missing", "spec.workers[0].cpuRanks", "say how many", workers=[{"node": "a"}]),
    _bad("zero ranks", "spec.workers[1].cpuRanks", "must be from 1 to 256", ranks=[1, 0]),
    _bad("negative ranks", "spec.workers[0].cpuRanks", "must be from 1 to 256", ranks=[-2]),
    _bad("zero replicas", "spec.workers[0].replicas", "leave it out", workers=[{"cpuRanks": 1, "replicas": 0}]),
    _bad("negative replicas", "spec.workers[0].replicas", "leave it out", workers=[{"cpuRanks": 1, "replicas": -1}]),
    _bad("too many ranks", "spec.workers", "use fewer", workers=[{"cpuRanks": 200, "replicas": 100}]),
    _bad("template missing", "spec.template.spec.containers", "add a container", without="template"),
    _bad("no containers", "spec.template.spec.containers", "add a container", pod={"containers": []}),
    _bad("command missing", COMMAND, "add one, such as [python, train.py]", without="command"),
    _bad("command empty", COMMAND, "get its Entrypoint and Cmd from `docker image inspect ", command=[]),
    _bad("restart policy", "spec.template.spec.restartPolicy", "set it to Never", pod={"restartPolicy": "OnFailure"}),
    _bad("no code", "spec.code.secrets", "from 1 to 8 Secrets", code={}),
    _bad("too much code", "spec.code.secrets", "from 1 to 8 Secrets", code={"secrets": list("abcdefghi")}),
    _bad("unknown launch", "spec.launch", "perPod", launch="perNode"),
    _bad("port zero", "spec.masterPort", "leave it out", masterPort=0),
    _bad("port taken", "spec.masterPort", "choose another", masterPort=9410),
    _bad("gpus and count", "spec.workers[0]", "keep just one", workers=[{"node": "a", "gpus": [0], "gpuCount": 1}]),
    _bad("gpus and cpus", "spec.workers[0]", "keep just one", workers=[{"node": "a", "gpus": [0], "cpuRanks": 1}]),
    _bad("count and cpus", "spec.workers[0]", "keep just one", workers=[{"gpuCount": 1, "cpuRanks": 1}]),
    _bad("bare number", "spec.workers[0].gpus", "a count or an index?", workers=[{"node": "a", "gpus": 2}]),
    _bad("no gpus", "spec.workers[0].gpus", "such as [2, 3]", workers=[{"gpus": []}]),
    _bad("negative gpu", "spec.workers[0].gpus[1]", "write an index", workers=[{"node": "a", "gpus": [0, -1]}]),
    _bad("part of a gpu", "spec.workers[0].gpus[0]", "not a whole GPU", workers=[{"gpus": ["MIG-1234"]}]),
    _bad("zero gpus", "spec.workers[0].gpuCount", "must be from 1 to 32", workers=[{"gpuCount": 0}]),
    _bad("too many gpus", "spec.workers", "use fewer", workers=[{"gpuCount": 8, "replicas": 3000}]),
    _bad("shared gpus", "spec.workers[0].replicas", "use gpuCount", workers=[{"gpus": ["GPU-1"], "replicas": 2}]),
    _bad("unknown visibility", "spec.gpuVisibility", "own", gpuVisibility="all"),
    _bad("own per pod", "spec.gpuVisibility", "needs launch: perRank", gpuVisibility="own", launch="perPod"),
    _bad("unknown mode", "spec.aggregation.mode", "none", aggregation={"mode": "off"}),
    _bad("unknown compression", "spec.aggregation.compression", "bfloat16", aggregation={"compression": "fp16"}),
    _bad("unknown encryption", "spec.encryption", "tls", encryption="TLS"),
    _bad("encryption as a flag", "spec.encryption", "must be", encryption=True),
    _bad("unserved", "spec.aggregation.intercept", "remove it", aggregation={"mode": "none", "intercept": True}),
    _bad("watch as text", "spec.aggregation.watch", "must be", aggregation={"watch": "false"}),
    _bad(
        "misplaced without the sidecar",
        "spec.aggregation.placement.exclude",
        "use the ranks that exist",
        aggregation={"mode": "none", "placement": {"exclude": [3]}},
    ),
    _without_mps("mps for nothing", "use mode: sidecar", mode="none"),
    _without_mps("mps without gpus", "give a worker gpus", workers=[{"cpuRanks": 1}]),
    _without_mps("mps in two containers", "remove sidecar.container", sidecar={"container": "own"}),
    _without_mps("mps for two users", "as the same user", sidecar={"securityContext": {"runAsUser": 5}}),
    _bad("unknown container", "spec.sidecar.container", "trainer", sidecar={"container": "shared"}),
    _bad(
        "two security contexts",
        "spec.sidecar.securityContext",
        "set it on the trainer",
        sidecar={"container": "trainer", "securityContext": {"runAsUser": 5}},
    ),
    _misplaced("unknown policy", "policy", "pinned", policy="random"),
    _misplaced("pinned to nothing", "ranks", "needs the ranks that own everything", policy="pinned"),
    _misplaced("ranks unpinned", "ranks", "set that policy, or use exclude", ranks=[0]),
    _misplaced("pinned to no such rank", "ranks", "use the ranks that exist", policy="pinned", ranks=[0, 3]),
    _misplaced("negative rank", "exclude[1]", "write a whole number from 0", exclude=[0, -1]),
    _misplaced("no such rank excluded", "exclude", "use the ranks that exist", exclude=[3]),
    _misplaced("all excluded", "exclude", "leave one", exclude=[2, 0, 1]),
    _misplaced("pinned and excluded", "exclude", "choose one", policy="pinned", ranks=[0, 1], exclude=[1]),
    _misplaced("reserved on no such rank", "reserved", "use the ranks that exist", reserved={"3": "1Gi"}),
    _misplaced("reserved by name", "reserved", "each key must be one rank", reserved={"gpu0": "1Gi"}),
    _misplaced("reserved in no unit", "reserved.0", "such as 400Mi", reserved={"0": "400 megs"}),
    _misplaced("negative reserve", "reserved.0", "such as 400Mi", reserved={"0": -1}),
    _misplaced("unknown placement field", "excluded", "unknown field", excluded=[0]),
    _bad("unknown strategy", "spec.restartStrategy", "InPlace", restartStrategy="inPlace"),
    _bad("standby as text", "spec.warmStandby", "must be", restartStrategy="InPlace", warmStandby="false"),
    _in_place("least above most", MIN_REPLICAS, "is above replicas", cpuRanks=1, replicas=2, minReplicas=3),
    _in_place("least above the default", MIN_REPLICAS, "is above replicas", cpuRanks=1, minReplicas=2),
    _in_place("least of zero", MIN_REPLICAS, "must be from 1 to 16384", cpuRanks=1, replicas=2, minReplicas=0),
    _in_place("negative least", MIN_REPLICAS, "must be from 1 to 16384", cpuRanks=1, replicas=2, minReplicas=-1),
    _in_place("least as text", MIN_REPLICAS, "must be", cpuRanks=1, replicas=2, minReplicas="1"),
    _in_place("least of named gpus", MIN_REPLICAS, "use gpuCount", node="a", gpus=[0], minReplicas=1),
    _in_place("too many pods in place", "spec.workers", "at most 2048 pods", cpuRanks=1, replicas=2049, minReplicas=1),
    _bad(
        "elastic by default",
        "minReplicas",
        "needs restartStrategy: InPlace",
        workers=[{"cpuRanks": 1, "minReplicas": 1}],
    ),
    _bad(
        "elastic under Recreate",
        "minReplicas",
        "needs restartStrategy: InPlace",
        workers=[{"cpuRanks": 1}, {"cpuRanks": 1, "minReplicas": 1, "replicas": 2}],
        restartStrategy="Recreate",
    ),
    _misplaced_when_small("pinned to a rank that may go", "ranks", policy="pinned", ranks=[3]),
    _misplaced_when_small("a rank that may go excluded", "exclude", exclude=[3]),
    _misplaced_when_small("all that stay excluded", "exclude", exclude=[0, 1, 2]),
    _misplaced_when_small("reserved on a rank that may go", "reserved", reserved={"3": "1Gi"}),
    _bad("no time to stall", "spec.stallTimeoutSeconds", "leave it out for no limit", stallTimeoutSeconds=0),
    _bad("negative backoff", "spec.backoffLimit", "must be from 0 to 10000", backoffLimit=-1),
    _bad("success is fatal", "spec.fatalExitCodes[1]", "must be from 1 to 255", fatalExitCodes=[3, 0]),
    _bad("signal as a negative code", "spec.fatalExitCodes[0]", "128 plus its number", fatalExitCodes=[-9]),
    _bad("suspend as text", "spec.suspend", "must be", suspend="true"),
    _bad("no time to start", "spec.startTimeoutSeconds", "leave it out for 600", startTimeoutSeconds=0),
    _bad("no time to wait", "spec.hangTimeoutSeconds", "timeout of the process group", hangTimeoutSeconds=0),
    _bad(
        "endless deadline", "spec.activeDeadlineSeconds", "leave it out for no deadline", activeDeadlineSeconds=10**12
    ),
    _bad("no time to finish", "spec.finishTimeoutSeconds", "with the job", finishTimeoutSeconds=0),
    _bad("negative time to live", "spec.ttlSecondsAfterFinished", "to keep the job", ttlSecondsAfterFinished=-1),
    _bad("unknown field", "spec.workers[0].cpuRank", "unknown field", workers=[{"cpuRanks": 1, "cpuRank": 1}]),
]


def _labelled(case, path, remedy, **metadata):
    return pytest.param({**job(["true"]), "metadata": {"name": "job", **metadata}}, path, remedy, id=case)


# The API server words these itself, and `gradkeel run` needs no node.
BAD_ON_A_CLUSTER = [
    _bad("index without node", "spec.workers[0].node", "add the node", workers=[{"gpus": [0]}]),
    _bad("nameless container", "containers[0].name", "", pod={"containers": [{"image": "a", "command": ["a"]}]}),
    _bad("empty sidecar image", "spec.sidecar.image", "", sidecar={"image": ""}),
    _bad("mount without path", "spec.sidecar.volumeMounts[0].mountPath", "", sidecar={"volumeMounts": [{"name": "a"}]}),
    _bad("empty launch", "spec.launch", "perPod", launch=""),
    _labelled("underscore", "metadata.name", "lower", name="my_job"),
    _labelled("misspelt labels", "metadata.lables", "unknown field", lables={"a": "b"}),
    _labelled("spaces in a label", "metadata.labels", "must", labels={"team": "big models"}),
    _labelled("bad label key", "metadata.labels", "must", labels={"a/b/c": "d"}),
]

# The API server stores these, and the operator fails them when it refuses their pods.
BAD_PODS = [
    _bad("no image", "containers[0].image", "is missing", trainer={"image": ""}),
    _bad("container's name", "containers[0].name", "lower-case", trainer={"name": "Trainer"}),
    _bad("no volume", "volumeMounts[0].name", "add it", trainer={"volumeMounts": [{"name": "a", "mountPath": "/a"}]}),
    _bad("gigabytes", "", "4G or 4Gi", trainer={"resources": {"limits": {"memory": "4GB"}}}),
    _bad("own rank", "containers[0].env[0]", "remove it", trainer={"env": [{"name": "RANK", "value": "0"}]}),
    _bad(
        "elastic on one host's network",
        "minReplicas",
        "cannot go with both node and hostNetwork",
        workers=[{"cpuRanks": 1, "node": "a", "minReplicas": 1}],
        restartStrategy="InPlace",
        pod={"hostNetwork": True},
    ),
    _bad("wrong type", "spec.template", "not of the type", workers=[{"cpuRanks": 1, "node": "a"}], pod={"affinity": 1}),
]

ODD_WORDS = ["no", "010", "1e3", "1:30", "2001-01-01", "", "a: b", "#", "-", "--lr=0.1", "a\nb\t", "\u00e9\U0001f600"]
GOOD_JOBS = [
    pytest.param(job(["true"]), id="plain"),
    pytest.param(job(["true"], code={"secrets": ["a", "b"]}), id="code"),
    pytest.param(job(["echo", *ODD_WORDS], name="9." + "long" * 30), id="odd words and name"),
    pytest.param(job(["torchrun", "a.py"], launch="perPod", workers=[{"cpuRanks": 2, "replicas": 2}]), id="per pod"),
    pytest.param(job(["true"], workers=[{"node": "node-1", "gpus": [6, 2]}, {"gpuCount": 1}]), id="GPUs"),
    pytest.param(
        job(
            ["true"],
            workers=[{"gpuCount": 2}],
            aggregation={"mode": "none", "watch": True, "placement": {"exclude": [0]}},
            hangTimeoutSeconds=90,
        ),
        id="watched and placed",
    ),
    pytest.param(
        job(["true"], workers=[{"gpuCount": 1}], aggregation={"mps": True}, sidecar={"container": "trainer"}), id="MPS"
    ),
    pytest.param(
        job(
            ["true"],
            workers=[{"cpuRanks": 2, "resources": {"requests": {"cpu": 0.01, "memory": "1e6"}}}],
            pod={"volumes": [{"name": "data", "emptyDir": {}}], "hostNetwork": True},
            sidecar={"env": [{"name": "A", "value": "b"}], "volumeMounts": [{"name": "data", "mountPath": "/data"}]},
            aggregation={"placement": {"policy": "pinned", "ranks": [1], "reserved": {"0": "400MB"}}},
            hangTimeoutSeconds=90,
        ),
        id="all settings",
    ),
    pytest.param(
        job(
            ["true"],
            workers=[{"cpuRanks": 1}, {"cpuRanks": 2, "minReplicas": 1, "replicas": 3}],
            aggregation={"placement": {"exclude": [0, 2], "reserved": {"2": "1Gi"}}},
            restartStrategy="InPlace",
            warmStandby=False,
            stallTimeoutSeconds=90,
        ),
        id="elastic",
    ),
    pytest.param(job(["true"], aggregation={"compression": "bfloat16"}, encryption="tls"), id="between pods"),
    pytest.param(job(["true"], workers=[{"gpuCount": 1}], restartStrategy="InPlace"), id="GPUs in place"),
]
