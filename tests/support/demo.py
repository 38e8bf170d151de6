"""What `make demo` must show, with or without a cluster."""

import re

STEPS_IN_AN_EPOCH = 30


def assert_goes_on_after_the_kill(output):
    before, restored, after = re.split(r"gradkeel: restored step (\d+) from memory\n", output)
    assert re.search(r"Killing rank 0.*rank 0 .*was killed by signal 9", before, re.S)
    epochs_before, epochs_after = (
        [int(each) for each in re.findall(r"epoch +(\d+)/", part)] for part in (before, after)
    )
    assert int(restored) >= epochs_before[-1] * STEPS_IN_AN_EPOCH
    assert epochs_after == list(range(int(restored) // STEPS_IN_AN_EPOCH + 1, 16))
    assert epochs_after
