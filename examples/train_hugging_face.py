"""A small GPT-2 learns to count, under Hugging Face's Trainer and then Accelerate. Nothing is downloaded.

    switchsum run --topology two-racks --workers 2 --replace-gloo -- python examples/train_hugging_face.py

Both ask for Gloo, and the script knows nothing of switchsum. It needs `pip install transformers accelerate`.
"""

import tempfile
from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

TOKENS, BATCH, RATE = 64, 4, 0.003
ROWS = [(start + torch.arange(16)) % TOKENS for start in range(128)]
DATA: Any = [{"input_ids": row, "labels": row} for row in ROWS]


def build_model() -> GPT2LMHeadModel:
    set_seed(0)
    sizes = {"vocab_size": TOKENS, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def with_trainer() -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            learning_rate=RATE,
            logging_steps=4,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        return Trainer(build_model(), arguments, train_dataset=DATA).train().training_loss


def with_accelerate() -> float:
    accelerator, model = Accelerator(cpu=True), build_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(DATA, BATCH, shuffle=True))
    for batch in loader:
        optimizer.zero_grad()
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
    last = accelerator.gather(loss.detach()).mean().item()
    # Gloo's threads need the GIL to free the last call's tensors, and its teardown joins them holding it.
    accelerator.wait_for_everyone()
    accelerator.end_training()
    return last


if __name__ == "__main__":
    print(f"Trainer's mean loss: {with_trainer():.6f}")
    print(f"Accelerate's last loss: {with_accelerate():.6f}")
