"""`gradkeel top` on a job that restarts in place, whose pods a stand-in for the API server describes."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.jobs import gradkeel, write


def page(node, ranks, calls=0, attempt=None, world_size=0, restarts=0, trained=0):
    """A sidecar's metrics. A pod that has begun no attempt has only its GPUs' series."""
    lines = []
    for rank in ranks:
        labels = f'training_job="job",node="{node}",rank="{rank}",kind="gpu"'
        lines += [f"gradkeel_device_memory_used_bytes{{{labels}}} 1"]
        lines += [f'gradkeel_collective_duration_seconds_count{{{labels},op="allreduce"}} {calls}']
    if attempt is not None:
        labels = f'training_job="job",node="{node}"'
        values = {
            "attempt": attempt,
            "world_size": world_size,
            "restart_duration_seconds_count": restarts,
            "restart_duration_seconds_sum": 1.5 * restarts,
            "training_seconds_total": trained,
            "standby_memory_bytes": 1 << 20,
        }
        lines += [f"gradkeel_{name}{{{labels}}} {value}" for name, value in values.items()]
        lines += [f'gradkeel_restarts_total{{{labels},cause="Resized"}} {attempt}']
    return "\n".join(lines) + "\n"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pods = self.server.pods
        if found := re.search(r"/pods/(\w+):\d+/proxy/metrics", self.path):
            pages = pods[found[1]]
            body = pages.pop(0) if len(pages) > 1 else pages[0]
        elif "/pods" in self.path:
            items = [
                {
                    "metadata": {"name": name, "labels": {"gradkeel.io/node-rank": str(number)}},
                    "status": {"phase": "Running" if pages else "Pending"},
                }
                for number, (name, pages) in enumerate(pods.items())
            ]
            body = json.dumps({"items": items})
        else:
            body = json.dumps({"spec": {"restartStrategy": "InPlace"}, "status": {"phase": "Running"}})
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def top(tmp_path):
    """Runs it once on these pods. Each has a list of pages, one for each scrape, and none if it is pending."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {}}],
        }

        def run(pods, *options):
            server.pods = pods
            result = gradkeel("top", "job", "--kubeconfig", write(tmp_path, config), *options)
            assert result.returncode == 0, result.stdout + result.stderr
            return result.stdout

        yield run
        server.shutdown()


def test_only_the_ranks_of_the_latest_attempt_are_shown(top):
    pods = {
        "leaving": [page("a", [0, 1], attempt=1, world_size=6, restarts=1, trained=10)],
        "old": [page("b", [0, 1], attempt=2, world_size=4, restarts=2, trained=30)],
        "young": [page("c", [2, 3], attempt=2, world_size=4, trained=5)],
        "arriving": [page("d", [2, 3])],
        "unscheduled": [],
    }
    (job,) = json.loads(top(pods, "-o", "json"))["jobs"]
    assert [(rank["rank"], rank["node"]) for rank in job["ranks"]] == [(0, "b"), (1, "b"), (2, "c"), (3, "c")]
    assert (job["pendingPods"], job["silentWorkers"]) == (["unscheduled"], [])
    assert job["snapshots"] is None
    assert job["inPlace"] == {
        "attempt": 2,
        "worldSize": 4,
        "restartsByCause": {"Resized": 2},
        "meanRestartSeconds": 1.5,
        "trainingSeconds": 30,
        "recentTrainingShare": 0,
        "standbyBytes": 3 << 20,
    }
    rows = [" ".join(line.split()) for line in top(pods).splitlines()[1:6]]
    assert rows.pop(2).startswith("Training 30.0 s in all, 0% of the last ")
    assert rows == [
        "Attempt 2, with 4 ranks",
        "Restarts 2 Resized; 1.5 s on average",
        "Standby 3.00 MiB",
        "Pending 1 pod: unscheduled",
    ]


