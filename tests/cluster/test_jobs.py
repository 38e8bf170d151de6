"""Jobs from `kubectl apply` to their end, on real kubelets."""

import re
import sys

import faults
import pytest
from gpu_jobs import uuids

from support import jobs
from support.cluster import Namespace, in_cluster
from support.demo import assert_ends_with_commands_that_exist, assert_goes_on_after_the_kill, assert_shows_the_hang
from support.jobs import job, shell, wait_for

ON_TWO_NODES = [{"node": "node-0", "cpuRanks": 1}, {"node": "node-1", "cpuRanks": 2}]
IDLE = shell("echo up; exec sleep 999")


def sidecar_processes(namespace):
    """The host's view of the job's two sidecars, by worker."""
    uid = namespace.get("trainingjob", "job")["metadata"]["uid"]
    found = faults.processes("gradkeel-sidecar", "serve", containing=uid)
    assert len(found) == 2
    return sorted(found, key=lambda each: jobs.worker_config(each).get("worker", 0))


@pytest.mark.slow  # test_build.py runs the demo without a cluster, and test_release.py scrapes with Prometheus
def test_the_demo_names_a_stuck_rank_and_trains_through_a_kill_and_shows_what_prometheus_scraped(cluster):
    output = in_cluster(sys.executable, "scripts/lib/demo.py", "cluster")
    assert_shows_the_hang(output, uuids("node-0", 3, 1, 2))
    assert_goes_on_after_the_kill(output)
    assert_ends_with_commands_that_exist(output)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 10
    assert float(re.search(r"accuracy (\S+)% on 359 held-out digits, with 3 ranks", output)[1]) >= 95
    assert re.findall(r"^(\d) +digits-\S+ +(\S+)$", output, re.M) == [("0", "node-0"), ("1", "node-1"), ("2", "node-1")]
    assert re.search(
        r"NAME +PHASE +WORLD SIZE +RESTARTS +AGE +PROGRESS +TIME LEFT\ndigits +Succeeded +3 +1 +\S+ +100%", output
    )
    rows = re.findall(r"^\d +node-\d +(\S+) MiB +\S+ MiB +(\S+) MiB$", output, re.M)
    assert len(rows) == 3
    # The model's gradients are 39 KiB, and an epoch has 30 steps.
    assert all(float(memory) > 100 and float(reduced) > 1 for memory, reduced in rows)

    default = Namespace("default")
    default.wait("Succeeded", "digits")

    def reasons():
        events = default.get("events", "--field-selector=involvedObject.name=digits")["items"]
        return [event["reason"] for event in events]

    wait_for(lambda: "Succeeded" in reasons(), "the last event")
    steps = ["Running", "RankFailed", "Succeeded"]
    assert [each for each in dict.fromkeys(reasons()) if each in steps] == steps
    default.kubectl("delete", "trainingjob", "digits")


