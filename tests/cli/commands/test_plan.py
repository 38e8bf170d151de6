"""`gradkeel plan`, and how `gradkeel run` takes a placement."""

import json

import pytest

import placement_picture
from support import jobs
from support.jobs import job, run, shell, started, worker_config, write
from support.plans import as_list, owned, plan, planned, printed, refusal, safetensors, with_length
from support.process_tree import sidecars_of

VGG = jobs.ROOT / "examples/models/vgg11.yaml"
VGG_BYTES = 4 * 132_863_336
MI = 2**20
MIXED = {"w": ("F32", [512, 64]), "half": ("BF16", [4096]), "steps": ("I64", []), "empty": ("F32", [0, 3])}
MIXED_FLOAT_BYTES = 512 * 64 * 4 + 4096 * 2


def test_vgg_is_level_and_the_json_has_exactly_the_documented_fields():
    document = planned(VGG)
    assert list(document) == ["devices", "tensors"]
    assert document["devices"][0] == {"rank": 0, "bytes": 177151104}
    assert list(document["tensors"][0]) == ["name", "shards"]
    assert document["tensors"][0]["name"] == "classifier.0.weight"
    assert document["tensors"][0]["shards"][0] == {"rank": 0, "offset": 0, "count": 44287776}
    assert owned(VGG) == pytest.approx([VGG_BYTES / 3] * 3, abs=2048)


def test_each_rule_moves_the_bytes():
    assert owned(VGG, "--policy", "whole")[0] == 4096 * 25088 * 4
    assert owned(VGG, "--policy", "pinned", "--ranks", 2) == [0, 0, VGG_BYTES]
    assert owned(VGG, "--exclude", 0, "--exclude", 2) == [0, VGG_BYTES, 0]
    first, second, _ = owned(VGG, "--reserved", "0=100Mi")
    assert second - first == pytest.approx(100 * MI, abs=4096)
    first, second, _ = owned(VGG, "--capacity", "0=1124Mi,1-2=1Gi")
    assert first - second == pytest.approx(100 * MI, abs=4096)


def test_the_table_sets_the_plan_against_the_ideal_and_whole():
    table = printed(VGG, "--devices", 8, "--explain", "classifier.0.weight")
    assert table.count("#" * 40) == 8
    assert "1.00 times the ideal" in table
    assert "With whole:     rank 0 with 392.00 MiB, 6.19 times the ideal" in table
    assert "classifier.0.weight is 392.00 MiB" in table
    assert "never cut" in planned(VGG, "--explain", "features.0.bias")["explanation"]


@pytest.mark.parametrize(
    ("flags", "copies", "integer_bytes"),
    [
        ("", 1, 8),
        ("--optimizer sgd", 1, 8),
        ("--optimizer momentum", 2, 8),
        ("--optimizer AdamW", 3, 8),
        ("--optimizer amsgrad", 4, 8),
        ("--optimizer adam --state-only", 2, 0),
        ("--optimizer sgd --state-only", 1, 0),
    ],
)
def test_only_floating_point_tensors_have_optimizer_state(tmp_path, flags, copies, integer_bytes):
    model = write(tmp_path, as_list(MIXED))
    assert sum(owned(model, *flags.split())) == copies * MIXED_FLOAT_BYTES + integer_bytes


def test_every_format_and_order_gives_the_same_plan(tmp_path):
    expected = planned(write(tmp_path, as_list(MIXED)))
    assert planned(safetensors(tmp_path / "model.safetensors", MIXED)) == expected
    assert planned("-", stdin=json.dumps(as_list(MIXED)[::-1])) == expected
    files = {name: f"{number % 2}.safetensors" for number, name in enumerate(MIXED)}
    for file in set(files.values()):
        safetensors(tmp_path / file, {name: MIXED[name] for name in MIXED if files[name] == file})
    assert planned(write(tmp_path, {"metadata": {}, "weight_map": files}, "index.json")) == expected
    with_anchors = """
        - {name: w, shape: [512, 64], dtype: &float torch.float32}
        - {name: half, shape: [4096], dtype: bfloat16}
        - {name: steps, shape: [], dtype: long}
        - {name: empty, shape: [0, 3], dtype: *float}"""
    assert planned("-", stdin=with_anchors) == expected


def test_only_the_header_of_a_huge_file_is_read(tmp_path):
    model = safetensors(tmp_path / "huge.safetensors", {"w": ("BF16", [2**19, 2**19])})
    assert owned(model, devices=2) == [2**38, 2**38]


