"""The panels about snapshots: on a real job that a real Prometheus scrapes, and on made-up pods that disagree."""

import json
import sys
import urllib.request

import prometheus
from support.chart import CHART
from support.dashboards import SNAPSHOT_PANELS, Dashboard, measured_by, promtool
from support.jobs import gradkeel, job, started, wait_for, write

MIB = 1 << 20
LAST_STEP = 5
# Saves 8 MiB until step 2, which goes to disk. After the file `fail` has made a rank fail, it saves on to step 5.
RANK = f"""
import os, sys, time
import torch, torch.distributed as dist
from gradkeel._snapshots.memory import SidecarMemory
from gradkeel.torch import Checkpointer

def await_file(name):
    while not os.path.exists(f"{{sys.argv[1]}}/{{name}}"):
        time.sleep(0.05)

print(os.environ["GRADKEEL_METRICS_URL"], flush=True)
dist.init_process_group("gloo")
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(8)))
objects = {{"model": torch.nn.parallel.DistributedDataParallel(model)}}
checkpointer = Checkpointer(objects, f"{{sys.argv[1]}}/saves", name="run")
if checkpointer.restore() == 0:
    checkpointer.save(2, persist=True)
    await_file("fail")
    sys.exit(1)
for step in range(3, {LAST_STEP + 1}):
    while not checkpointer.save(step):
        pass
for event in ("skipped", "persist_failed"):
    SidecarMemory(os.environ["GRADKEEL_SOCKET"]).report("run", event, {LAST_STEP})
await_file("end")
"""


def test_the_panels_the_alerts_and_top_read_a_job_that_saves_and_restores(tmp_path):
    command = [sys.executable, "-c", RANK, str(tmp_path)]
    document = job(command, (1, 1), restartStrategy="InPlace", backoffLimit=1, warmStandby=False)
    with started(write(tmp_path, document), stderr=None) as process:
        urls = [process.stdout.readline().split()[-1] for _ in range(2)]
        twice = [prometheus.sidecars_at(urls, namespace="team")] * 2
        with prometheus.running(*twice) as server:

            def everywhere(expression):
                wait_for(lambda: len(server.query(expression)) == 4, expression)

            everywhere('gradkeel_snapshot_step{place="partner"} == 2')
            wait_for(lambda: server.query('gradkeel_snapshot_step{place="disk"}'), "the write")
            assert [value for _, value in server.query(measured_by("GradkeelCheckpointWriteFailed"))] == [0]
            (tmp_path / "fail").touch()
            everywhere('gradkeel_snapshot_failures_total{place="disk"} == 1')
            everywhere(f'gradkeel_snapshot_step{{place="partner"}} == {LAST_STEP}')

            board = Dashboard("job", server, namespace="team", job="job")
            assert board.shows("Newest save", "none") == {
                "memory run": LAST_STEP,
                "partner run": LAST_STEP,
                "disk run": 2,
            }
            ages = board.shows("Age of the newest save", "s")
            assert 0 < ages["memory run"] == ages["partner run"]
            assert ages["disk run"] > 0
            sizes = board.shows("Snapshot memory", "bytes")
            # Two saves of half the model, with room to grow.
            assert 8 * MIB < sizes["own"] < 9 * MIB
            assert 8 * MIB < sizes["copy"] < 9 * MIB
            assert 16 * MIB < sizes["total"] < 18 * MIB
            assert board.shows("Restores", "none") == {"memory": 2, "partner": 0, "disk": 0}
            assert board.shows("Failed copies and writes", "none") == {"partner": 0, "disk": 2}
            assert board.shows("Skipped saves", "none")[""] >= 2
            assert [value for _, value in server.query(measured_by("GradkeelCheckpointWriteFailed"))] == [1]
            assert [value for _, value in server.query(measured_by("GradkeelPartnerCopiesFailing"))] == [0]

            # The moment at which a pod's last save was scraped, however late this test runs.
            counts = server.get("query", {"query": "gradkeel_snapshot_save_duration_seconds_count[1h]"})["result"]
            board.time = next(at for at, count in counts[0]["values"] if count == "4")
            longest = max(value for _, value in server.query("gradkeel_snapshot_save_duration_seconds_sum"))
            assert 0 < board.shows("Time in save", "s")["duration"] <= longest
            assert not SNAPSHOT_PANELS & board.unseen

        shown = json.loads(gradkeel("top", process.pid, "-o", "json").stdout)["jobs"][0]["snapshots"]
        (newest,) = shown["checkpointers"]
        assert [newest[place]["step"] for place in ("memory", "partner", "disk")] == [LAST_STEP, LAST_STEP, 2]
        assert newest["disk"]["ageSeconds"] > newest["memory"]["ageSeconds"] > 0
        assert (shown["largestPodBytes"], shown["saves"]) == (sizes["total"], 2 * 4)
        assert shown["ownBytes"] == shown["copyBytes"]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urls[0]) as response:
            promtool("check", "metrics", stdin=response.read().decode())


def test_the_newest_save_is_the_one_that_all_pods_of_the_attempt_have_and_counts_keep_to_the_range(tmp_path):
    def series(name, pod, values, **labels):
        more = "".join(f', {label}="{value}"' for label, value in labels.items())
        return {
            "series": f'gradkeel_{name}{{namespace="a", training_job="a", instance="{pod}"{more}}}',
            "values": values,
        }

    def check(title, expected):
        (query,) = (each["targets"][0]["expr"] for each in panels if each["title"] == title)
        query = query.replace("$namespace", "a").replace("$job", "a").replace("$__range", "30m")
        samples = [{"labels": labels, "value": value} for labels, value in expected.items()]
        return {"expr": query, "eval_time": "60m", "exp_samples": samples}

    panels = json.loads((CHART / "dashboards/gradkeel-job.json").read_text())["panels"]
    steps = {
        ("ahead", "run"): {"memory": 12, "partner": 11, "disk": 5},
        ("behind", "run"): {"memory": 11, "partner": 10, "disk": 8},
        ("left-out", "run"): {"memory": 3},
        ("ahead", "half-copied"): {"memory": 7, "partner": 7},
        ("behind", "half-copied"): {"memory": 7},
    }
    inputs = [
        series("attempt", pod, f"{attempt}x60") for pod, attempt in {"ahead": 2, "behind": 2, "left-out": 1}.items()
    ]
    for (pod, name), by_place in steps.items():
        for place, step in by_place.items():
            inputs.append(series("snapshot_step", pod, f"{step}x60", checkpointer=name, place=place))
            inputs.append(series("snapshot_age_seconds", pod, f"{100 - step}x60", checkpointer=name, place=place))
    # Four before the range and one within it, and two in a new pod before its first scrape.
    inputs.append(series("snapshot_restores_total", "ahead", "4x45 5x14", place="memory"))
    inputs.append(series("snapshot_restores_total", "behind", "_x50 2x10", place="memory"))
    newest = {("run", "memory"): 11, ("run", "partner"): 10, ("run", "disk"): 8, ("half-copied", "memory"): 7}
    expected = {f'{{checkpointer="{name}", place="{place}"}}': step for (name, place), step in newest.items()}
    checks = [
        check("Newest save", expected),
        check("Age of the newest save", {labels: 100 - step for labels, step in expected.items()}),
        check("Restores", {'{place="memory"}': 3}),
    ]
    cases = {"tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]}
    promtool("test", "rules", write(tmp_path, cases))
