"""One job's dashboard.

Every query starts with `max by`, so a rank keeps one line across restarts, and being scraped twice does no harm.
"""

import progress
import restarts
import snapshots
from panels import FULLNESS, TRAINING, Colours, DashboardBuilder, bars, choice, grid, lines, number, stacks

JOB = 'namespace="$namespace", training_job="$job"'
RANK = "rank {{rank}} on {{node}} {{device}}"
MOST_SHOWN = 16

HOLDERS = {"trainer": "blue", "aggregation": "purple", "sidecar": "yellow", "other": "orange", "free": "#80808040"}
LINKS = {"nvlink": "green", "pcie-p2p": "blue", "p2p": "blue", "shm": "orange", "net": "purple"}
LATENESS: Colours = [(None, "green"), (0.1, "orange"), (0.25, "red")]
WAITING: Colours = [(None, "green"), (60, "orange"), (300, "red")]
FAILURES: Colours = [(None, "green"), (1, "orange")]


def series(name: str, *matchers: str) -> str:
    return f"gradkeel_{name}{{{', '.join([JOB, *matchers])}}}"


def rate(name: str, *matchers: str) -> str:
    return f"rate({series(name, *matchers)}[$__rate_interval])"


def by_rank(expression: str, *labels: str) -> str:
    """Adds `device`, such as "GPU 3", where the index is known."""
    grouped = f"max by ({', '.join(['rank', 'node', 'gpu', *labels])}) ({expression})"
    return f'label_replace({grouped}, "device", "GPU $1", "gpu", "(.+)")'


USED = by_rank(series("device_memory_used_bytes"))
FULL = by_rank(f"{series('device_memory_used_bytes')} / {series('device_memory_total_bytes')}")
ROOM = by_rank(f"{series('device_memory_total_bytes')} - {series('device_memory_used_bytes')}")
LATE = by_rank(rate("rank_late_seconds_total"))
WAIT = by_rank(series("rank_waiting_seconds"))


def bandwidth(*matchers: str) -> str:
    """Bytes per second of the rank that waits least, since a wait for other ranks says nothing about the links."""
    moved, spent = rate("collective_bytes_total", *matchers), rate("collective_duration_seconds_sum", *matchers)
    return f"max by (op) (({moved} > 0) / ({spent} > 0))"


def overview(builder: DashboardBuilder) -> None:
    builder.add(
        "Fullest GPU",
        "The largest share of a GPU's memory that is in use. It caps the batch size.",
        number(f"topk(1, {FULL})", "percentunit", RANK, FULLNESS),
        4,
    )
    builder.add("Least room left", "The least free memory on any GPU.", number(f"bottomk(1, {ROOM})", "bytes", RANK), 4)
    builder.add(
        "Imbalance",
        "How much more memory is in use on one GPU than on another, at most.",
        number(f"max({USED}) - min({USED})", "bytes"),
        4,
    )
    builder.add(
        "Most waited for",
        "The rank that arrives last at collectives, and the share of the time that this costs.",
        number(f"topk(1, {LATE} > 0)", "percentunit", RANK, LATENESS).no_value("nobody"),
        4,
    )
    builder.add(
        "Longest present wait",
        "How long a rank has been waiting for others. It keeps growing while the job hangs.",
        number(f"max({WAIT})", "s", colours=WAITING),
        4,
    )
    builder.add(
        "All-reduce speed",
        "A rank's bytes for each second in an all-reduce, on the rank that waits least.",
        number(bandwidth('op="allreduce"'), "binBps"),
        4,
    )


