"""A short run of the soak of checkpoints, and proof that its checks can fail."""

import json
import random

import pytest
from checkpoint_soak import soak

from support.checkpointed import TrainingRecords


@pytest.mark.slow  # test_checkpoint_memory.py stops a save at each stage, and the cluster's test kills at random
def test_a_run_that_is_killed_at_random_repeats_at_most_two_steps_and_ends_with_the_same_bits(tmp_path):
    soak("two-workers", 4, random.Random(1), tmp_path)


def records_of(folder, *attempts):
    """Of one rank. Each attempt is the step that it restores, and its states from there on."""
    records, lines = TrainingRecords(folder), []
    for attempt, (first, states) in enumerate(attempts):
        events = [("start", "")]
        for step, state in enumerate(states, first):
            text = {"step": step, "shared": state, "own": state, "moments": 0}
            events += [("restored", text)] if step == first else [("step", text), ("saved", text)]
        who = {"attempt": attempt, "rank": 0, "size": 1, "pod": "", "pid": 0, "pid_namespace": ""}
        lines += [json.dumps({"kind": kind, "text": text, "time": attempt, **who}) + "\n" for kind, text in events]
    (folder / "records").write_text("".join(lines))
    return records


def test_the_records_show_a_third_repeated_step(tmp_path):
    assert records_of(tmp_path, (0, "abcd"), (2, "cde")).check_goes_on(0, 1) == 2
    with pytest.raises(AssertionError, match="began step 4, and 1 restored step 1"):
        records_of(tmp_path, (0, "abcd"), (1, "bcde")).check_goes_on(0, 1)


def test_the_records_show_a_wrong_state(tmp_path):
    with pytest.raises(AssertionError, match="this step has had the state"):
        records_of(tmp_path, (0, "abcd"), (3, "xe")).read()
    unbroken = records_of(tmp_path / "unbroken", (0, "abcde"))
    records_of(tmp_path, (0, "abcd"), (3, "de")).check_same_bits(unbroken)
    with pytest.raises(AssertionError, match=r"step and rank \(1, 4, 0\)"):
        records_of(tmp_path, (0, "abcd"), (3, "dx")).check_same_bits(unbroken)
