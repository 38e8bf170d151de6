"""A job's reports as the metrics, the dashboard and `top` show them. Its ranks make no call that the sidecar serves."""

import json
import math
import re
import sys
import urllib.request

import prometheus
from support.dashboards import PROGRESS_PANELS, Dashboard, promtool
from support.jobs import gradkeel, job, started, wait_for, write

# By the clock that it gives gradkeel, a step takes 2 s and the restart an hour. The second attempt reports one step.
RANK = """
import os, sys, time, gradkeel
rank, attempt = int(os.environ["RANK"]), int(os.environ["GRADKEEL_ATTEMPT"])
for step in [range(495, 501), [400]][attempt]:
    time.monotonic_ns = lambda: (3600 * attempt + 2 * step) * 10**9
    gradkeel.report(step=step + rank, total=1000, loss=[-0.25, float("nan")][attempt])
if attempt == 0:
    print(rank, os.environ["GRADKEEL_METRICS_URL"])
while not os.path.exists(f"{sys.argv[1]}/{attempt}"):
    time.sleep(0.05)
sys.exit(1)
"""


def test_the_panels_and_top_show_rank_0s_progress_through_a_restart(tmp_path):
    command = [sys.executable, "-c", RANK, str(tmp_path)]
    document = job(command, [2, 1], restartStrategy="InPlace", backoffLimit=1, aggregation={"mode": "none"})
    with started(write(tmp_path, document), stderr=None) as process:
        urls = dict(process.stdout.readline().split()[-2:] for _ in range(3))
        with prometheus.running(prometheus.sidecars_at([urls["0"], urls["2"]], namespace="team")) as server:

            def at_step(step):
                wait_for(lambda: server.query(f"gradkeel_progress_step == {step}"), f"step {step}")
                return Dashboard("job", server, namespace="team", job="job")

            board = at_step(500)
            assert board.shows("Done", "percentunit") == {"": 0.5}
            assert board.shows("Step", "locale") == {"": 500}
            assert board.shows("Time left", "s") == {"": 1000}
            assert board.shows("Time per step", "s") == {"": 2}
            assert board.shows("Steps", "locale") == {"step": 500}
            assert board.shows("Loss", "none") == {"loss": -0.25}
            assert not PROGRESS_PANELS & board.unseen
            row = r"^Progress +step 500 of 1000 \(50%\), 16m40s left, loss -0.25, 2.0 s/step$"
            assert re.search(row, gradkeel("top", process.pid).stdout, re.MULTILINE)

            (tmp_path / "0").touch()
            board = at_step(400)
            assert board.shows("Time left", "s") == {"": 1200}
            assert math.isnan(board.shows("Loss", "none")["loss"])

        (shown,) = json.loads(gradkeel("top", process.pid, "-o", "json").stdout)["jobs"]
        assert shown["progress"] == {
            "step": 400,
            "total": 1000,
            "loss": "NaN",
            "secondsPerStep": 2,
            "secondsLeft": 1200,
        }
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urls["0"]) as response:
            promtool("check", "metrics", stdin=response.read().decode())