def test_ranks_work_under_the_restricted_standard_with_their_own_user_and_a_read_only_root(namespace):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/enforce=restricted")
    locked_down = {
        "runAsUser": 1234,
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    script = (
        'id -u; ! touch /tmp/x 2>/dev/null && ! PYTHONPATH= python -c "import gradkeel" 2>/dev/null && python -c "$0"'
    )
    trainer = {"securityContext": locked_down, "args": [jobs.ALL_REDUCE]}
    sidecar = {"securityContext": {**locked_down, "runAsUser": 4321}}
    namespace.apply(job(shell(script), trainer=trainer, sidecar=sidecar, workers=ON_TWO_NODES, masterPort=23456))
    status = namespace.wait("Succeeded")
    assert (status["worldSize"], status["masterPort"]) == (3, 23456)
    assert sorted(namespace.logs(1).splitlines()) == [
        f"[rank {rank}] {line}" for rank in (1, 2) for line in ("1234", "sum 6 of 3")
    ]


def test_per_pod_runs_torchrun_across_nodes(namespace):
    command = shell('echo "$0" >/tmp/train.py && exec torchrun /tmp/train.py')
    namespace.apply(job([*command, jobs.ALL_REDUCE], launch="perPod", workers=ON_TWO_NODES))
    namespace.wait("Succeeded")
    assert "[worker 0] sum 6 of 3" in namespace.logs(0)


def test_the_template_survives_and_replicas_get_their_ranks(namespace):
    mount = {"name": "work", "mountPath": "/work"}
    other = {"image": "gradkeel-example:dev", "volumeMounts": [mount]}
    script = (
        "echo $RANK/$WORLD_SIZE $GREETING $(cat /work/fetched) $(grep -c '/dev/shm tmpfs.*size=65536k' /proc/mounts)"
    )
    document = job(
        shell(script),
        workers=[{"cpuRanks": 1, "replicas": 2}, {"cpuRanks": 2, "resources": {"requests": {"cpu": "20m"}}}],
        trainer={"env": [{"name": "GREETING", "value": "hello"}], "volumeMounts": [mount]},
        pod={
            "volumes": [{"name": "work", "emptyDir": {}}],
            "tolerations": [{"key": "mine", "operator": "Exists"}],
            "initContainers": [{"name": "fetch", "command": shell("echo data >/work/fetched"), **other}],
            "securityContext": {"runAsUser": 0},
        },
    )
    document["spec"]["template"]["spec"]["containers"].append(
        {"name": "other", "command": ["cat", "/work/fetched"], **other}
    )
    document["spec"]["template"]["metadata"] = {"labels": {"team": "a"}}
    namespace.apply(document)
    namespace.wait("Succeeded")
    assert namespace.get("trainingjob", "job")["spec"]["template"] == document["spec"]["template"]
    assert namespace.logs(1) == "[rank 1] 1/4 hello data 0\n"
    assert "[rank 3] 3/4" in namespace.logs(2)
    assert namespace.logs(0, "other") == "data\n"
    last = namespace.pods()[2]
    assert last["metadata"]["labels"]["team"] == "a"
    assert last["spec"]["tolerations"][0]["key"] == "mine"
    assert last["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "20m"}}


@pytest.mark.parametrize(
    "name", ["7b.v1.2", ".".join(["long-" + "x" * 57] * 4)], ids=["digits and dots", "251 letters"]
)
def test_any_accepted_name_works(namespace, name):
    # Rank 0 stays until rank 1 has reached it, since a pod that has ended leaves the DNS.
    meet = (
        "import os, socket, time\nmaster = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])\n"
        "if os.environ['RANK'] == '0': socket.create_server(('', master[1])).accept()\n"
        "while os.environ['RANK'] == '1':\n"
        " try: socket.create_connection(master); break\n except OSError: time.sleep(0.2)"
    )
    namespace.apply(job(["python", "-c", meet], [1, 1], name=name))
    assert len(namespace.wait("Succeeded", name)["ranks"]) == 2


def test_a_failed_rank_stops_the_job_and_logs_stay_readable(namespace):
    script = (
        "echo up; while [ ! -e /tmp/fail ]; do sleep 0.1; done; test $RANK = 2 && echo broken && exit 3; exec sleep 999"
    )
    document = job(shell(script), workers=ON_TWO_NODES, backoffLimit=0)
    # Only the operator can stop this one.
    endless = {"name": "endless", "image": "gradkeel-example:dev", "command": shell("trap exit TERM; sleep 999 & wait")}
    document["spec"]["template"]["spec"]["containers"].append(endless)
    namespace.apply(document)
    pod = namespace.wait("Running")["ranks"][2]["pod"]
    wait_for(lambda: "up" in namespace.logs(0), "rank 0")
    namespace.kubectl("exec", pod, "--", "touch", "/tmp/fail")
    assert re.match(r"rank 2 .*exited with code 3", namespace.wait("Failed")["message"])
    namespace.wait_for_pods_to_end()
    assert "[rank 2] broken" in namespace.logs(1)
    assert "[rank 0] up" in namespace.logs(0)
    assert "exited with code 3" in namespace.warning("BackoffLimitExceeded")


def test_a_killed_sidecar_stops_the_job(namespace):
    namespace.apply(job(IDLE, workers=ON_TWO_NODES, backoffLimit=0))
    namespace.wait("Running")
    wait_for(lambda: "up" in namespace.logs(0) and "up" in namespace.logs(1), "the ranks")
    sidecars = sidecar_processes(namespace)
    assert sidecars[0].uids().real == 65532
    sidecars[0].kill()
    assert "sidecar" in namespace.wait("Failed")["message"]
    namespace.wait_for_pods_to_end()
    assert "[rank 0] up" in namespace.logs(0)


def test_deleting_a_job_removes_all_that_it_made(namespace):
    namespace.apply(job(IDLE))
    namespace.wait("Running")
    assert sorted(each["kind"] for each in namespace.get("pods,services,secrets")["items"]) == [
        "Pod",
        "Pod",
        "Secret",
        "Service",
    ]
    namespace.kubectl("delete", "trainingjob", "job")
    wait_for(lambda: not namespace.get("pods,services,secrets")["items"], "the children to go")


def test_gradkeel_run_spans_machines(namespace, tmp_path):
    """The networks of two idle pods stand for two machines."""
    namespace.apply(job(IDLE, workers=ON_TWO_NODES))
    namespace.wait("Running")
    master = namespace.pods()[0]["status"]["podIP"]
    path = jobs.write(tmp_path, job([jobs.C_RANK]))

    def start(worker, machine):
        prefix = ["nsenter", f"--target={machine.pid}", "--net", "env", f"XDG_CONFIG_HOME={tmp_path}"]
        return jobs.started(path, "--worker", worker, "--master", master, prefix=prefix)

    first, second = sidecar_processes(namespace)
    with start(0, first) as zero, start(1, second) as one:
        assert jobs.succeeded(jobs.finish(one)) == ["[rank 1] sum 3 6", "[rank 2] sum 3 6"]
        assert jobs.succeeded(jobs.finish(zero)) == ["[rank 0] sum 3 6"]


@pytest.mark.slow  # test_placement_runs.py runs it without a cluster
def test_the_pinned_example_sums_on_its_rank(namespace):
    namespace.kubectl("apply", "-f", jobs.ROOT / "examples/pinned.yaml")
    namespace.wait("Succeeded", "pinned")
    logs = namespace.logs_of("pinned")
    assert "weight was summed on ranks [2]" in logs
