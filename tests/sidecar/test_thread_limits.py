"""A thread that cannot start ends the job with a message that says so, whichever thread it is."""

import re
import sys

import pytest

from support import jobs

# It uses two groups at once, and sends to another pod.
BUSY_RANK = [sys.executable, "-m", "support.group_scenarios", "uses_every_thread"]


def with_room_for(threads):
    """A prefix under which each process can start so many. A limit on processes would not bind root, so it is one on
    address space, with stacks of 1 GiB."""
    limits = f"ulimit -s {1 << 20} && ulimit -v {(threads << 20) + (900 << 10)}"
    return ["sh", "-c", f'{limits} && MALLOC_ARENA_MAX=1 exec "$@"', "sh"]


def failures_until_it_succeeds(run):
    """What the job says with room for 0, 1, 2... threads."""
    said = []
    while (result := run(with_room_for(len(said)))).returncode != 0:
        assert "ulimit -u" in result.stderr, result.stderr
        said.append(result.stderr)
    return said


def purposes(said):
    return {found for text in said for found in re.findall(r"cannot start a thread ([^:]+):", text)}


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_a_sidecar_that_lacks_a_thread_blames_no_rank(tmp_path, strategy):
    options = {"restartStrategy": strategy, "pod": {"terminationGracePeriodSeconds": 1}}
    path = jobs.write(tmp_path, jobs.job(BUSY_RANK if strategy == "Recreate" else [jobs.C_RANK], (1, 1), **options))
    said = failures_until_it_succeeds(lambda prefix: jobs.run(path, prefix=prefix, cwd=jobs.ROOT / "tests"))
    assert purposes(said) >= {"to answer HTTP requests", "to serve a process", "to serve collectives"}
    for text in said:
        assert not re.search(r"^gradkeel: rank \d+ (?!starts cold)", text, re.M), text


def test_a_rank_that_lacks_a_thread_is_told_which():
    said = failures_until_it_succeeds(lambda prefix: jobs.run("--cpu-ranks", 2, "--", *prefix, jobs.C_RANK))
    assert purposes(said) == {"to run collectives", "to hear from the sidecar"}
