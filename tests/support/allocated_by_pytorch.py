"""Trains Transformers models for a step, and fails unless each rank then holds what `gradkeel plan` said it would.

gradkeel run --cpu-ranks 2 -- python -P allocated_by_pytorch.py FOLDER CASE...

A case is "MODEL STRATEGY PRECISION OPTIMIZER [--bucket-view]". The model is a name on the hub, or one of SMALL,
which is saved in FOLDER first. Rank 0 prints a line for each case.
"""

import functools
import json
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import gradkeel.torch

TYPES = {"auto": "auto", "fp32": torch.float32, "bf16": torch.bfloat16, "bf16-mixed": torch.float32}
OPTIMIZERS = {
    "adamw": (torch.optim.AdamW, {}),
    "amsgrad": (torch.optim.Adam, {"amsgrad": True}),
    "momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "sgd": (torch.optim.SGD, {}),
}


def save_sharded_llama(folder):
    sizes = {"vocab_size": 1001, "hidden_size": 64, "intermediate_size": 171, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="100KB")
    assert dist.get_rank() > 0 or (folder / "model.safetensors.index.json").exists()


def save_resnet(folder):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)


def save_t5_with_copies(folder):
    """As a converter would, with each tied tensor in full."""
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=500, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2)
    )
    model.save_pretrained(folder)
    copies = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if dist.get_rank() == 0:
        safetensors.torch.save_file(copies, folder / "model.safetensors", {"format": "pt"})


SMALL = {"llama": save_sharded_llama, "resnet": save_resnet, "t5": save_t5_with_copies}


@functools.cache
def folder_of(name):
    folder = [Path(sys.argv[1], name)]
    if name in SMALL:
        SMALL[name](folder[0])  # save_pretrained writes only on rank 0
    elif dist.get_rank() == 0:
        for file in ("config.json", "model.safetensors"):
            folder = [Path(huggingface_hub.hf_hub_download(name, file)).parent]
    dist.broadcast_object_list(folder)
    return folder[0]


def allocated(tensors):
    """The bytes of the memory behind them, where several may share one piece."""
    storages = ((each.to_local() if isinstance(each, DTensor) else each).untyped_storage() for each in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def saved_buffers(model, folder):
    names = {name for file in folder.glob("*.safetensors") for name in safetensors.safe_open(file, "pt").keys()}  # noqa: SIM118
    return [buffer for name, buffer in model.named_buffers() if name in names]


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.rand(2, 3, 64, 64, dtype=model.dtype)}
    tokens = torch.ones(1, 4, dtype=torch.long)
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def held_after_a_step(folder, strategy, precision, optimizer_name, bucket_view):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=TYPES[precision]).train()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # out of the mapped file, as moving to a GPU would
    optimizer_class, options = OPTIMIZERS[optimizer_name]
    if strategy == "fsdp":
        wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    if strategy == "balanced":
        optimizer = gradkeel.torch.BalancedOptimizer(model.named_parameters(), optimizer_class, lr=1e-4, **options)
    else:
        optimizer = optimizer_class(model.parameters(), lr=1e-4, **options)
    with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
        outputs = wrapped(**inputs_for(model)).values()
    sum(each.float().mean() for each in outputs if isinstance(each, torch.Tensor)).backward()
    optimizer.step()

    gradients = [each.grad for each in model.parameters()]
    buckets = 0
    if strategy != "fsdp" and not all(each.untyped_storage().nbytes() > each.nbytes for each in gradients):
        buckets = sum(map(int, wrapped._get_ddp_logging_data()["bucket_sizes"].split(",")))
    states = getattr(optimizer, "optim", optimizer).state.values()
    return {
        "weights": allocated([*model.parameters(), *saved_buffers(model, folder)]),
        "gradients": allocated(gradients),
        "buckets": buckets,
        "optimizerState": allocated(value for state in states for key, value in state.items() if key != "step"),
    }


def check(name, strategy, precision, optimizer, *flags):
    folder = folder_of(name)
    command = ["gradkeel", "plan", folder, f"--devices={dist.get_world_size()}", "-o", "json", *flags]
    command += ["--strategy", strategy, "--precision", precision, "--optimizer", optimizer]
    device = json.loads(subprocess.check_output(command))["training"]["devices"][dist.get_rank()]
    held = held_after_a_step(folder, strategy, precision, optimizer, bool(flags))
    planned = {part: device[part] for part in held}
    if strategy == "fsdp" and dist.get_rank() > 0:  # its state has no padding
        assert 0.98 * planned["optimizerState"] <= held.pop("optimizerState") <= planned.pop("optimizerState")
    assert held == planned, f"{name} {strategy} {precision}: PyTorch holds {held}, and the plan has {planned}"
    return held


def main():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for case in sys.argv[2:]:
        held = check(*case.split())
        if dist.get_rank() == 0:
            print(f"agrees: {case}: {held}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
