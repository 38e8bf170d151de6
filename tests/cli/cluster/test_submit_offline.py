"""What `gradkeel submit` does before it needs a cluster: choosing the files, its limits, and making the job."""

import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile

import pytest
import yaml

from gradkeel import jobs
from support.api_server import free_ports
from support.jobs import DIST, gradkeel, job, write

PLAIN = ["--image", "image", "--cpu-ranks", "1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The current one. Neither git nor gradkeel finds any settings of the user's."""
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (tmp_path / "My Project").mkdir()
    monkeypatch.chdir(tmp_path / "My Project")
    return tmp_path / "My Project"


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def listed(*arguments, **options):
    result = gradkeel("submit", "--list-files", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def refusal(*arguments, **options):
    result = gradkeel(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def test_a_plain_folder_gives_the_files_that_git_would_commit(folder, tmp_path):
    rules = ["*.pt", "!keep.pt", "/build", "data/", "!data/README", "**/cache/**", "\\#a", "b\\ ", "c ", "[x-z]?.log"]
    names = "a.pt keep.pt build/a src/build/a data/README src/data deep/cache/a #a c x1.log a1.log é.py .env a.swp"
    make(folder, dict.fromkeys([*names.split(), "b ", "src/b.pt", "src/c.txt", "c.txt"], ""))
    make(folder, {".gitignore": "\ufeff" + "\r\n".join(rules), "src/.gitignore": "!b.pt\n*.txt"})
    make(tmp_path, {"home/.config/git/ignore": "*.swp"})
    os.mkfifo(folder / "pipe")
    (folder / "link").symlink_to("src")
    before = sorted(folder.rglob("*"))
    files = listed()
    assert sorted(folder.rglob("*")) == before

    git(folder, "init")
    git(folder, "add", "--all")
    assert files == git(folder, "ls-files", "-z").split("\0")[:-1]
    assert {"keep.pt", "src/b.pt", "src/data", "link"} <= set(files)
    assert not {"a.pt", "data/README", "a.swp", "pipe"} & set(files)


def test_a_repository_gives_its_tracked_and_its_new_files_as_they_are_now(folder):
    names = "gone.py src/forced.pt src/new.py src/a.pt src/notes was/a.py src/lib/a.py src/lib/a.o module/b.py"
    make(folder, dict.fromkeys(names.split(), "") | {".gitignore": "*.pt", "src/lib/.gitignore": "*.o"})
    for repository in (folder, folder / "src/lib", folder / "module"):
        git(repository, "init")
    git(folder / "module", "add", "b.py")
    git(folder / "module", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a")
    git(folder, "add", "--force", "gone.py", "src/forced.pt", "was", "module")
    make(folder, {".git/info/exclude": "notes"})
    (folder / "gone.py").unlink()
    shutil.rmtree(folder / "was")
    (folder / "was").symlink_to("src/lib")

    in_src = ["forced.pt", "lib/.gitignore", "lib/a.py", "new.py"]
    assert listed() == [".gitignore", "module/b.py", *(f"src/{name}" for name in in_src), "was"]
    assert listed("--code", "src", env=os.environ | {"GIT_DIR": "/nowhere"}) == in_src

    make(folder, {"ignored.pt/a.py": ""})
    assert "run git init there" in refusal("submit", *PLAIN, "--dry-run", "--code", "ignored.pt", "--", "true")


def test_a_link_to_what_is_not_sent_gets_a_warning(folder, tmp_path):
    make(folder, {".gitignore": "data", "data/a": "", "src/a.py": ""})
    for name, target in {"fine": "src", "also": folder / "src/a.py", "ignored": "data", "out": tmp_path}.items():
        (folder / name).symlink_to(target)
    warning = gradkeel("submit", "--list-files").stderr
    assert warning.endswith(f"what 2 links point to is not sent: ignored -> data, out -> {tmp_path}\n")


def test_the_home_folder_is_sent_only_if_it_is_named(folder, monkeypatch):
    make(folder, {".ssh/id_ed25519": "", "train.py": ""})
    monkeypatch.setenv("HOME", str(folder))
    assert "this is your home folder" in refusal("submit", *PLAIN, "--dry-run", "--", "true")
    for flags in (["--code", "."], ["--no-code"]):
        assert gradkeel("submit", *PLAIN, *flags, "--dry-run", "--", "true").returncode == 0


def test_code_over_a_limit_is_refused_with_the_limit_and_its_largest_parts(folder):
    def refused():
        return refusal("submit", *PLAIN, "--dry-run", "--", "true")

    assert "8 MiB compressed, and 128 MiB in 20000 files" in gradkeel("submit", "--help").stdout
    make(folder, {"train.py": "pass", "runs/a/model.pt": random.Random(0).randbytes(8 << 20)})
    assert "limit of 8 MiB compressed. Its largest parts are runs/ (8.00 MiB), train.py (4 B). Add" in refused()
    os.truncate(folder / "runs/a/model.pt", (8 << 20) - 10_000)
    assert len(jobs.render(["true"], image="image", cpu_ranks=1)["spec"]["code"]["secrets"]) == 8

    # Reading this file would take longer than the test may.
    os.truncate(folder / "runs/a/model.pt", 1 << 40)
    assert "takes 1.00 TiB, and the limit is 8 MiB compressed, and 128 MiB" in refused()

    make(folder, {".gitignore": "*.pt", "images/0": ""})
    for number in range(1, 19_999):
        os.link(folder / "images/0", folder / f"images/{number}")
    assert "has 20001 files, and the limit is 20000. Its largest parts are images/ (19999 files)" in refused()


def test_flags_become_a_valid_job_whose_words_stay_as_typed(folder):
    make(folder, {"train.py": ""})
    flags = """--image image --gpu-count 8 --replicas 2 --max-restarts 5 --intercept --exclude 0,14-15 --reserved 1=1Ki
        --env A=1 --env A=$(B)=$$ --volume data.v1=/data --ttl 0 --pass-local-rank -n team"""
    result = gradkeel("submit", *flags.split(), "--dry-run", "--", "python", "train.py", "$(RANK)", "")
    assert (result.returncode, result.stderr) == (0, "")
    assert gradkeel("validate", "-", stdin=result.stdout).returncode == 0
    printed = yaml.safe_load(result.stdout)
    assert printed["metadata"] == {"generateName": "my-project-", "namespace": "team"}
    pod = printed["spec"].pop("template")["spec"]
    assert len(printed["spec"].pop("code")["secrets"]) == 1
    placement = {"policy": "balanced", "exclude": [0, 14, 15], "reserved": {"1": "1024"}}
    assert printed["spec"] == {
        "workers": [{"gpuCount": 8, "replicas": 2}],
        "restartStrategy": "InPlace",
        "backoffLimit": 5,
        "aggregation": {"intercept": True, "placement": placement},
        "ttlSecondsAfterFinished": 0,
    }
    (volume,) = pod["volumes"]
    assert volume["persistentVolumeClaim"] == {"claimName": "data.v1"}
    assert pod["containers"] == [
        {
            "name": "trainer",
            "image": "image",
            "command": ["python", "train.py", "--local-rank=$(LOCAL_RANK)", "$$(RANK)", ""],
            "env": [{"name": "A", "value": "$$(B)=$$$$"}],
            "volumeMounts": [{"name": volume["name"], "mountPath": "/data"}],
            "workingDir": "/gradkeel/code",
        }
    ]
    named = jobs.render(["true"], image="image", gpus=[3, "GPU-ab"], node="a", no_code=True)["spec"]
    assert (named["workers"], "code" in named) == ([{"gpus": [3, "GPU-ab"], "node": "a"}], False)


def test_a_job_file_keeps_its_fields_but_for_those_that_flags_replace(folder):
    document = job(["old", "$(RANK)"], trainer={"args": ["a"]}, pod={"nodeSelector": {"pool": "a"}}, backoffLimit=7)
    read_back = document | {"metadata": {"name": "job", "uid": "1", "resourceVersion": "2"}, "status": {}}
    assert jobs.render(file=write(folder, read_back), no_code=True) == document

    changed = jobs.render(["new", 0.5], file="job.json", name="other", image="image")
    assert changed["metadata"] == {"name": "other"}
    assert (changed["spec"]["backoffLimit"], changed["spec"]["template"]["spec"]["nodeSelector"]) == (7, {"pool": "a"})
    trainer = {"name": "trainer", "image": "image", "command": ["new", "0.5"], "workingDir": "/gradkeel/code"}
    assert changed["spec"]["template"]["spec"]["containers"] == [trainer]

    with pytest.warns(RuntimeWarning, match="the trainer's workingDir is /app"):
        jobs.render(file=write(folder, job(["true"], trainer={"workingDir": "/app"})))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--cpu-ranks 1 -- true", "--image: is missing"),
        ("--image a -- true", "say how many ranks"),
        ("--image a --cpu-ranks 1", "-- COMMAND"),
        ("--image a --gpu-count 33 -- true", "must be from 1 to 32, not 33"),
        ("PLAIN --name a/b -- true", "--name: must be at most 253 lower-case letters"),
        ("PLAIN --replicas 2 --exclude 2 -- true", "--exclude"),
        ("PLAIN --replicas 2 -- torchrun a.py", "perPod"),
        ("PLAIN --aggregation none --intercept -- true", "--intercept needs the aggregation sidecar"),
        ("PLAIN --env RANK=1 -- true", "gradkeel sets RANK"),
        ("PLAIN --env A -- true", "--env: must be NAME=VALUE"),
        ("PLAIN --volume a=/gradkeel/code -- true", "mount it elsewhere"),
        ("PLAIN --code nowhere -- true", "--code: nowhere is not a folder"),
        ("PLAIN --code . --no-code -- true", "give just one"),
        ("PLAIN -- echo \udcff", "is not UTF-8"),
        ("job.json --replicas 2", "a job file has its own workers"),
        ("job.json -n other", "is team, but --namespace is other"),
        ("train.py", "put it after --"),
        ("printed.json --no-code", "the job has spec.code"),
    ],
    ids=ascii,
)
def test_bad_input_gets_its_cause(folder, arguments, cause):
    write(folder, job(["true"]) | {"metadata": {"name": "job", "namespace": "team"}})
    write(folder, job(["true"], code={"secrets": ["absent"]}), "printed.json")
    make(folder, {"train.py": "import torch"})
    assert cause in refusal("submit", "--dry-run", *arguments.replace("PLAIN", " ".join(PLAIN)).split())


def test_without_git_or_a_cluster_each_command_says_so(folder):
    make(folder, {"train.py": ""})
    assert "install git" in refusal("submit", "--list-files", env={"PATH": str(DIST / "bin")})
    commands = [("submit", *PLAIN, "--", "true"), ("wait", "a"), ("delete", "a")]
    for command in commands:
        assert "there is no cluster to use" in refusal(*command)

    server = f"http://127.0.0.1:{free_ports(1)[0]}"
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k"}}],
        "clusters": [{"name": "k", "cluster": {"server": server}}],
    }
    kubeconfig = write(folder, config)
    for first, *rest in [*commands, ("logs", "a"), ("ls",)]:
        assert f"cannot reach the cluster: {server}" in refusal(first, "--kubeconfig", kubeconfig, *rest)
    with pytest.raises(ValueError, match="cannot reach the cluster"):
        jobs.Job("a", kubeconfig=kubeconfig).wait()


def test_the_python_module_needs_no_pytorch_and_refuses_what_it_would_misread():
    script = "import sys, gradkeel.jobs; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
    for command, flags in [("python train.py", {}), (["true"], {"dry_run": True}), (["true"], {"env": ["A=1", "B=2"]})]:
        with pytest.raises(TypeError):
            jobs.submit(command, image="image", cpu_ranks=1, **flags)
    with pytest.raises(ValueError, match="did you mean --gpu-count"):
        jobs.submit(["true"], image="image", gpu_cuont=1)


def archive_of(*entries, layout=tarfile.GNU_FORMAT):
    """Each entry is a path, and a file's bytes or a link's target."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", format=layout) as archive:
        for path, contents in entries:
            info = tarfile.TarInfo(path)
            if isinstance(contents, bytes):
                info.size = len(contents)
                archive.addfile(info, io.BytesIO(contents))
            else:
                info.type, info.linkname = tarfile.SYMTYPE, contents
                archive.addfile(info)
    return packed.getvalue()


def test_a_pod_unpacks_an_archive_of_another_program_and_refuses_a_damaged_one(folder):
    def unpack(archive):
        make(folder, {"parts/0": archive[:40], "parts/1": archive[40:]})
        command = ["gradkeel-sidecar", "install", "tools", "--code", "parts", "code"]
        return subprocess.run(command, capture_output=True, text=True)

    long = "/".join(["folder" * 10] * 3)
    good = archive_of((f"./{long}", b"text"), ("link", long))
    for _ in range(2):  # an init container may run again
        assert unpack(good).returncode == 0
        assert (folder / "code/link").read_text() == "text"

    for archive, cause in [
        (good[:-30], "it ends too soon"),
        (good[:-8] + bytes(8), "incorrect data check"),
        (json.dumps(list(range(50))).encode(), "incorrect header check"),
        (archive_of(("a", b""), layout=tarfile.PAX_FORMAT), "it is not in GNU tar's format"),
        (archive_of(("../outside", b"")), "leads out of its folder"),
        (archive_of((f"{folder}/outside", b"")), "leads out of its folder"),
        (archive_of(("up", ".."), ("up/outside", b"")), "lies behind a link"),
    ]:
        result = unpack(archive)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert not (folder / "outside").exists()
