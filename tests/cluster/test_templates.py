"""References, the pod's variables, an uploader, a misspelt field and an edit, with real kubelets."""

from support.cluster import ON_EACH_NODE
from support.jobs import job, shell

IMAGE = "gradkeel-example:dev"
UPLOAD = (
    "until test -s /gradkeel/trainer/exit-code; do sleep 0.2; done; echo $GROUP_RANK $(cat /gradkeel/trainer/exit-code)"
)


def test_a_template_means_what_it_means_in_a_job(namespace):
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}, "stringData": {"t": "$(RANK)$$"}}
    env = [
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "token", "key": "t"}}},
        {"name": "OUT", "value": "out-$(RANK)"},
    ]
    words = ["$(MASTER_ADDR):$(MASTER_PORT)", "$(RANK)/$(WORLD_SIZE)", "$$(RANK)", "$(TOKEN)"]
    trainer = {"args": ["sh", *words], "env": env}
    first = {"name": "first", "image": IMAGE, "command": ["echo", "$(GROUP_RANK)/$(WORLD_SIZE)"]}
    command = shell('echo "$@" $OUT $(echo own)')
    document = job(
        command, [1], trainer=trainer, pod={"initContainers": [first]}, suspend=True, finishTimeoutSeconds=200
    )
    document["spec"]["template"]["spec"]["containers"].append({"name": "up", "image": IMAGE, "command": shell(UPLOAD)})
    typo = job(["true"], [1], "typo", pod={"nodeSelectors": {"pool": "absent"}})
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": [secret, document, typo]})
    namespace.wait("Suspended")

    document["spec"] |= {"workers": [ON_EACH_NODE[0], ON_EACH_NODE[1] | {"cpuRanks": 2}], "suspend": False}
    assert "configured" in namespace.apply(document)
    assert "unchanged" in namespace.apply(document)
    document["spec"]["masterPort"] = 1234
    assert "spec.masterPort: Invalid value" in namespace.apply(document, check=False)

    status = namespace.wait("Complete")
    assert (status["message"], status["observedGeneration"]) == ("every rank has finished", 2)
    assert sorted(namespace.logs_of("job").splitlines()) == [
        f"[rank {rank}] {status['masterAddr']}:29500 {rank}/3 $(RANK) $(RANK)$$ out-{rank} own" for rank in range(3)
    ]
    assert (namespace.logs(1, "first"), namespace.logs(1, "up")) == ("1/3\n", "1 0\n")
    assert 'unknown field "spec.nodeSelectors"' in namespace.wait("Stalled", "typo")["message"]
