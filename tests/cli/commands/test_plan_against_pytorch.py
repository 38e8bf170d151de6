"""What `gradkeel plan` says of a model's folder is what PyTorch allocates, to the byte."""

from support.plans import assert_pytorch_agrees


def test_two_ranks_hold_what_was_planned_under_each_strategy_and_precision(tmp_path):
    cases = [
        "distilbert/distilgpt2 balanced auto adamw",  # its file has attention masks, and no output layer
        "llama balanced auto adamw",
        "llama ddp bf16-mixed amsgrad",
        "llama fsdp fp32 adamw",
        "resnet balanced fp32 momentum --bucket-view",
        "resnet fsdp auto adamw",
        "t5 balanced bf16 adamw",
        "t5 ddp auto sgd",
    ]
    assert_pytorch_agrees(tmp_path, cases)
