"""A script sees the same in a rank that came from a standby as in one that started cold, without standbys."""

import os
import pty
import re
import subprocess
import sys
import termios

import pytest

from support import intercept
from support.standbys import Project

SEES = """
import os, sys
hidden_at_first = [name for name in ("heavy", "heavy.late", "last", "gradkeel") if name in sys.modules]
import atexit, io, multiprocessing, signal, threading, traceback, warnings

def describe(text):
    raw = getattr(text.buffer, "raw", text.buffer)
    return [text.name, text.mode, text.encoding, text.errors, text.line_buffering, text.write_through, text.isatty(),
            text.seekable(), type(text.buffer), raw.mode, raw.closefd, os.get_blocking(text.fileno())]

def settings():
    # These differ between any two runs.
    return {name: value for name, value in os.environ.items()
            if name not in ("GRADKEEL_SOCKET", "GRADKEEL_METRICS_URL", "MASTER_PORT", "TORCHELASTIC_RUN_ID",
                            "TORCHELASTIC_ERROR_FILE")}

def process_state():
    return [settings(), [signal.getsignal(each).__class__ for each in range(1, 32)], sys.getrecursionlimit(),
            list(map(str, warnings.filters)), sys.excepthook.__name__, sys.path[:]]

def child(parent):
    parent.send([__name__, sys.argv, "heavy" in sys.modules, settings()])

def main():
    from probe import report
    before = process_state()
    atexit.register(print, "the script's exit handler")
    print("before the import")
    import heavy
    print("after the import")
    heavy.work()
    files = sorted(os.listdir("/proc/self/fd"))
    in_child = None
    if "--spawn" in sys.argv:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        context.Process(target=child, args=(theirs,)).start()
        in_child = ours.recv()
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    main_module = vars(sys.modules["__main__"])
    report(
        hidden_at_first=hidden_at_first, before=before, after=process_state(), seen_by_package=heavy.SAW,
        argv=sys.argv, orig_argv=getattr(sys, "orig_argv", None), cmdline=open("/proc/self/cmdline").read(),
        environ=[each for each in open("/proc/self/environ").read().split("\\0") if "ATTEMPT" in each],
        flags=[sys.flags, sys.warnoptions, sys._xoptions, sys.executable], cwd=os.getcwd(),
        main=[sorted(main_module), main_module.get("__file__"), getattr(main_module["__spec__"], "name", None)],
        stack=traceback.format_stack(), streams=[describe(each) for each in (sys.stdin, sys.stdout, sys.stderr)],
        files=files, status=[status[each] for each in ("Name", "SigBlk", "SigIgn", "SigCgt", "Umask")],
        priority=[os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)],
        oom_score=open("/proc/self/oom_score_adj").read(),
        leads_session=os.getsid(0) == os.getpid(), threads=[each.name for each in threading.enumerate()],
        kinds=[type(heavy), type(heavy.late), sorted(vars(heavy)), type(heavy.__spec__.loader)], in_child=in_child,
        hook=getattr(sys.modules.get("sitecustomize"), "__file__", None),
    )
    heavy.fail()

if __name__ == "__main__":
    main()
"""

HEAVY = """
import atexit, logging, signal, sys, warnings
SAW = [sys.argv[:], sys.path[:], hasattr(sys.modules["__main__"], "__file__"), sys.stdin.isatty(), sys.stdout.isatty(),
       sys.stdout.isatty() and os.get_terminal_size(1)]
print("heavy's banner")
warnings.warn("heavy is old", DeprecationWarning, stacklevel=2)
warnings.filterwarnings("ignore", "heavy's noise")
os.environ["HEAVY_HOME"] = "/heavy"
signal.signal(signal.SIGUSR2, lambda *_: None)
sys.setrecursionlimit(2345)
sys.path.append("/heavy/vendored")
atexit.register(print, "heavy's exit handler")
log = logging.getLogger("heavy")
log.addHandler(logging.StreamHandler())
def work():
    print("before the late import")
    from . import late
    log.warning("through a handler made at import")
def fail():
    raise ValueError("the end")
"""


@pytest.fixture
def project(tmp_path):
    return with_probing_script(Project(tmp_path))


def with_probing_script(project):
    project.install("heavy", HEAVY)
    project.install("heavy.late", "print('the late banner'); os.environ['LATE'] = '1'")
    project.write("train.py", SEES)
    return project


