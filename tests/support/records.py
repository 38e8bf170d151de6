"""What `gradkeel ls` and `logs` say of recorded runs."""

import json

from support.jobs import gradkeel


def output_of(*arguments, **options):
    result = gradkeel(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments, **options):
    result = gradkeel(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    return result.stderr


def recorded_runs():
    """By name, oldest first."""
    return {run["name"]: run for run in json.loads(output_of("ls", "-o", "json"))["runs"]}


def state_of(name):
    return recorded_runs().get(name, {}).get("state")
