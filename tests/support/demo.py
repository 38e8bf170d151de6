"""What `make demo` must show, with or without a cluster."""

import re
import subprocess

STEPS_IN_AN_EPOCH = 30


def assert_shows_the_hang(output, uuids):
    """`uuids` are those of GPUs 3, 1 and 2, which the job names."""
    hang = output.split("Part 2 of 2")[0]
    assert dict(re.findall(r"^\[rank (\d)\] on (GPU-\S+)$", hang, re.M)) == dict(zip("012", uuids, strict=True))
    assert re.search(r"rank [02] has waited 3 s in allreduce #5 .* for rank 1\n", hang)
    assert re.search(rf"Rank 1 \(.*{uuids[1]}.*\) is running, but has not made the call", hang)
    assert re.search(r'Stack of rank 1:\n.*hang\.py", line \d+, in load_batch', hang, re.S)
    top = hang.split("==> gradkeel top")[1]
    assert re.search(r"^Fullest +rank 0 ", top, re.M)
    assert re.search(r"^Waiting now +all but rank 1, ", top, re.M)
    rows = re.findall(r"^(\d) +\S+ +(\d) +\[.*  (-|\d\S* \S+)  +(?:-|\d\S* \S+)$", top, re.M)
    waiting = [(rank, gpu, wait != "-") for rank, gpu, wait in rows]
    assert waiting == [("0", "3", True), ("1", "1", False), ("2", "2", True)], top


def assert_ends_with_commands_that_exist(output):
    suggested = re.findall(r"^    .*?gradkeel (\w+)(.*)", output.split("==> What to try next")[1], re.M)
    assert {"ls", "logs", "stacks", "submit"} <= {command for command, _ in suggested}
    for command, rest in suggested:
        known = subprocess.check_output(["gradkeel", command, "--help"], text=True)
        assert [flag for flag in re.findall(r"--[\w-]+", rest) if flag not in known] == []


def assert_goes_on_after_the_kill(output):
    before, restored, after = re.split(r"gradkeel: restored step (\d+) from memory\n", output)
    assert re.search(r"Killing rank 0.*rank 0 .*was killed by signal 9", before, re.S)
    epochs_before, epochs_after = (
        [int(each) for each in re.findall(r"epoch +(\d+)/", part)] for part in (before, after)
    )
    assert int(restored) >= epochs_before[-1] * STEPS_IN_AN_EPOCH
    assert epochs_after == list(range(int(restored) // STEPS_IN_AN_EPOCH + 1, 16))
    assert epochs_after
