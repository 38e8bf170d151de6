"""The job dashboard and the alerts, against a real Prometheus. tests/cluster/test_release.py has the operator's."""

import filecmp
import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest
import yaml
from pytest import approx  # noqa: PT013

import prometheus
from support.chart import CHART, WITH_PROMETHEUS_OPERATOR, render
from support.dashboards import (
    PROGRESS_PANELS,
    RESTART_PANELS,
    RULES,
    SNAPSHOT_PANELS,
    WINDOW,
    Dashboard,
    measured_by,
    promtool,
)
from support.gpus import Machine
from support.jobs import ROOT, extra, job, shell, started, wait_for, write
from support.uneven_job import DELAY, MIB, OWNED_MIB, TRAINER_MIB

GPUS = (3, 2, 4)
RANKS = [f"rank {rank} on {socket.gethostname()} GPU {gpu}" for rank, gpu in enumerate(GPUS)]
TOTAL_MIB = (1024, 16384, 8192)
FOREIGN_MIB = (0, 15000, 0)
CONTEXT_MIB, SLOTS_MIB = 256, 80
ON_HOST = os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"


def test_the_shipped_dashboards_are_what_the_code_generates(tmp_path):
    subprocess.run([extra("grafana", "python"), ROOT / "charts/dashboards/generate.py", tmp_path], check=True)
    names = sorted(os.listdir(tmp_path))
    assert names == sorted(os.listdir(CHART / "dashboards"))
    assert filecmp.cmpfiles(tmp_path, CHART / "dashboards", names, shallow=False)[0] == names, "run make generate"


def test_the_chart_ships_them_whole_where_grafanas_sidecar_looks():
    objects = render(dashboards={"namespace": "grafana", "annotations": {"grafana_folder": "ML"}}).values()
    maps = [each for each in objects if each["kind"] == "ConfigMap"]
    assert {name: json.loads(text) for each in maps for name, text in each["data"].items()} == {
        path.name: json.loads(path.read_text()) for path in (CHART / "dashboards").iterdir()
    }
    for metadata in (each["metadata"] for each in maps):
        assert (metadata["namespace"], metadata["labels"]["grafana_dashboard"]) == ("grafana", "1")
        assert metadata["annotations"] == {"grafana_folder": "ML"}
    assert "ConfigMap" not in {kind for kind, _ in render(dashboards={"enabled": False})}


def test_each_alert_fires_for_its_fault_and_not_otherwise():
    cases = ROOT / "tests/charts/alerts_test.yaml"
    promtool("check", "rules", "--lint-fatal", RULES)
    promtool("test", "rules", cases)
    checks = [check for test in yaml.safe_load(cases.read_text())["tests"] for check in test["alert_rule_test"]]
    assert {(check["alertname"], "exp_alerts" in check) for check in checks} == {
        (rule["alert"], fires) for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] for fires in (0, 1)
    }


def test_the_charts_rules_are_the_files_but_for_its_own_leader_and_those_disabled(tmp_path):
    objects = render(*WITH_PROMETHEUS_OPERATOR, monitoring={"disabledAlerts": ["GradkeelMemoryImbalance"]})
    shipped = objects["PrometheusRule", "gk-alerts"]["spec"]
    promtool("check", "rules", write(tmp_path, shipped))
    *rules, down = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    assert shipped["groups"][0]["rules"] == [
        *(rule for rule in rules if rule["alert"] != "GradkeelMemoryImbalance"),
        {**down, "expr": 'absent(gradkeel_operator_leader{namespace="system"} == 1)'},
    ]


def metrics_url(process):
    return next(line.split()[-1] for line in process.stdout if "http://" in line)


@pytest.fixture
def scraped(tmp_path):
    """The uneven job, scraped twice, beside a full GPU of another job and of one with its name in another namespace."""
    sim = Machine(
        tmp_path,
        6,
        memory_mib=[dict(zip(GPUS, TOTAL_MIB, strict=True)).get(gpu, 100) for gpu in range(6)],
        foreign_mib={2: FOREIGN_MIB[1], 0: 100, 1: 100},
        nvlink=[[2, 3]],
        pcie=[[3, 4]],
    )
    idle, uneven = shell("echo $GRADKEEL_METRICS_URL; exec sleep 999"), [sys.executable, "-m", "support.uneven_job"]
    files = [
        write(tmp_path, job(command, name=name, workers=[{"gpus": gpus}]), f"{gpus[0]}.json")
        for command, name, gpus in [([*uneven, f"{tmp_path}/hang"], "job", GPUS), (idle, "job", [0]), (idle, "b", [1])]
    ]
    options = {"env": sim.env(), "cwd": ROOT / "tests", "stderr": None}
    with (
        started(files[0], **options) as ours,
        started(files[1], **options) as same_name,
        started(files[2], **options) as other,
    ):
        url = metrics_url(ours)
        with prometheus.running(
            prometheus.sidecars_at([url, metrics_url(other)], namespace="team"),
            prometheus.sidecars_at([url], namespace="team"),
            prometheus.sidecars_at([metrics_url(same_name)], namespace="elsewhere"),
        ) as server:
            yield server, url


