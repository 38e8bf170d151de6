"""The queries about restarts and training time that both dashboards use. `jobs` is the matchers that pick the jobs."""

PER_JOB = "by (namespace, training_job)"


def in_latest_attempt(series: str, job: str) -> str:
    """A pod that has been left out of the job still reports what it knew last."""
    attempt = f"gradkeel_attempt{{{job}}}"
    return f"{series} unless on (instance) ({attempt} < scalar(max({attempt})))"


def counts(jobs: str, by: str) -> str:
    """Restarts in the time range. increase() would miss each cause's first, and those between two leaders.

    The operator and the sidecars count the same restarts. The sidecars also do so while it is down.
    """
    counter = f'{{__name__=~"gradkeel_(operator_)?restarts_total", {jobs}}}'
    per_cause = "max by (namespace, training_job, cause)"
    latest = f"{per_cause} (max_over_time({counter}[$__range]))"
    before = f"{per_cause} (last_over_time({counter}[5m] offset $__range))"
    return f"sort_desc(sum by ({by}) (({latest} - {before} or {latest}) > 0))"


def mean_duration(jobs: str, window: str) -> str:
    """Of each job's restarts that ended within the window."""
    seconds, count = (
        f"sum {PER_JOB} (increase(gradkeel_restart_duration_seconds_{part}{{{jobs}}}[{window}]))"
        for part in ("sum", "count")
    )
    return f"{seconds} / ({count} > 0)"


def training_now(jobs: str) -> str:
    """Seconds trained in each second. It is 0 while a job holds GPUs but its new pods report no training yet."""
    trained = f"gradkeel_training_seconds_total{{{jobs}}}"
    holding_gpus = f"max {PER_JOB} (gradkeel_operator_job_gpus{{{jobs}}} > 0)"
    ever_measured = f"max {PER_JOB} (last_over_time({trained}[$__range]))"
    return f"max {PER_JOB} (rate({trained}[$__rate_interval])) or (0 * {holding_gpus} and {ever_measured})"


def training_share(jobs: str) -> str:
    """Over the time range. A long step is counted when it ends, so the limit of 1 comes after the mean."""
    return f"clamp_max(avg_over_time(({training_now(jobs)})[$__range:$__rate_interval]), 1)"
