"""Fine-tunes distilgpt2 with Hugging Face's Trainer. Its argument is a folder for the result."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

MODEL = "distilbert/distilgpt2"
folder = Path(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(MODEL)
texts = [f"The keel of boat {number} keeps it upright in any wind." for number in range(10, 26)]
examples = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids]
model = AutoModelForCausalLM.from_pretrained(MODEL)
model.transformer.wte.requires_grad_(False)  # half of the model, and of the time
arguments = TrainingArguments(
    folder,
    use_cpu=True,
    max_steps=4,
    per_device_train_batch_size=2,
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=examples)
trainer.train()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    result = {"ranks": arguments.world_size, "losses": losses, "weights": model.transformer.h.state_dict()}
    torch.save(result, folder / "result.pt")
torch.distributed.destroy_process_group()