@pytest.mark.parametrize(("attempt", "recent_calls"), [(0, 95), (1, None)])
def test_a_rank_is_not_compared_with_the_one_that_had_its_number_before_a_restart(top, attempt, recent_calls):
    pages = [page("a", [0], calls=5, attempt=0), page("a", [0], calls=100, attempt=attempt, trained=9999)]
    (job,) = json.loads(top({"pod": pages}, "-o", "json"))["jobs"]
    assert job["recentCollectives"].get("allreduce", {}).get("calls") == recent_calls
    assert job["inPlace"]["recentTrainingShare"] == 1


def snapshot_lines(own, copy, name="run", failed_writes=0, **newest):
    """`newest` is the step and the age in each place."""
    values = {'memory_bytes{role="own"}': own << 20, 'memory_bytes{role="copy"}': copy << 20}
    values |= {"save_duration_seconds_count": 30, "save_duration_seconds_sum": 1.5, "skipped_saves_total": 10}
    values |= {'failures_total{place="disk"}': failed_writes, 'restores_total{place="memory"}': 1}
    return "".join(f"gradkeel_snapshot_{series} {value}\n" for series, value in values.items()) + saves(name, **newest)


def saves(name, **newest):
    return "".join(
        f'gradkeel_snapshot_{gauge}{{checkpointer="{name}",place="{place}"}} {value}\n'
        for place, values in newest.items()
        for gauge, value in zip(("step", "age_seconds"), values, strict=True)
    )


def snapshot_rows(screen):
    rows = (" ".join(line.split()) for line in screen.splitlines())
    return [row for row in rows if row.startswith(("Snapshots", "Saving", "In memory", "On "))]


def test_a_jobs_newest_save_is_the_one_that_all_pods_of_its_attempt_have(top):
    pods = {
        "leaving": [page("a", [0], attempt=1) + snapshot_lines(1, 0, memory=(3, 500))],
        "ahead": [page("b", [0], attempt=2) + snapshot_lines(4, 6, memory=(12, 1), partner=(11, 2), disk=(5, 60))],
        "behind": [
            page("c", [1], attempt=2)
            + snapshot_lines(3, 4, failed_writes=2, memory=(11, 2), partner=(10, 3), disk=(8, 30))
        ],
    }
    assert json.loads(top(pods, "-o", "json"))["jobs"][0]["snapshots"] == {
        "ownBytes": 8 << 20,
        "copyBytes": 10 << 20,
        "largestPodBytes": 10 << 20,
        "checkpointers": [
            {
                "name": "run",
                "memory": {"step": 11, "ageSeconds": 2},
                "partner": {"step": 10, "ageSeconds": 3},
                "disk": {"step": 8, "ageSeconds": 30},
            }
        ],
        "saves": 90,
        "meanSaveSeconds": 0.05,
        "skippedSaves": 30,
        "failuresByPlace": {"disk": 2},
        "restoresByPlace": {"memory": 3},
    }
    assert snapshot_rows(top(pods)) == [
        "Snapshots 8.00 MiB, and 10.00 MiB of copies",
        "Saving 50.0 ms on average; 25% skipped",
        "In memory step 11, 2.0 s old",
        "On partners step 10, 3.0 s old",
        "On disk 2 failed writes; step 8, 30.0 s old",
    ]


def test_several_checkpointers_are_named_and_one_pods_copy_is_not_the_jobs(top):
    second = saves("a\x1b[2J\\nb", memory=(7, 4))
    pods = {
        "copied": [page("a", [0], attempt=0) + snapshot_lines(1, 0, memory=(2, 1), partner=(2, 1)) + second],
        "uncopied": [page("b", [1], attempt=0) + snapshot_lines(1, 0, memory=(2, 1))],
    }
    (newest,) = snapshot_rows(top(pods))[2:]
    assert re.fullmatch(r"In memory step 7 of a[^\x1b]+ b, 4.0 s old; step 2 of run, 1.0 s old", newest)