def test_a_list_of_100000_tensors_is_read():
    lines = (f"- {{name: t{number}, shape: [8, 4, 2, 2], dtype: int8}}\n" for number in range(100_000))
    assert sum(owned("-", devices=1024, stdin="".join(lines))) == 128 * 100_000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--devices: is missing"),
        ("--devices 0", "--devices: must be a whole number from 1"),
        ("--devices 1 --capacity 500Mi", f"rank 0 is {VGG_BYTES - 500 * MI} bytes over"),
        ("--devices 2 --capacity 1Gi --reserved 1=1025Mi", f"rank 1 is {MI} bytes over"),
        ("--devices 2 --capacity 0=1Gi", "--capacity: rank 1 has none"),
        ("--devices 2 --capacity 0", "--capacity: must be above 0"),
        ("--devices 2 --capacity lots", '--capacity: "lots" is not a size'),
        ("--devices 2 --exclude 0,1", "--exclude: names every rank"),
        ("--devices 2 --policy pinned --ranks 2", "--ranks: there is no rank 2"),
        ("--devices 2 --ranks 1", "--ranks: goes with the policy pinned"),
        ("--devices 2 --optimizer lbfgs", "--optimizer: must be one of sgd, "),
        ("--devices 2 --state-only", "--state-only: needs --optimizer"),
        ("--devices 2 --explain classifier.6.w", 'no tensor "classifier.6.w"; give a whole name, such as classifier.6'),
    ],
)
def test_bad_flags_are_refused(flags, message):
    assert message in refusal(VGG, *flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- {name: a, shape: [1], dtype: int8}\n" * 2, "two tensors are named a"),
        ("- {name: a, shape: [4, -1], dtype: int8}", "the shape of a has the negative size -1"),
        ("- {name: a, shape: [4294967296, 4294967296], dtype: int8}", "the shape of a overflows"),
        ("- {name: a, shape: [99999999999999999999999], dtype: int8}", "the shape of a overflows"),
        ('[{"name": "a", "shape": [18446744073709551615], "dtype": "int8"}]', "the shape of a overflows"),
        ("- {name: a, shape: [1152921504606846976], dtype: int64}", "the shape of a overflows"),
        ("- {name: a, shape: [1.5], dtype: int8}", "must be a list of whole numbers"),
        ("- {name: a, shape: 4, dtype: int8}", "must be a list of whole numbers"),
        ("- {name: a, shape: [1], dtype: float31}", 'a has the unknown dtype "float31"'),
        ("- {name: a, shape: [1]}", "a has no dtype"),
        ("- {name: a, size: [1], dtype: int8}", 'entry 1 has the unknown field "size"'),
        ("- {name: 1.10, shape: [1], dtype: int8}", "put it in quotes"),
        ("- a", "entry 1 must be a mapping"),
        ("kind: TrainingJob", "a list of entries such as"),
        ("- {name: a", "standard input, line 1"),
        ("", "has no tensors"),
    ],
)
def test_bad_lists_are_refused(text, message):
    assert message in refusal("-", "--devices", 2, stdin=text)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_safetensors_file_is_refused(tmp_path, kept):
    model = safetensors(tmp_path / "model.safetensors", MIXED)
    model.write_bytes(model.read_bytes()[:kept])
    assert "model.safetensors: is truncated" in refusal(model, "--devices", 2)


ENTRY = '"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_length(f"{{{ENTRY}, {ENTRY}}}") + bytes(4), '"a" appears twice'),
        (with_length(f"{{{ENTRY.replace('U8', 'F32')}}}") + bytes(4), "must span the 16 bytes"),
        (with_length("{nonsense"), "its header is not a JSON object"),
        (b"<!DOCTYPE html>", "is not a .safetensors file"),
        (b"version 1 of a pointer", "git lfs pull"),
    ],
)
def test_a_damaged_safetensors_file_is_refused(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert message in refusal(tmp_path / "model.safetensors", "--devices", 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "2.safetensors"}, "2.safetensors: cannot be read"),
        ({"a": "1.safetensors", "b": "1.safetensors"}, "1.safetensors: lacks b"),
        ({"b": "1.safetensors"}, "1.safetensors: holds a"),
        ({"a": "pytorch_model.bin"}, "must put a in a .safetensors file"),
    ],
)
def test_an_index_must_agree_with_its_files(tmp_path, files, message):
    safetensors(tmp_path / "1.safetensors", {"a": ("F32", [1])})
    assert message in refusal(write(tmp_path, {"weight_map": files}), "--devices", 2)


def test_the_picture_in_the_docs_is_current():
    remedy = "run scripts/dev python scripts/lib/placement_picture.py"
    assert placement_picture.PICTURE.read_text() == placement_picture.draw(), remedy


def placements_of_sidecars(*arguments):
    with started(*arguments) as process:
        assert process.stdout.readline(), process.stderr.read()
        return [worker_config(each).get("placement") for each in sidecars_of(process)]


def test_run_hands_the_placement_to_every_sidecar_and_flags_replace_the_files_fields(tmp_path):
    waiting = shell("echo ready; exec sleep 999")
    assert placements_of_sidecars("--cpu-ranks", 2, "--", *waiting) == [None]
    assert placements_of_sidecars("--cpu-ranks", 2, "--exclude", 1, "--", *waiting) == ["balanced;;1;"]
    without_reduction = ["--cpu-ranks", 2, "--aggregation", "none", "--exclude", 1]
    assert placements_of_sidecars(*without_reduction, "--", *waiting) == ["balanced;;1;"]
    placement = {"policy": "pinned", "ranks": [0], "reserved": {"1": "1Ki"}}
    path = write(tmp_path, job(waiting, aggregation={"placement": placement}))
    assert placements_of_sidecars(path) == ["pinned;0;;1=1024"] * 2
    assert placements_of_sidecars(path, "--ranks", "1-2") == ["pinned;1-2;;1=1024"] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy pinned --ranks 2", "--ranks: there is no rank 2"),
        ("--aggregation none --exclude 2", "--exclude: there is no rank 2"),
    ],
)
def test_run_refuses_a_bad_placement(flags, message):
    result = run("--cpu-ranks", 2, *flags.split(), "--", "true")
    assert result.returncode == 2
    assert message in result.stderr


def test_excluding_under_the_policy_pinned_is_warned_of():

    result = plan(VGG, "--devices", 3, "--policy", "pinned", "--ranks", 2, "--exclude", 0)
    assert (result.returncode, "warning: --exclude: has no effect" in result.stderr) == (0, True)
