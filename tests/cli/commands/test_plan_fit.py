"""`gradkeel plan` says whether training fits, for a model's folder as people have one."""

import json
import re

import pytest

from support.plans import as_list, owned, plan, planned, printed, refusal, safetensors

MI = 2**20
# 3 Mi parameters, and two buffers.
PARAMETERS = {"model.embed_tokens.weight": ("BF16", [2048, 1024]), "model.mlp.weight": ("BF16", [1024, 1024])}
BUFFERS = {"model.norm.running_var": ("BF16", [1024]), "model.norm.num_batches_tracked": ("I64", [])}
TENSORS = PARAMETERS | BUFFERS
HEAD = {"lm_head.weight": ("BF16", [2048, 1024])}
POINTER = "version https://git-lfs.example.com/spec/v1\noid sha256:00\nsize 6293512\n"


def folder_of(path, files):
    """Each file is text, bytes, a .safetensors file's tensors, or a value to write as JSON."""
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        elif name.endswith(".safetensors"):
            safetensors(path / name, content)
        else:
            (path / name).write_text(json.dumps(content))
    return path


def whole(tensors=TENSORS, **config):
    return {"config.json": config, "model.safetensors": tensors}


def sharded(stem="model", index="model.safetensors.index.json"):
    files = {name: f"{stem}-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(TENSORS)}
    shards = {file: {name: TENSORS[name] for name in TENSORS if files[name] == file} for file in files.values()}
    return {"config.json": {}, index: {"metadata": {"total_size": 1}, "weight_map": files}, **shards}


def without(files, unwanted):
    return {name: content for name, content in files.items() if unwanted not in name}


def training(*arguments, **options):
    return planned(*arguments, **options)["training"]


def parts(*arguments, **options):
    """Of each device."""
    devices = training(*arguments, **options)["devices"]
    return [(each["weights"], each["gradients"], each["buckets"], each["optimizerState"]) for each in devices]


@pytest.fixture
def model(tmp_path):
    return folder_of(tmp_path / "model", whole())


@pytest.mark.parametrize(
    ("flags", "width", "gradients", "buckets", "state"),
    [
        ("", 2, 6, 6, 4),
        ("--precision fp32", 4, 12, 12, 8),
        ("--precision bf16-mixed --optimizer momentum", 4, 12, 12, 4),
        ("--precision 16-mixed --optimizer sgd --bucket-view", 4, 12, 0, 0),
        ("--precision Float16 --strategy ddp --optimizer amsgrad", 2, 6, 6, 18),
    ],
)
def test_each_device_holds_weights_and_gradients_and_buffers_get_no_state(
    model, flags, width, gradients, buckets, state
):
    weights = (3 * MI + 1024) * width + 8
    assert parts(model, *flags.split()) == [(weights, gradients * MI, buckets * MI, state * MI)] * 3


def test_fsdp_pads_each_parameters_rows_and_keeps_buffers_whole(model):
    shard = (683 + 342) * 1024 * 2
    assert parts(model, "--strategy", "fsdp") == [(shard + 2056, shard, 0, 2 * shard)] * 3


def test_one_device_needs_no_buckets(model):
    assert parts(model, devices=1) == [(6 * MI + 2056, 6 * MI, 0, 12 * MI)]


def test_the_state_follows_the_placement_and_is_what_state_only_shows(model):
    flags = ["--optimizer", "adam", "--precision", "fp32", "--exclude", 0, "--reserved", "1=4Mi"]
    document = planned(model, *flags)
    assert [each["optimizerState"] for each in document["training"]["devices"]] == [0, 10 * MI, 14 * MI]
    assert [each["total"] - each["weights"] for each in document["training"]["devices"]] == [24 * MI, 38 * MI, 38 * MI]
    del document["training"]
    assert document == planned(model, *flags, "--state-only")


def test_the_answer_turns_at_the_last_byte_and_says_that_activations_are_left_out(model):
    total = 22 * MI + 2056
    assert training(model)["fits"] is None
    assert training(model, "--capacity", total)["fits"] is True
    assert training(model)["leftOut"][0] == "activations"
    result = plan(model, "--devices", 3, "--capacity", total - 1, "-o", "json")
    assert (result.returncode, json.loads(result.stdout)["training"]["fits"]) == (1, False)

    text = printed(model, "--devices", 3, "--capacity", "32Mi")
    assert "model.safetensors: 3,145,728 parameters to train\n" in text
    assert re.search(
        r"^2 +6.00 MiB +6.00 MiB +6.00 MiB +4.00 MiB +22.00 MiB +32.00 MiB +w{6}g{6}b{6}o{4}\.{10}$", text, re.M
    )
    assert "With --strategy ddp, rank 0 has 2.00 MiB left.\n" in text
    assert "\nActivations are left out" in text
    assert text.endswith("It fits, before activations: rank 0 has 10.00 MiB left.\n")
    result = plan(model, "--devices", 3, "--capacity", "0-1=64Mi,2=16Mi", "--strategy", "ddp")
    assert result.returncode == 1
    assert re.search(r"^2 .* 16.00 MiB +w{3}g{3}b{2}!{7}$", result.stdout, re.M)
    assert result.stdout.endswith("It does not fit: rank 2 is 14.00 MiB over its capacity.\n")


def test_many_equal_devices_share_a_row(model):
    text = printed(model, "--devices", 1024, "--strategy", "ddp", "--reserved", "5=1Mi")
    assert re.findall(r"^([\d-]+) +6", text, re.M) == ["0-4", "5", "6-1023"]


@pytest.mark.parametrize(
    "files",
    [
        sharded(),
        sharded("model.fp16", "model.safetensors.index.fp16.json"),
        without(whole(), "config"),
        whole() | {"pytorch_model.bin": "PK", "consolidated.safetensors": HEAD, "adapter_model.safetensors": HEAD},
        sharded() | {"consolidated.safetensors": HEAD, "training_args.bin": "PK"},
        {"diffusion_pytorch_model.safetensors": TENSORS, "._diffusion_pytorch_model.safetensors": "macOS"},
        {"model.fp16.safetensors": TENSORS, "pytorch_model.bin": "PK"},
        whole(quantization_config=None, dtype="bfloat16", torch_dtype="float32", limit=[0.0, float("inf")]),
        whole(id2label={str(number): "a label" for number in range(22_000)}),
        whole() | {"config.json": '{\r\n\t"torch_dtype": "bfloat16"\r\n}\r\n'.encode("utf-16")},
        whole(TENSORS | HEAD),
        whole(TENSORS | {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": ("F32", [32, 8])}),
        whole(TENSORS | {"h.0.attn.bias": ("F32", [1, 1, 64, 64]), "h.0.attn.masked_bias": ("F32", [])}),
    ],
)
def test_each_form_of_a_folder_gives_the_same_answer(tmp_path, model, files):
    assert planned(folder_of(tmp_path / "other", files)) == planned(model)


def test_the_type_is_the_configs_unless_a_precision_is_given(tmp_path):
    folder = folder_of(tmp_path, whole(torch_dtype="float32"))
    assert (
        parts(folder) == parts(folder, "--precision", "fp32") == parts(folder / "model.safetensors", "--precision=auto")
    )
    assert parts(folder, "--precision", "bf16")[0][1] == 6 * MI


def test_a_saved_copy_of_the_embedding_counts_only_if_it_is_not_tied(tmp_path):
    def trained(tensors, altered=(), **config):
        safetensors(folder_of(tmp_path, whole(**config)) / "model.safetensors", tensors, altered)
        return training(tmp_path)["trainedParameters"] // MI

    assert trained(PARAMETERS | HEAD) == 3
    assert "so not counted again: lm_head.weight\n" in printed(tmp_path, "--devices", 2)
    assert trained(PARAMETERS | HEAD, tie_word_embeddings=False) == 5
    assert trained(PARAMETERS | HEAD, text_config={"tie_word_embeddings": False}) == 5
    assert trained(PARAMETERS | HEAD, altered=HEAD, tie_word_embeddings=True) == 5
    names = ["shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head"]
    t5 = {f"{name}.weight": ("F32", [1024, 1024]) for name in names}
    assert (trained(t5), trained(t5, tie_word_embeddings=False)) == (1, 2)


def test_the_hubs_cache_is_read_through_its_links(tmp_path, model):
    cached = tmp_path / "hub/models--team--model"
    folder_of(cached, {"refs/main": "new", "snapshots/earlier/config.json": {}, "snapshots/new/README.md": ""})
    for number, file in enumerate(sorted(folder_of(cached / "blobs", sharded()).iterdir())):
        (cached / "snapshots/new" / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(file.with_name(str(number)))
    assert planned(cached) == planned(cached / "snapshots/new") == planned(model)
    assert "give one of its folders: models--team--model" in refusal(cached.parent, "--devices", 2)
    (cached / "refs/main").unlink()
    assert "several revisions, and refs/main names none of them; give one: earlier, new" in refusal(
        cached, "--devices=2"
    )
    for number in (1, 3, 0):  # a shard, the index, the config
        (cached / f"blobs/{number}").unlink()
        assert f"a link to ../../blobs/{number}, which is missing" in refusal(cached / "snapshots/new", "--devices", 2)


LORA = {"base_model.model.mlp.lora_A.weight": ("F32", [8, 1024])}
ADAPTER = {"adapter_config.json": {"base_model_name_or_path": "team/base"}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": ""}, "is not a model's folder"),
        ({"config.json": {}, "training_args.bin": "PK"}, "has config.json but no weights"),
        ({"config.json": {}, "pytorch_model.bin": "PK", "projector.safetensors": HEAD}, "only as a pickle (pytorch_mo"),
        ({"pytorch_model-00001-of-00002.bin": "PK", "pytorch_model.bin.index.json": {}}, "call save_pretrained()"),
        ({"model-q4.gguf": "GGUF"}, "has no .safetensors file, and model-q4.gguf cannot be read"),
        (whole(POINTER), "model.safetensors: is a Git LFS pointer; run git lfs pull"),
        (sharded() | {"model-00002-of-00002.safetensors": POINTER}, "00002.safetensors: is a Git LFS pointer"),
        (sharded() | {"model.safetensors.index.json": POINTER}, "index.json: is a Git LFS pointer"),
        (without(sharded(), "index"), "but not their model.safetensors.index.json"),
        (without(sharded(), "00002-of"), "model-00002-of-00002.safetensors: cannot be read"),
        ({"a.safetensors": HEAD, "b.safetensors": HEAD}, "give one, with --precision: a.safetensors, b.safetensors"),
        ({"checkpoint-500/config.json": {}, "runs/log": ""}, "give one of its folders: checkpoint-500\n"),
        ({"model_index.json": {}, "all.safetensors": HEAD, "unet/config.json": {}}, "give one of its folders: unet"),
        (
            ADAPTER | {"adapter_model.safetensors": LORA},
            'only an adapter, and most of the memory goes to its base model "t',
        ),
        (ADAPTER | {"adapter_model.bin": "PK"}, 'its base model "team/base"'),
        ({"pytorch_lora_weights.safetensors": LORA}, "is only an adapter"),
        (whole(quantization_config={"quant_method": "awq", "skip": ["a"] * 20_000}), 'has the method "awq"'),
        (whole(quantization={"bits": 4}), "is quantised (config.json says so)"),
        (whole({"mlp.qweight": ("I32", [8, 8])}), "is quantised (see the tensor mlp.qweight)"),
        (whole({"mlp.weight": ("U8", [8, 1])}), "is quantised (see the tensor mlp.weight)"),
        (whole({"mlp.weight": ("F8_E4M3", [8, 8])}), "is quantised (see the tensor mlp.weight)"),
        (whole(dtype="float31"), 'dtype must be a type, such as bfloat16, not "float31"'),
        (whole(tie_word_embeddings="False"), "tie_word_embeddings must be true or false"),
        (whole() | {"config.json": '{"dtype": '}, "config.json, line 1"),
        (whole() | {"config.json": "<!DOCTYPE html>"}, "must be a JSON object"),
        (whole() | {"config.json": ""}, "config.json: is empty"),
    ],
)
def test_a_folder_that_cannot_be_planned_gets_its_cause(tmp_path, files, message):
    assert message in refusal(folder_of(tmp_path, files), "--devices", 2)


def test_one_shard_or_a_name_on_the_hub_is_not_taken_for_a_model(tmp_path):
    shard = folder_of(tmp_path, sharded()) / "model-00001-of-00002.safetensors"
    assert "is only one shard of a model; give its folder" in refusal(shard, "--devices=2", "--precision=bf16")
    assert "for a model on the hub, give the folder" in refusal("a-team/a-model", "--devices=2")


def test_a_list_says_what_is_frozen_as_under_an_adapter():
    entries = as_list({"base.weight": ("U8", [MI]), "norm.weight": ("BF16", [MI]), "running_mean": ("F32", [MI])})
    text = json.dumps([entry | {"requires_grad": entry["dtype"] == "F32"} for entry in entries])
    assert parts("-", "--strategy", "ddp", stdin=text)[0] == (7 * MI, 4 * MI, 4 * MI, 8 * MI)
    assert parts("-", "--strategy", "fsdp", "--precision", "bf16", devices=2, stdin=text)[0] == (
        2.5 * MI,
        MI,
        0,
        2 * MI,
    )
    for value, message in [("true", "only floating-point and complex"), ('"no"', "must be true or false")]:
        entry = f"- {{name: a, shape: [1], dtype: int8, requires_grad: {value}}}"
        assert message in refusal("-", "--devices", 2, stdin=entry)


def test_the_owners_of_a_files_tensors_keep_no_state_for_its_buffers(tmp_path):
    masked = TENSORS | {"h.0.attn.bias": ("F32", [1, 1, 64, 64]), "h.1.attn.bias": ("F32", [64])}
    file = safetensors(tmp_path / "model.safetensors", masked)
    assert sum(owned(file, "--optimizer", "adam")) == 3 * (6 * MI + 256) + 2056 + 4 * 64 * 64
    assert "To see whether it fits, add --precision" in printed(file, "--devices=2", "--optimizer=adam")


def test_control_characters_in_a_files_name_do_not_reach_the_terminal(tmp_path):
    assert "\x1b" not in printed(folder_of(tmp_path, {"a\x1b[2J.safetensors": TENSORS}), "--devices", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int4", '--precision: must be one of auto, fp32, bf16, fp16, bf16-mixed, fp16-mixed, not "int4"'),
        ("--strategy zero", "--strategy"),
        ("--strategy ddp --exclude 0", "--exclude: needs --strategy balanced"),
        ("--strategy fsdp --bucket-view", "--bucket-view: is an option of DDP"),
        ("--strategy ddp --optimizer adam --state-only", "takes no --strategy"),
    ],
)
def test_flags_that_are_wrong_or_would_do_nothing_are_refused(model, flags, message):
    assert message in refusal(model, "--devices", 2, *flags.split())
