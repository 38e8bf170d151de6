"""`gradkeel submit` and gradkeel.jobs with real kubelets: the code in the pods, their logs, and the code's end."""

import random

from gradkeel import jobs
from support.cluster import ON_EACH_NODE, on_the_clusters_network
from support.jobs import TIMEOUT, gradkeel, job, wait_for, write

SCRIPT = """#!/bin/sh
echo written >lib/$RANK && echo changed >>lib/text || exit 9
echo "$GRADKEEL_ATTEMPT $1 $(id -u) $(head -n 1 link) $(wc -c <weights) $(ls *.pt 2>/dev/null)"
test "$GRADKEEL_ATTEMPT-$RANK" != 0-1 || exit 3
"""
LOCKED_DOWN = {"runAsUser": 1000680000, "readOnlyRootFilesystem": True}
WEIGHTS = 3 << 19  # for two Secrets


def test_code_is_sent_run_followed_and_deleted_with_its_job(namespace, tmp_path, monkeypatch):
    code = tmp_path / "code"
    (code / "lib").mkdir(parents=True)
    for name, text in {"run.sh": SCRIPT, "lib/text": "hello\n", ".gitignore": "*.pt", "ignored.pt": ""}.items():
        (code / name).write_text(text)
    (code / "run.sh").chmod(0o700)
    (code / "link").symlink_to("lib/text")
    (code / "weights").write_bytes(random.Random(0).randbytes(WEIGHTS))
    file = write(tmp_path, job(["true"], workers=ON_EACH_NODE, trainer={"securityContext": LOCKED_DOWN}))
    monkeypatch.chdir(code)

    def secrets_of_code():
        return namespace.list("secrets", "fieldSelector=type=gradkeel.io/code")

    def command(first, *rest):
        return gradkeel(first, "-n", namespace.name, *rest)

    with on_the_clusters_network() as kubeconfig:
        monkeypatch.setenv("KUBECONFIG", kubeconfig)
        flags = {"image": "gradkeel-example:dev", "cpu_ranks": 1, "namespace": namespace.name}
        failing = jobs.submit(["sh", "-c", "cat lib/text; exit 7"], **flags)

        result = command("submit", file, "--max-restarts", "1", "--no-standby", "--", "./run.sh", "$(RANK)")
        assert result.returncode == 0, result.stdout + result.stderr
        assert "job: Succeeded after 1 restart" in result.stderr
        seen = f"$(RANK) 1000680000 hello {WEIGHTS} \n"
        for start in ("[rank 1] 0", "[rank 0] 1", "[rank 1] 1"):
            assert result.stdout.count(f"{start} {seen}") == 1, result.stdout
        assert command("logs", "job", "--rank", "1").stdout == f"1 {seen}"
        assert command("logs", "job", "--rank", "1", "--attempt", "0").stdout == f"0 {seen}"

        status = failing.wait(TIMEOUT)
        assert (status.phase, status.exit_code) == ("Failed", 7)
        assert failing.logs(rank=0) == "hello\n"
        assert {"job", failing.name} <= {line.partition(" ")[0] for line in command("ls").stdout.splitlines()}

        assert len(secrets_of_code()) == 4
        failing.delete()
        assert command("delete", "job").returncode == 0
    wait_for(lambda: not secrets_of_code(), "the code to go with its jobs")