def compare(project, *command, **options):
    """Returns the warm rank's report and output."""
    seen = {}
    for is_warm in (False, True):
        flags = [*options.get("flags", []), *([] if is_warm else ["--no-standby"])]
        with project.run(*command, **{**options, "flags": flags}) as run:
            report = run.restart_warm() if is_warm else run.restart()
            assert report.pop("warm") == is_warm
            del report["pid"]
            code = run.finish()
            printed = [re.findall(r"^\[rank 0\] (.*)", run.text(each), re.MULTILINE) for each in ("stdout", "stderr")]
            seen[is_warm] = {**report, "code": code, "printed": printed}
    for name, cold in seen[False].items():
        assert seen[True][name] == cold, name
    return seen[True]


def test_a_script_sees_what_it_would_see_cold_and_so_does_a_process_that_it_spawns(project):
    seen = compare(project, sys.executable, "train.py", "--spawn", "", "a b")
    assert seen["hidden_at_first"] == []
    assert seen["environ"] == ["GRADKEEL_ATTEMPT=1"]
    assert seen["in_child"][0] == "__mp_main__"
    assert seen["code"] == 1
    assert seen["printed"][0][-2:] == ["heavy's exit handler", "the script's exit handler"]
    assert "ValueError: the end" in seen["printed"][1]
    assert any("DeprecationWarning: heavy is old" in line for line in seen["printed"][1])


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "train", "-m"],
        ["-Bumtrain"],
        ["-O", "-X", "utf8", "-W", "ignore", "-c", "import train; train.main()", "x"],
    ],
    ids=["module", "joined", "options and text"],
)
def test_each_way_to_call_python_gives_what_it_gives_cold(project, words):
    compare(project, sys.executable, *words)


def test_a_script_with_a_shebang_line_sees_what_it_would_see_cold(project):
    project.write("tool", "#!/usr/bin/env python\n" + SEES)
    assert compare(project, "./tool")["status"][0].strip() == "python"


def test_it_is_the_same_under_interception(project):
    compare(project, flags=["--intercept"])


@pytest.mark.slow  # it installs a second Python; the other tests here show the same on the toolchain's
def test_it_is_the_same_on_the_oldest_python(tmp_path):
    compare(with_probing_script(Project(tmp_path, intercept.python_of("pytorch-oldest"))))


def test_it_is_the_same_with_buffered_streams_piped_input_and_no_right_to_raise_a_priority(project):
    project.env["PYTHONUNBUFFERED"] = ""
    seen = compare(project, stdin=subprocess.PIPE, prefix=["unshare", "--map-root-user"])
    assert seen["streams"][1][8] == "<class '_io.BufferedWriter'>"


def test_terminals_are_as_they_would_be_cold_also_for_a_package_that_asks_at_its_import(project):
    project.env["PYTHONUNBUFFERED"] = ""
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 100))
    try:
        seen = compare(project, stdin=terminal, stdout=terminal)
    finally:
        os.close(controller)
        os.close(terminal)
    assert seen["seen_by_package"][3:] == [True, True, [100 - len("[rank 0] "), 30]]


def test_only_the_warm_rank_0_reads_the_input(project):
    project.write("train.py", "import sys, probe; probe.report(); print('read', repr(sys.stdin.read()))")
    with project.run(ranks=2, stdin=subprocess.PIPE) as run:
        run.process.stdin.write("a line\n")
        run.process.stdin.close()
        assert run.restart_warm()["warm"]
        assert run.finish() == 0
        assert sorted(run.text("stdout").splitlines()) == ["[rank 0] read 'a line\\n'", "[rank 1] read ''"]


def test_ranks_and_attempts_share_no_seed_and_a_second_fault_finds_a_standby_too(project):
    project.install("dice", "import random; own = random.Random()")
    project.write(
        "train.py", "import dice, random, probe; probe.report(drawn=[hash('a'), random.random(), dice.own.random()])"
    )
    with project.run(ranks=2, restarts=2) as run:
        standbys = run.await_standbys(each=2)
        reports = [run.restart(), run.report(1), run.restart(), run.report(1)]
    assert {each["pid"] for each in reports} == {each.pid for each in standbys}
    assert len({value for each in reports for value in each["drawn"]}) == 12
