"""What `make test` keeps and says. Its steps are small stand-ins here, which run the real pytest, CTest and Ninja."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from support.faults import is_alive
from support.jobs import ROOT, TIMEOUT, wait_for

BACKGROUND = ["lint", "build-fuzzers", "build-sanitizers"]
STEPS = ["build-tests", "test-quick", "test-cluster", "test-tools", "test-training"]
STEPS += [*BACKGROUND, "test-sanitizers", "test-operator-races", "fuzz"]
PYTEST = "pytest -ra -p no:cacheprovider"


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")

    def start(self, recipes):
        """Each step that has no recipe passes."""
        rules = (f"{step}:\n\t@echo output of {step}; {recipes.get(step, 'true')}\n" for step in STEPS)
        (self.folder / "Makefile").write_text("".join(rules))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        # If these tests were started in a shell's background, they have inherited an ignored SIGINT.
        command = ["env", "--default-signal=INT", self.folder / "scripts/test"]
        return subprocess.Popen(command, env=environment, **options)

    def finish(self, process):
        """The exit code, and the lines that follow the one which says that the run has failed."""
        self.output = process.communicate(timeout=TIMEOUT)[0]
        summary = self.output.partition("==> make test has failed")[2]
        assert (self.folder / "build/test.log").read_text().endswith(summary)
        return process.returncode, [line.strip() for line in summary.splitlines()[1:]]

    def run(self, recipes):
        return self.finish(self.start(recipes))

    def steps_run(self):
        return [line.split()[-1] for line in self.output.splitlines() if line.startswith("output of ")]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_every_step_is_a_target_of_the_makefile():
    subprocess.run(["make", "--dry-run", *STEPS], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)


def test_a_run_that_passes_logs_every_step_and_keeps_the_log_of_the_run_before(checkout):
    checkout.run({"fuzz": "false"})
    earlier = checkout.output
    assert checkout.run({}) == (0, [])
    assert checkout.steps_run() == STEPS
    assert checkout.output.splitlines()[-1].startswith("==> Nothing has failed")
    assert {log.read_text() for log in checkout.folder.glob("build/test-logs/*")} == {earlier, checkout.output}


def test_the_summary_has_each_steps_time_and_the_slowest_tests_of_all_steps(checkout):
    (checkout.folder / "test_some.py").write_text("import time\ndef test_long(): time.sleep(1)\n")
    checkout.run(
        {"test-cluster": f"{PYTEST} --durations=5", "test-training": "echo '900.25s setup    test_b.py::test'"}
    )
    tests, steps = checkout.output.partition("==> The slowest of pytest's tests:\n")[2].split("==> The steps")
    assert tests.startswith("     900 s  test_b.py::test (setup, in test-training)\n")
    assert re.search(r"^ +[1-9]\d* s  \S*test_some.py::test_long \(call, in test-cluster\)$", tests, re.M)
    seconds = {step: int(time) for time, step in re.findall(r"^ +(\d+) s  make (\S+)$", steps, re.M)}
    assert list(seconds) == STEPS
    assert seconds["test-cluster"] >= 1


def test_python_tests_that_fail_are_named_and_the_other_steps_still_run(checkout):
    (checkout.folder / "test_some.py").write_text(
        "import pytest\n"
        "def test_good(): pass\n"
        "def test_bad(): print('FAILED: only its output'); assert 1 == 2\n"
        "def test_no_fixture(absent): pass\n"
        "def test_left_out(): pytest.skip('no root')\n"
    )
    assert checkout.run({"test-cluster": PYTEST}) == (
        1,
        ["==> FAILED: make test-cluster", "test_some.py::test_no_fixture", "test_some.py::test_bad - assert 1 == 2"],
    )
    assert checkout.steps_run() == STEPS
    assert "==> Skipped in make test-cluster: [1] test_some.py:5: no root" in checkout.output


def test_the_tools_tests_run_beside_the_clusters_and_fail_the_run_too(checkout):
    meet = "touch $@.began; until [ -e test-cluster.began -a -e test-tools.began ]; do sleep 0.05; done"
    code, summary = checkout.run({"test-cluster": meet, "test-tools": f"{meet}; echo FAILED: one; false"})
    assert (code, summary) == (1, ["==> FAILED: make test-tools", "one"])


def test_cpp_tests_that_fail_or_crash_are_named(checkout):
    (checkout.folder / "some.cc").write_text(
        "#include <gtest/gtest.h>\nTEST(Some, Passes) {}\nTEST(Some, Fails) { FAIL(); }\nTEST(Some, Dies) { _Exit(3); }"
    )
    (checkout.folder / "CTestTestfile.cmake").write_text("add_test(some_tests ./some)")
    libraries = "-L$$CMAKE_PREFIX_PATH/lib -Wl,-rpath,$$CMAKE_PREFIX_PATH/lib -lgtest_main -lgtest"
    build = f"$$CXX -I$$CMAKE_PREFIX_PATH/include some.cc -o some {libraries}"
    assert checkout.run({"build-tests": build, "test-quick": "ctest --output-on-failure"}) == (
        1,
        ["==> FAILED: make test-quick", "Some.Fails", "Some.Dies (did not finish)", "some_tests (Failed)"],
    )


def test_background_steps_that_fail_are_named_and_stop_only_what_needs_them(checkout):
    (checkout.folder / "build.ninja").write_text("rule compile\n  command = false\nbuild broken.o: compile\n")
    code, summary = checkout.run({"lint": "echo FAILED: mypy; false", "build-sanitizers": "ninja"})
    assert (code, summary[:-1]) == (1, ["==> FAILED: make lint", "mypy", "==> FAILED: make build-sanitizers"])
    assert summary[-1].endswith("broken.o")
    assert checkout.steps_run() == [step for step in STEPS if step not in ("test-sanitizers", "test-operator-races")]


def test_only_the_background_has_a_low_priority_and_has_it_against_other_sessions_too(checkout):
    show = "nice >$@.priority; cut -d' ' -f3 /proc/self/autogroup >>$@.priority || true"
    checkout.run({"lint": show, "test-training": show})
    assert set((checkout.folder / "lint.priority").read_text().split()) == {"19"}
    assert set((checkout.folder / "test-training.priority").read_text().split()) <= {"0", str(os.nice(0))}


def test_a_background_that_is_killed_is_a_failure(checkout):
    code, summary = checkout.run({"build-fuzzers": "kill -KILL 0"})
    assert code == 1
    assert summary == ["==> FAILED: make build-fuzzers", "output of build-fuzzers", "==> FAILED: make build-sanitizers"]


def test_a_failed_build_ends_the_run_with_its_last_lines(checkout):
    code, summary = checkout.run({"build-tests": "echo no space left; false"})
    assert (code, summary[:3]) == (1, ["==> FAILED: make build-tests", "output of build-tests", "no space left"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_names_its_step_and_ends_the_background(checkout, number):
    pids = {step: checkout.folder / f"{step}.pid" for step in ("lint", "test-cluster", "test-tools")}
    process = checkout.start({step: f"echo $$$$ >{path}; exec sleep {TIMEOUT}" for step, path in pids.items()})
    wait_for(lambda: all(path.exists() and path.read_text() for path in pids.values()), "those steps")
    wait_for(lambda: "output of test-cluster" in (checkout.folder / "build/test.log").read_text(), "the step's output")
    lint = psutil.Process(int(pids["lint"].read_text()))
    os.killpg(process.pid, number)
    code, summary = checkout.finish(process)
    assert code != 0
    assert summary[0] == "==> FAILED: make test-cluster"
    assert "==> FAILED: make test-tools" in summary
    assert "test-training" not in checkout.steps_run()
    wait_for(lambda: not is_alive(lint), "the linters to end")


SKIPS = {
    "in the test": "def test(): pytest.skip('the reason')",
    "in a fixture": "@pytest.fixture(scope='session')\ndef host(): pytest.skip('the reason')\ndef test(host): pass",
    "by a marker": "@pytest.mark.skipif(True, reason='the reason')\ndef test(): pass",
    "as an expected failure": "@pytest.mark.xfail(run=False, reason='the reason')\ndef test(): pass",
    "at collection": "pytest.importorskip('absent', reason='the reason')",
}


@pytest.mark.parametrize("skip", SKIPS)
@pytest.mark.parametrize("ci", ["", "true"])
def test_any_skip_in_the_cluster_suite_is_a_failure_in_ci_and_only_there(tmp_path, ci, skip):
    for folder in ("cluster", "other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"test_{folder}.py").write_text(f"import pytest\n{SKIPS[skip]}\n")
    (tmp_path / "test_passing.py").write_text("def test(): pass\n")
    shutil.copy(ROOT / "tests/cluster/conftest.py", tmp_path / "cluster")
    path = os.pathsep.join(str(ROOT / "tests" / folder) for folder in ("", "cluster", "gpu-sim"))
    environment = {**os.environ, "CI": ci, "PYTHONPATH": path}
    result = subprocess.run(PYTEST.split(), cwd=tmp_path, env=environment, capture_output=True, text=True)
    failed = [line.split()[1] for line in result.stdout.splitlines() if line.startswith(("FAILED ", "ERROR "))]
    assert [name.split("/")[0] for name in failed] == (["cluster"] if ci else []), result.stdout
    assert (result.returncode != 0) == bool(ci)
    assert "the reason" in result.stdout
