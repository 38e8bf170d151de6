"""The queries about a job's progress. `job` is the matchers that pick the job."""

import restarts


def latest(gauge: str, job: str) -> str:
    """One line for the job, whichever pod has rank 0."""
    return f"max({restarts.in_latest_attempt(f'gradkeel_progress_{gauge}{{{job}}}', job)})"


def share_done(job: str) -> str:
    return f"clamp_max({latest('step', job)} / {latest('total_steps', job)}, 1)"
