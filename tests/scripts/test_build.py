"""What the built files may depend on, and the scripts that set the project up."""

import os
import re
import shutil
import subprocess

import pytest

import machine
from support.demo import assert_ends_with_commands_that_exist, assert_goes_on_after_the_kill, assert_shows_the_hang
from support.jobs import DIST, ROOT

GLIBC = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread)\.so")


def readelf(*arguments):
    return subprocess.check_output(["x86_64-conda-linux-gnu-readelf", "--wide", *arguments], text=True)


@pytest.mark.parametrize("path", ["lib/libgradkeel.so", "bin/gradkeel-launcher"])
def test_what_runs_in_users_images_needs_only_glibc_2_28(path):
    needed = re.findall(r"\(NEEDED\).*\[(.+)\]", readelf("--dynamic", DIST / path))
    assert needed
    assert [name for name in needed if not GLIBC.match(name)] == []
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", readelf("--version-info", DIST / path)))) <= 28


def test_the_library_exports_its_header_and_nothing_else():
    symbols = [line.split() for line in readelf("--dyn-syms", DIST / "lib/libgradkeel.so").splitlines()[3:]]
    exported = {fields[7] for fields in symbols if fields[6] != "UND"}
    assert exported == set(re.findall(r"\b(gradkeel_\w+)\(", (DIST / "include/gradkeel.h").read_text()))


@pytest.fixture
def bare_host(tmp_path):
    """Runs scripts/setup where PATH has no conda, and has the given stand-ins for programs."""
    programs = tmp_path / "bin"
    programs.mkdir()
    for name in "bash cat chmod cmp cp dirname flock fold mkdir mv rm sed sha256sum uname xargs echo".split():  # noqa: SIM905
        (programs / name).symlink_to(shutil.which(name))

    def set_up(**stand_ins):
        for name, script in stand_ins.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        environment = {"PATH": str(programs), "GRADKEEL_CACHE": str(tmp_path / "cache"), "HOME": str(tmp_path)}
        return subprocess.run([ROOT / "scripts/setup"], env=environment, capture_output=True, text=True)

    return set_up


def test_a_download_of_micromamba_with_the_wrong_checksum_is_not_kept(bare_host, tmp_path):
    result = bare_host(curl='while [ "$1" != -o ]; do shift; done; echo tampered >"$2"')
    assert result.returncode == 1
    assert "does not match its pinned checksum" in result.stderr
    assert os.listdir(tmp_path / "cache") == ["setup.lock"]


@pytest.mark.parametrize("manager", ["micromamba", "mamba", "conda"])
def test_set_up_uses_the_hosts_manager_once_and_says_what_it_installs(bare_host, manager):
    first = bare_host(**{manager: 'echo "called with $*"; mkdir "$GRADKEEL_CACHE/toolchain"'})
    assert first.returncode == 0, first.stderr
    assert re.search(r"called with .*create .*environment\.yml", first.stderr)
    assert "pytorch" in first.stderr
    assert bare_host().stderr == ""


@pytest.fixture
def as_another_user(tmp_path):
    """An environment in which the scripts take this user for one without root's rights."""
    (tmp_path / "id").write_text('#!/bin/sh\n[ "$1" = -u ] && echo 1000 || echo newcomer\n')
    (tmp_path / "id").chmod(0o755)
    return {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}


def one_cluster_test(environment, ci):
    command = ["pytest", "-x", "-p", "no:cacheprovider", "tests/cluster/test_jobs.py"]
    return subprocess.run(command, cwd=ROOT, env={**environment, "CI": ci}, capture_output=True, text=True)


@pytest.mark.parametrize(("ci", "code"), [("", 0), ("true", 1)])
def test_cluster_tests_say_why_they_are_skipped_and_in_ci_that_is_a_failure(as_another_user, ci, code):
    result = one_cluster_test(as_another_user, ci)
    assert result.returncode == code
    assert "this host cannot run a cluster: a kubelet needs root" in result.stdout


def test_in_ci_a_setting_that_rules_the_cluster_out_is_a_failure():
    if subprocess.run([ROOT / "scripts/cluster", "check"], capture_output=True).returncode == 1:
        pytest.skip("this host cannot run a cluster under any setting")
    result = one_cluster_test({**os.environ, "GRADKEEL_CLUSTER": "x" * 80}, ci="true")
    assert result.returncode == 1
    assert "this host could run a cluster, but" in result.stdout


def test_without_root_the_demo_says_so_and_runs_on_this_machine(as_another_user, tmp_path):
    result = subprocess.run([ROOT / "scripts/demo"], env=as_another_user, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "No cluster: a kubelet needs root, and this is user newcomer" in result.stderr
    assert re.findall(r"Set-up (\d) of 3", result.stderr) == ["1", "2", "3"]
    gpus = machine.create(tmp_path / "the same machine", 4)
    assert_shows_the_hang(result.stdout, [gpus[index].uuid for index in (3, 1, 2)])
    assert_goes_on_after_the_kill(result.stdout)
    assert_ends_with_commands_that_exist(result.stdout)
    assert float(re.search(r"accuracy\D*([\d.]+)%", result.stdout)[1]) >= 95


def test_a_silent_step_of_the_demos_set_up_shows_progress_and_keeps_its_output_and_status(tmp_path):
    step = r"printf '[1/9] a.o\n[2/9] b.o\nhalf a '; read; echo line; printf 'error: the end'; exit 7"
    script = 'source scripts/lib/env.sh; source scripts/lib/progress.sh; progress_seconds=1; with_progress Title "$@"'
    with subprocess.Popen(
        ["bash", "-euo", "pipefail", "-c", script, "demo", "bash", "-c", step],
        cwd=ROOT,
        env={**os.environ, "growing_folder": str(tmp_path)},
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        before = ""
        while not re.search(r"built 1 of 9 files\n.*still working after \d+ s, with \S+ in .*\n", before, re.S):
            before += (line := process.stderr.readline())
            assert line, before
        _, after = process.communicate("\n")
    assert before.startswith("==> Title\n")
    assert "b.o" not in before
    assert re.search(r"    half a line\n(.*still working.*\n)*    error: the end\n$", after)
    assert process.returncode == 7