def steps(builder: DashboardBuilder) -> None:
    builder.section("Progress")
    step = progress.latest("step", JOB)
    builder.add(
        "Done",
        "The step as a share of the total, both as rank 0 has given them to gradkeel.report().",
        number(progress.share_done(JOB), "percentunit").no_value("no total reported"),
        6,
    )
    builder.add("Step", "The last that rank 0 has reported.", number(step, "locale").no_value("not reported"), 6)
    builder.add(
        "Time left",
        "What the remaining steps take at the present pace.",
        number(progress.latest("remaining_seconds", JOB), "s").no_value("not known"),
        6,
    )
    builder.add(
        "Time per step",
        "The mean of the last 15 minutes, with evaluations and checkpoints, and without restarts.",
        number(progress.latest("step_duration_seconds", JOB), "s").no_value("not known"),
        6,
    )
    builder.add(
        "Steps",
        "It is flat during a hang, and falls when a restart goes back to an earlier save.",
        lines({"step": step}, "locale", from_zero=False),
        12,
    )
    builder.add(
        "Loss",
        "Rank 0's last report before each scrape. The line ends where the loss is not finite.",
        lines({"loss": progress.latest("loss", JOB)}, "none", from_zero=False),
        12,
    )


def memory(builder: DashboardBuilder) -> None:
    builder.section("Memory")
    held = by_rank(series("device_memory_bytes"), "holder")
    parts = f'({held} or label_replace({ROOM}, "holder", "free", "", "")) and on (rank) topk({MOST_SHOWN}, {FULL})'
    named = f'label_replace({parts}, "bar", "rank $1 on", "rank", "(.*)")'
    builder.add(
        "Who holds the memory",
        f"On the {MOST_SHOWN} fullest GPUs. other is other programs, and what the driver does not let gradkeel "
        "attribute: in a pod, often the trainer's.",
        stacks(f'label_join({named}, "bar", " ", "bar", "node", "device")', "bytes", "bar", "holder", HOLDERS),
        12,
    )
    builder.add(
        "Who owns the aggregation",
        f"The store values and optimizer state of the {MOST_SHOWN} ranks that own most. A plain all-reduce keeps none.",
        bars(f"topk({MOST_SHOWN}, {by_rank(series('aggregation_owned_bytes'))})", "bytes", RANK),
        12,
    )
    builder.add(
        "Memory in use", "As in nvidia-smi. For a CPU rank, its resident set.", lines({RANK: USED}, "bytes"), 12
    )
    peak = by_rank(f"{series('device_memory_peak_bytes')} / {series('device_memory_total_bytes')}")
    builder.add(
        "Peak memory",
        "The fullest that each GPU has been since its pod started, between scrapes too.",
        bars(f"topk({MOST_SHOWN}, {peak})", "percentunit", RANK, FULLNESS).max(1),
        12,
    )


def waiting(builder: DashboardBuilder) -> None:
    builder.section("Waiting")
    builder.add(
        "Time lost to each rank",
        "The share of the time in which the others wait for that rank.",
        lines({RANK: LATE}, "percentunit"),
        12,
    )
    builder.add(
        "Present wait",
        "How long each rank has been waiting. In a hang, the rank that stays at 0 is the absent one.",
        lines({RANK: WAIT}, "s"),
        12,
    )


def collectives(builder: DashboardBuilder) -> None:
    builder.section("Collectives")
    buckets = f"sum by (op, le) ({rate('collective_duration_seconds_bucket')})"
    quantiles = {
        "{{op}} median": f"histogram_quantile(0.5, {buckets})",
        "{{op}} 99th percentile": f"histogram_quantile(0.99, {buckets})",
    }
    builder.add("Duration", "From a call to its result, with the wait for other ranks.", lines(quantiles, "s"), 8)
    builder.add(
        "Speed",
        "A rank's bytes for each second in the collective, on the rank that waits least.",
        lines({"{{op}}": bandwidth()}, "binBps"),
        8,
    )
    calls = f"max by (op) ({rate('collective_duration_seconds_count')})"
    builder.add("Calls", "Of the rank that makes most.", lines({"{{op}}": calls}, "ops"), 8)


