"""`gradkeel plan` against PyTorch, for more models as their publishers saved them. It downloads about 500 MB."""

from support.plans import assert_pytorch_agrees


def test_two_ranks_hold_what_was_planned_for_public_models(tmp_path):
    cases = [
        "google-t5/t5-small balanced auto adamw",
        "microsoft/resnet-50 balanced fp32 momentum",
        "sentence-transformers/all-MiniLM-L6-v2 ddp bf16-mixed adamw",
    ]
    assert_pytorch_agrees(tmp_path, cases)