def check_memory(board):
    # Each GPU has the rank's context and the sidecar's. The size of NCCL's own buffers is up to the simulator.
    held = board.shows("Who holds the memory", "bytes")
    used = board.shows("Memory in use", "bytes")
    assert len(held) == 3 * 5
    for rank, name in enumerate(RANKS):
        mib = {holder: size / MIB for (bar, holder), size in held.items() if bar == name}
        assert mib["aggregation"] == approx(SLOTS_MIB + (OWNED_MIB if rank == 2 else 0), abs=4)
        trainer = CONTEXT_MIB + TRAINER_MIB[rank]
        assert mib["trainer"] == (trainer if ON_HOST else approx(trainer / 2, abs=trainer / 2))
        assert mib["trainer"] + mib["sidecar"] + mib["other"] == trainer + CONTEXT_MIB + FOREIGN_MIB[rank]
        assert sum(mib.values()) == TOTAL_MIB[rank]
        assert used[name] / MIB == TOTAL_MIB[rank] - mib["free"]

    shares = {name: used[name] / MIB / total for name, total in zip(RANKS, TOTAL_MIB, strict=True)}
    assert board.shows("Fullest GPU", "percentunit") == {RANKS[1]: shares[RANKS[1]]}
    assert board.shows("Least room left", "bytes") == {RANKS[0]: TOTAL_MIB[0] * MIB - used[RANKS[0]]}
    assert board.shows("Imbalance", "bytes") == {"": (FOREIGN_MIB[1] + TRAINER_MIB[1] - TRAINER_MIB[0]) * MIB}
    assert board.shows("Peak memory", "percentunit") == approx(shares)
    assert board.shows("Who owns the aggregation", "bytes") == dict(zip(RANKS, [0, 0, OWNED_MIB * MIB], strict=True))
    return shares


def check_links(board):
    pairs = {("0", "1"): "nvlink", ("0", "2"): "pcie-p2p", ("1", "2"): "shm"}
    links = pairs | {(peer, rank): link for (rank, peer), link in pairs.items()}
    assert board.shows("Links in the hardware", None) == links
    chosen = board.shows("Links that NCCL chose", None)
    assert {rank for rank, _ in chosen} == {"0", "1", "2"}
    assert chosen.items() <= links.items()


def check_collectives(board, server):
    """A loaded machine stretches every step, so the bounds are those that no load can break."""

    def grown(series, rank):
        selector = f'gradkeel_collective_{series}{{job="job-1",op="allreduce",rank="{rank}"}}[{WINDOW}s]'
        (samples,) = server.get("query", {"query": selector, "time": board.time})["result"]
        return float(samples["values"][-1][1]) - float(samples["values"][0][1])

    assert 0 < board.shows("Calls", "ops")["allreduce"] < 2 / DELAY
    durations = board.shows("Duration", "s")
    assert 0 < durations["allreduce median"] < durations["allreduce 99th percentile"] > DELAY / 2
    speed = max(2 * MIB * grown("duration_seconds_count", r) / grown("duration_seconds_sum", r) for r in range(3))
    assert board.shows("Speed", "binBps") == {"allreduce": approx(speed, rel=0.4)}
    assert board.shows("All-reduce speed", "binBps") == {"": approx(speed, rel=0.4)}
    late = board.shows("Time lost to each rank", "percentunit")
    assert late.keys() == set(RANKS)
    assert max(late[RANKS[0]], late[RANKS[2]]) < late[RANKS[1]] < 1.5
    assert board.shows("Most waited for", "percentunit") == {RANKS[1]: late[RANKS[1]]}


def test_every_panel_and_alert_reads_a_real_job_rightly(scraped, tmp_path):
    server, url = scraped

    def dashboard():
        return Dashboard("job", server, namespace="team", job="job")

    def alert(name, at):
        ours = f'({measured_by(name)}) and on (namespace, training_job) gradkeel_peer_link_info{{job="job-1"}}'
        return {labels.get("rank"): value for labels, value in server.query(ours, at)}

    steps = 'gradkeel_collective_duration_seconds_count{op="allreduce"}'
    wait_for(lambda: len(server.query(f"{steps} - {steps} offset {WINDOW}s > 3")) == 6, "a steady job")
    wait_for(lambda: len(server.query("up == 1")) == 4, "every target")
    board = dashboard()
    assert (board.choices("namespace"), board.choices("job")) == (["elsewhere", "team"], ["b", "job"])
    shares = list(check_memory(board).values())
    check_links(board)
    check_collectives(board, server)
    assert alert("GradkeelMemoryNearlyFull", board.time) == dict(zip("012", shares, strict=True))
    assert alert("GradkeelMemoryImbalance", board.time) == {None: approx(shares[1] - shares[2])}
    late = alert("GradkeelStraggler", board.time)
    assert max(late, key=late.get) == "1"
    assert alert("GradkeelJobIdle", board.time)[None] > 0

    (tmp_path / "hang").touch()
    wait_for(lambda: len(server.query("gradkeel_rank_waiting_seconds > 2")) == 4, "the hang")
    hung = dashboard()
    waits = hung.shows("Present wait", "s")
    assert waits[RANKS[1]] == 0
    assert min(waits[RANKS[0]], waits[RANKS[2]]) > 2
    assert hung.shows("Longest present wait", "s") == {"": max(waits.values())}
    assert alert("GradkeelJobStalled", hung.time) == {None: max(waits.values())}
    assert board.shows("Restarts by cause", "none") == {}
    assert board.unseen & hung.unseen <= PROGRESS_PANELS | RESTART_PANELS | SNAPSHOT_PANELS

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        promtool("check", "metrics", stdin=response.read().decode())
