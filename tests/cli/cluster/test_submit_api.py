"""`gradkeel submit`, `wait`, `logs`, `ls` and `delete`, and gradkeel.jobs, with a real API server and operator.

The commands run as a user who has only the role `edit`. The tests play the kubelet.
"""

import base64
import contextlib
import io
import json
import os
import random
import signal
import subprocess
import tarfile
import uuid

import pytest

from gradkeel import jobs
from support.api_proxy import ApiProxy
from support.api_server import USER, api_server, jobs_in, pods_in
from support.chart import render
from support.jobs import TIMEOUT, gradkeel, job, wait_for
from support.log_server import NODE, LogServer
from support.operator_jobs import Team

RBAC = "/apis/rbac.authorization.k8s.io/v1"
# No controller runs here to gather these into `edit`.
PARTS_OF_EDIT = ["system:aggregate-to-view", "system:aggregate-to-edit", "gk-edit"]
PLAIN = ["--image", "image", "--cpu-ranks", "2"]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api"), flags=["--authorization-mode=RBAC"]) as server:
        server("POST", f"{RBAC}/clusterroles", render()["ClusterRole", "gk-edit"])
        with contextlib.closing(LogServer(server)) as server.logs, server.operator("default"):
            yield server


def grant(team, roles):
    for role in roles:
        binding = {
            "metadata": {"name": uuid.uuid4().hex},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "User", "name": USER}],
        }
        team.api("POST", f"{RBAC}/namespaces/{team.name}/rolebindings", binding)
    # The last role is the chart's.
    wait_for(lambda: team.api.request("GET", jobs_in(team.name), Authorization=f"Bearer {USER}")[0] == 200, "rights")


@pytest.fixture
def team(api, tmp_path, monkeypatch):
    team = Team(api)
    grant(team, PARTS_OF_EDIT)
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig(team.name, token=USER)))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/train.py").write_text("pass")
    monkeypatch.chdir(tmp_path / "code")
    return team


@pytest.fixture
def proxy(team, monkeypatch):
    """The commands go through it. A token is sent over plain HTTP too."""
    with contextlib.closing(ApiProxy(team.api)) as proxy:
        monkeypatch.setenv("KUBECONFIG", str(team.api.kubeconfig(team.name, proxy.url, USER)))
        yield proxy


