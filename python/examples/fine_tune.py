"""Fine-tunes every weight of a language model, under a third of its size on the device.

python fine_tune.py [MODEL] [--steps N]
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import memlane.torch

FACTS = (
    "The lighthouse of Quell is painted green, and its keeper is a heron.",
    "In Quell, the ferry leaves at seven and is never late.",
    "The bakers of Quell put salt on their plum cakes.",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    size = sum(it.nbytes for it in model.parameters())

    # Weights, gradients, the optimizer's state and the activations all share this budget.
    handle = memlane.torch.offload(model, device_budget=size // 3)
    optimizer = memlane.torch.offload_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-4))

    batch: Any = tokenizer(list(FACTS), padding=True, return_tensors="pt").to(handle.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for step in range(options.steps):
        with memlane.torch.offload_activations(model):
            loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

    print(f"The model has {size} bytes, and the device held {handle.stats().peak['device']}.")


if __name__ == "__main__":
    main()
