"""The queries about a job's snapshots. `job` is the matchers that pick the job."""

import restarts


def _newest_save(gauge: str, job: str, oldest: str, newest: str) -> str:
    """A save is in memory or copied once that holds for every pod. It is on disk once any pod says so."""
    memory, partner, disk = (
        restarts.in_latest_attempt(f'gradkeel_snapshot_{gauge}{{{job}, place="{place}"}}', job)
        for place in ("memory", "partner", "disk")
    )
    by = "by (checkpointer, place)"
    not_copied = f"({memory}) unless ignoring (place) ({partner})"
    copied = f"{oldest} {by} ({partner}) unless on (checkpointer) ({not_copied})"
    return f"{oldest} {by} ({memory}) or ({copied}) or {newest} {by} ({disk})"


def step(job: str) -> str:
    return _newest_save("step", job, oldest="min", newest="max")


def age(job: str) -> str:
    return _newest_save("age_seconds", job, oldest="max", newest="min")


def count(counter: str, job: str, *labels: str) -> str:
    """Over all pods in the time range. increase() would miss what a pod counted before its first scrape."""
    series = f"gradkeel_snapshot_{counter}{{{job}}}"
    per_pod = f"max by ({', '.join(['instance', *labels])})"
    new = f"last_over_time({series}[$__range]) unless last_over_time({series}[5m] offset $__range)"
    return f"sum by ({', '.join(labels)}) ({per_pod} ({new} or round(increase({series}[$__range]))))"