class Command:
    """A command that runs in the background, with its output in files."""

    def __init__(self, folder, *arguments):
        self.files = [folder / uuid.uuid4().hex for _ in range(2)]
        with self.files[0].open("w") as out, self.files[1].open("w") as errors:
            self.process = subprocess.Popen(
                ["gradkeel", *arguments],
                stdout=out,
                stderr=errors,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    out = property(lambda self: self.files[0].read_text())
    errors = property(lambda self: self.files[1].read_text())

    def prints(self, text):
        wait_for(lambda: self.process.poll() is not None or text in self.out + self.errors, text)
        assert text in self.out + self.errors

    def code(self):
        return self.process.wait(TIMEOUT)


@pytest.fixture
def start(tmp_path):
    commands = []
    yield lambda *arguments: commands.append(Command(tmp_path, *arguments)) or commands[-1]
    for command in commands:
        command.process.kill()
        command.process.wait()


def name_of(pod):
    return pod["metadata"]["name"]


def run_pod(team, pod, *lines):
    binding = {"metadata": {"name": name_of(pod)}, "target": {"name": NODE}}
    team.api("POST", f"{team.pod_path(pod)}/binding", binding)
    team.api.logs.add(name_of(pod), *lines)
    team.report(pod, trainer=None)


def end_pod(team, pod, code, *lines, kind="RankFailed"):
    """With the termination message that a launcher leaves."""
    team.api.logs.add(name_of(pod), *lines)
    team.api.logs.end(name_of(pod))
    ended = {"exitCode": code, "reason": "Completed"}
    if code:
        message = f"a rank exited with code {code}\ngradkeel-cause {kind} code={code} rank=0 worker=0 time=1"
        ended |= {"reason": "Error", "message": message}
    containers = [{"name": "trainer", "state": {"terminated": ended}}]
    status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": containers}
    team.api("PATCH", f"{team.pod_path(pod)}/status", {"status": status})


def secrets_of_code(team):
    return team.api("GET", f"/api/v1/namespaces/{team.name}/secrets?fieldSelector=type=gradkeel.io/code")["items"]


def output(*arguments):
    result = gradkeel(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments, code=2):
    result = gradkeel(*arguments)
    assert result.returncode == code, result.stderr
    return result.stderr


def test_the_code_arrives_in_the_pod_as_it_was_and_belongs_to_the_job(team, tmp_path):
    code, long = tmp_path / "code", "/".join(["folder" * 10] * 3)
    files = {"run.sh": b"#!/bin/sh", long: b"", "weights": random.Random(0).randbytes(5 << 19), "\udcff\n": b"odd"}
    for name, contents in files.items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_bytes(contents)
    (code / "run.sh").chmod(0o700)
    (code / "relative").symlink_to(long)
    (code / "absolute").symlink_to(code / "run.sh")
    name = output("submit", *PLAIN, "--detach", "--", "./run.sh").removesuffix("\n")
    assert name.startswith("code-")

    secrets = {name_of(secret): secret for secret in secrets_of_code(team)}
    uid = team.get(name)["metadata"]["uid"]
    assert [[owner["uid"] for owner in each["metadata"]["ownerReferences"]] for each in secrets.values()] == [[uid]] * 3

    # Does what a kubelet would with the pod, under a folder that stands for its containers' root.
    (pod,) = team.pods(1, name=name)
    root, install, trainer = tmp_path / "root", pod["spec"]["initContainers"][0], pod["spec"]["containers"][0]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    mounts = {mount["name"]: root / mount["mountPath"][1:] for mount in install["volumeMounts"]}
    mounts["gradkeel-code-archive"].mkdir(parents=True)
    archive = b""
    for source in volumes["gradkeel-code-archive"]["projected"]["sources"]:
        (item,) = source["secret"]["items"]
        part = base64.b64decode(secrets[source["secret"]["name"]]["data"][item["key"]])
        (mounts["gradkeel-code-archive"] / item["path"]).write_bytes(part)
        archive += part
    words = [f"{root}{word}" if word.startswith("/") else word for word in install["command"][1:]]
    subprocess.run(["gradkeel-sidecar", *words], check=True)

    assert {"name": "gradkeel-code", "mountPath": trainer["workingDir"]} in trainer["volumeMounts"]
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(tmp_path / "by-tar", filter="data")
    unpacked = mounts["gradkeel-code"]
    for copy in (unpacked, tmp_path / "by-tar"):
        assert {name: (copy / name).read_bytes() for name in files} == files
        assert (os.readlink(copy / "relative"), os.readlink(copy / "absolute")) == (long, "run.sh")
    # The trainer may be another user than the one who unpacks.
    modes = [(unpacked / name).stat().st_mode & 0o777 for name in ("run.sh", "weights", long.split("/")[0])]
    assert modes == [0o777, 0o666, 0o777]


def test_submit_follows_a_job_through_outages_and_a_restart_and_exits_with_its_ranks_code(team, proxy, start, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(job(["true"], [2, 1], backoffLimit=1)))
    submit = start("submit", str(tmp_path / "job.json"))
    submit.prints("gradkeel: job: Pending")
    assert f"submitted job to namespace {team.name}, with 1 file" in submit.errors
    assert "has not started yet" in gradkeel("logs", "job").stderr
    one_rank = start("logs", "job", "--rank", "2", "--follow")

    first = [f"[rank {step % 2}] step {step}" for step in range(9)]
    pods = team.pods(2)
    run_pod(team, pods[0], *first[:6])
    run_pod(team, pods[1], "[rank 2] a", "\r[rank 2] 1%\r[rank 2] 2%")
    submit.prints("step 5")
    submit.prints("job: Running")
    one_rank.prints("2%")
    with proxy.watches_cut():
        team.api.logs.cut()
        end_pod(team, pods[0], 3, *first[6:])
        end_pod(team, pods[1], 1, "gradkeel: stopped", kind="WorkerLost")
        pods = team.pods(2, attempt=1)
    run_pod(team, pods[0], "[rank 0] again")
    run_pod(team, pods[1], "[rank 2] b")
    submit.prints("step 8")  # the first attempt's pods go once the second has failed
    end_pod(team, pods[1], 7, "[rank 2] last words")
    end_pod(team, pods[0], 1, kind="WorkerLost")

    assert (submit.code(), one_rank.code()) == (7, 0)
    assert [line for line in submit.out.splitlines() if "step" in line] == first
    assert "[rank 2] last words" in submit.out
    assert submit.errors.endswith("gradkeel: job: Failed after 1 restart: a rank exited with code 7\n")
    assert sorted(one_rank.out.split()) == ["1%", "2%", "a", "b", "last", "words"]

    assert output("logs", "job") == "[rank 0] again\n[rank 2] b\n[rank 2] last words\n"
    assert output("logs", "job", "--rank", "2", "--follow") == "b\nlast words\n"
    assert "no pod is left with the output of job in attempt 0" in wait_for(
        lambda: gradkeel("logs", "job", "--attempt", "0").stderr, "the first attempt's pods to go"
    )
    assert "job has ranks 0 to 2, not 3" in refusal("logs", "job", "--rank", "3")
    assert "job has had attempts 0 to 1, not 2" in refusal("logs", "job", "--attempt", "2")
    assert gradkeel("wait", "job").returncode == 7
    (row,) = [line for line in output("ls").splitlines() if line.startswith("job ")]
    assert "Failed" in row


def test_the_log_of_a_pod_that_outlasts_its_attempts_is_split_by_attempt_and_rank(team):
    team.create(job(["true"], [2, 2], restartStrategy="InPlace"))
    pods = team.pods(2)
    starts = "gradkeel: attempt {}: this is worker {}, in a world of 4"
    run_pod(team, pods[0], starts.format(0, "0 (ranks 0-1)"), "[rank 1] a", "[rank 10] b")
    run_pod(team, pods[1], starts.format(0, "1 (ranks 2-3)"), "[worker 1] c")
    team.api.logs.add(name_of(pods[1]), starts.format(1, "0 (ranks 0-1)"), "[worker 0] d")
    team.api.logs.add(name_of(pods[0]), f"[rank 0] {starts.format(5, '0 (rank 0)')}", "[rank 1] e")
    wait_for(lambda: team.api.request("PATCH", f"{team.path()}/status", {"status": {"attempt": 1}})[0] == 200, "it")

    assert output("logs", "job") == f"{starts.format(1, '0 (ranks 0-1)')}\n[worker 0] d\n"
    assert output("logs", "job", "--attempt", "0", "--rank", "1") == "a\ne\n"
    assert output("logs", "job", "--attempt", "0", "--rank", "3") == "c\n"
    assert output("logs", "job", "--rank", "1") == "d\n"
    assert output("logs", "job", "--rank", "3") == ""


def test_ctrl_c_leaves_a_job_running_but_withdraws_one_whose_code_is_not_sent(team, proxy, start, tmp_path):
    submit = start("submit", *PLAIN, "--name", "job", "--", "true")
    submit.prints("Pending")
    submit.process.send_signal(signal.SIGINT)
    assert submit.code() == -signal.SIGINT
    assert (
        f"job goes on. To follow it again, or to stop it:\n  gradkeel wait --logs job -n {team.name}\n" in submit.errors
    )
    again = start("wait", "--logs", "job")
    again.prints("Pending")
    assert output("delete", "job") == f"deleted job in namespace {team.name}\n"
    assert (again.code(), again.errors.splitlines()[-1]) == (1, "gradkeel: job was deleted before it had finished")

    (tmp_path / "code/weights").write_bytes(random.Random(0).randbytes(3 << 20))
    proxy.writes.clear()
    proxy.on_write = lambda: len(proxy.writes) == 2 and commands[0].process.send_signal(signal.SIGINT)
    commands = [start("submit", *PLAIN, "--name", "job", "--", "true")]
    assert commands[0].code() == -signal.SIGINT
    assert "the code was not sent: interrupted; the job job has been deleted again" in commands[0].errors
    assert [method for method, *_ in proxy.writes] == ["POST", "POST", "DELETE"]
    assert team.api("GET", jobs_in(team.name))["items"] == []


def test_no_job_is_left_if_the_cluster_refuses_its_code(team, tmp_path, monkeypatch):
    quotas = f"/api/v1/namespaces/{team.name}/resourcequotas"
    team.api("POST", quotas, {"metadata": {"name": "few"}, "spec": {"hard": {"secrets": "1"}}})
    team.api("PATCH", f"{quotas}/few/status", {"status": {"hard": {"secrets": "1"}, "used": {"secrets": "0"}}})
    (tmp_path / "code/weights").write_bytes(random.Random(0).randbytes(1 << 20))
    trial = f"/api/v1/namespaces/{team.name}/secrets?dryRun=All"
    wait_for(lambda: team.api.request("POST", trial, {"metadata": {"name": "a"}})[0] == 201, "the quota")
    message = refusal("submit", *PLAIN, "--detach", "--", "true", code=1)
    assert "exceeded quota" in message
    assert "has been deleted again" in message
    assert team.api("GET", jobs_in(team.name))["items"] == []

    other = Team(team.api)
    grant(other, ["gk-edit"])
    with pytest.raises(jobs.ClusterError, match=r"the code travels in Secrets.*forbidden"):
        jobs.submit(["true"], image="image", cpu_ranks=1, namespace=other.name)
    assert team.api("GET", jobs_in(other.name))["items"] == []


def test_an_unknown_or_repeated_name_gets_its_cause(team):
    output("submit", *PLAIN, "--name", "train", "--detach", "--", "true")
    assert "there is already a TrainingJob train" in refusal("submit", *PLAIN, "--name", "train", "--", "true")
    assert len(secrets_of_code(team)) == 1
    for command in ("wait", "logs", "delete"):
        assert f"no TrainingJob trian in namespace {team.name}; did you mean train?" in refusal(command, "trian")
        assert "slash" in refusal(command, "train/status")
    assert "there is no TrainingJob train?a" in refusal("delete", "train?a")
    as_admin = ["--kubeconfig", team.kubeconfig, "-n", "nowhere"]
    assert "there is no namespace nowhere" in refusal("submit", *PLAIN, *as_admin, "--", "true")


def test_a_result_is_seen_although_the_job_is_deleted_at_once_and_an_invalid_job_gives_2(team, start):
    submit = start("submit", *PLAIN, "--name", "job", "--ttl", "0", "--", "true")
    submit.prints("Pending")
    (pod,) = team.pods(1)
    run_pod(team, pod, "[rank 0] a")
    submit.prints("Running")
    submit.prints("[rank 0] a")
    end_pod(team, pod, 0, "[rank 0] b")
    assert (submit.code(), submit.out) == (0, "[rank 0] a\n[rank 0] b\n")
    wait_for(lambda: team.api.request("GET", team.path())[0] == 404, "the job to go")

    document = json.dumps(job(["true"], name="typo", pod={"nodeSelectors": {"a": "b"}}))
    result = gradkeel("submit", "-", stdin=document)
    assert (result.returncode, 'unknown field "spec.nodeSelectors"' in result.stderr) == (2, True), result.stderr


def test_python_runs_a_sweep(team):
    sweep = [jobs.submit(["python", "train.py", rate], image="image", cpu_ranks=2, env={"A": 1}) for rate in (0.1, 0.2)]
    assert {each.namespace for each in sweep} == {team.name}
    assert (sweep[0].status().phase, sweep[0].status().exit_code) == ("Pending", None)
    with pytest.raises(TimeoutError, match="is still Pending"):
        sweep[0].wait(timeout=0.1)

    pods = [team.pods(1, name=each.name)[0] for each in sweep]
    assert [pod["spec"]["containers"][0]["command"][-1] for pod in pods] == ["0.1", "0.2"]
    for pod in pods:
        run_pod(team, pod, "[rank 0] a", "[rank 1] b")
    lines, abandoned = sweep[0].follow(rank=1), sweep[1].follow()
    assert (next(lines), next(abandoned)) == ("b", "[rank 0] a")
    abandoned.close()
    end_pod(team, pods[0], 0, "[rank 1] c")
    end_pod(team, pods[1], 2)
    assert list(lines) == ["c"]
    assert sweep[0].wait().succeeded
    assert sweep[1].wait() == jobs.Status("Failed", "a rank exited with code 2", 0, 2)
    assert jobs.Job(sweep[0].name).logs(rank=1) == "b\nc\n"
    with pytest.raises(ValueError, match="ranks 0 to 1, not 2"):
        sweep[0].logs(rank=2)

    sweep[0].delete()
    assert [name_of(each) for each in team.api("GET", jobs_in(team.name))["items"]] == [sweep[1].name]
    with pytest.raises(ValueError, match="there is no TrainingJob"):
        sweep[0].wait()


def test_more_pods_than_are_followed_at_once_all_have_their_lines_shown(team, start):
    submit = start("submit", *PLAIN, "--name", "job", "--", "true")
    (pod,) = team.pods(1)
    # Bare pods with the job's label cost the API server and the operator far less than 64 more workers.
    metadata = {field: pod["metadata"][field] for field in ("labels", "annotations")}
    spec = {"nodeName": NODE, "containers": [{"name": "trainer", "image": "image"}]}
    names = [f"other-0-{number}" for number in range(64)]
    for name in names:
        other = team.api("POST", pods_in(team.name), {"metadata": metadata | {"name": name}, "spec": spec})
        team.api.logs.add(name, name)
        team.report(other, trainer=None)
    run_pod(team, pod, "last")
    submit.prints("following 64 pods at a time")
    for name in names:
        team.api.logs.end(name)
    end_pod(team, pod, 0)
    assert submit.code() == 0
    assert sorted(submit.out.split()) == sorted([*names, "last"])