def attempts(builder: DashboardBuilder) -> None:
    builder.section("Restarts")
    builder.add(
        "Time spent training",
        "The share of the dashboard's time range, while the job had pods. Work lost since a checkpoint counts too.",
        number(restarts.training_share(JOB), "percentunit", colours=TRAINING),
        6,
    )
    builder.add(
        "Mean restart",
        "From the end of an attempt until the ranks train again, within the dashboard's time range.",
        number(restarts.mean_duration(JOB, "$__range"), "s").no_value("no restarts in place"),
        6,
    )
    attempt = series("attempt")
    builder.add("Attempt", "Of a job that restarts in place. The first is 0.", number(f"max({attempt})", "none"), 6)
    standby = f"max({series('standby_memory_bytes')})"
    builder.add("Standby memory", "Of the pod whose warm standbys take most.", number(standby, "bytes"), 6)
    builder.add(
        "Restarts by cause",
        "Within the dashboard's time range.",
        bars(restarts.counts(JOB, "cause"), "none", "{{cause}}").no_value("no restarts"),
        6,
    )
    builder.add(
        "Restart duration",
        "Of each restart in place, when it has ended.",
        lines({"duration": restarts.mean_duration(JOB, "$__rate_interval")}, "s"),
        6,
    )
    builder.add(
        "Training",
        "The share of the time in which the job trains. It dips at a restart or a hang.",
        lines({"training": f"clamp_max({restarts.training_now(JOB)}, 1)"}, "percentunit"),
        6,
    )
    # A pod that has been left out still reports the size of its last attempt.
    size = f"max({series('world_size')} and {attempt} == scalar(max({attempt})))"
    builder.add("World size", "The ranks of the latest attempt.", lines({"ranks": size}, "none"), 6)


def saves(builder: DashboardBuilder) -> None:
    builder.section("Snapshots")
    place = "{{place}} {{checkpointer}}"
    builder.add(
        "Newest save",
        "The newest step that all pods have in memory, that all partners have a copy of, and that is on disk.",
        number(snapshots.step(JOB), "none", place).no_value("no Checkpointer"),
        8,
    )
    builder.add(
        "Restores",
        "Of all ranks within the dashboard's time range, by where the state came from.",
        number(snapshots.count("restores_total", JOB, "place"), "none", "{{place}}"),
        6,
    )
    builder.add(
        "Failed copies and writes",
        "Within the dashboard's time range. A copy also fails when the partner's pod is lost.",
        number(snapshots.count("failures_total", JOB, "place"), "none", "{{place}}", FAILURES),
        6,
    )
    builder.add(
        "Skipped saves",
        "Of all ranks within the dashboard's time range. A save is skipped while the last one is still being copied.",
        number(snapshots.count("skipped_saves_total", JOB), "none"),
        4,
    )
    builder.add(
        "Age of the newest save",
        "The training that would be lost with a rank (memory), with a pod (partner) or with all pods (disk).",
        lines({place: snapshots.age(JOB)}, "s"),
        8,
    )
    held = series("snapshot_memory_bytes")
    sizes = {"{{role}}": f"max by (role) ({held})", "total": f"max(sum without (role) ({held}))"}
    builder.add(
        "Snapshot memory",
        "Of the sidecar that holds most: its own pod's saves, and its copies of other pods'.",
        lines(sizes, "bytes"),
        8,
    )
    blocked, saved = (rate(f"snapshot_save_duration_seconds_{part}") for part in ("sum", "count"))
    builder.add(
        "Time in save",
        "How long a save blocks a rank on average, in the slowest pod.",
        lines({"duration": f"max({blocked} / ({saved} > 0))"}, "s"),
        8,
    )


def links(builder: DashboardBuilder) -> None:
    builder.section("Links")
    for title, description, source in [
        ("Links in the hardware", "What two GPUs of one worker could use, by rank.", "hardware"),
        ("Links that NCCL chose", "What NCCL reports for the ranks that it has connected.", "nccl"),
    ]:
        pairs = series("peer_link_info", f'source="{source}"')
        builder.add(title, description, grid(f"max by (rank, peer, link) ({pairs})", "rank", "peer", "link", LINKS), 12)


def build() -> DashboardBuilder:
    known = '__name__=~"gradkeel_(device_memory_total_bytes|attempt|snapshot_memory_bytes|progress_step)"'
    builder = DashboardBuilder(
        "gradkeel-job",
        "gradkeel / Job",
        choice("namespace", f"label_values({{{known}}}, namespace)", many=False),
        choice("job", f'label_values({{{known}, namespace="$namespace"}}, training_job)', many=False),
    )
    for part in (overview, steps, memory, waiting, collectives, attempts, saves, links):
        part(builder)
    return builder
