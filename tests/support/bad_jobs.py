"""Jobs that the API server and `gradkeel run` must both refuse, with the path and the remedy that both must give."""

import pytest

from support.jobs import job


def _bad(name, path, remedy, *, command=("true",), without=None, **spec):
    document = job(command, **spec)
    if without == "command":
        del document["spec"]["template"]["spec"]["containers"][0]["command"]
    elif without:
        del document["spec"][without]
    return pytest.param(document, path, remedy, id=name)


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
    _bad("command empty", COMMAND, "add one, such as [python, train.py]", command=[]),
    _bad("restart policy", "spec.template.spec.restartPolicy", "set it to Never", pod={"restartPolicy": "OnFailure"}),
    _bad("unknown launch", "spec.launch", "perPod", launch="perNode"),
    _bad("port zero", "spec.masterPort", "leave it out", masterPort=0),
    _bad("port taken", "spec.masterPort", "choose another", masterPort=9410),
    _bad("unknown field", "spec.workers[0].cpuRank", "unknown field", workers=[{"cpuRanks": 1, "cpuRank": 1}]),
]
