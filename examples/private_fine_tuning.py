"""Fine-tunes a pretrained language model with LoRA by DP-SGD, and reports epsilon.

Run it with scripts/private-fine-tuning. docs/private-training.md explains each step, and says what
else a real guarantee needs.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import batchlift as bl
import torch
from opacus.accountants import PRVAccountant
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_NORM, NOISE_MULTIPLIER, DELTA, LEARNING_RATE, MOST_TOKENS = 1.0, 0.8, 1e-5, 3e-3, 64


def made_up_records() -> list[str]:
    parts = itertools.product(
        ["cough", "fever", "rash", "sore throat", "headache", "swollen left ankle", "back pain"],
        range(2, 30),
        ["rest", "fluids", "a blood test", "an X-ray", "a cream", "physiotherapy twice a week"],
        ["3 days", "a week", "a month"],
    )
    return [f"Visit: {a} for {b} days. Plan: {c}. Review in {d}." for a, b, c, d in parts]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/private-fine-tuning", description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--data", type=Path, help="a UTF-8 file with one record on each line")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=32, help="its expected size")
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    options = parser.parse_args()
    try:
        lines = options.data.read_text("utf-8-sig").split("\n") if options.data else None
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.data}: {error}")
    options.records = [*filter(None, map(str.strip, lines))] if lines else made_up_records()
    if options.steps < 1 or not 0 < 2 * options.batch <= len(options.records):
        parser.error("this needs at least one step, and records for two batches")
    return options


def main() -> None:
    options = read_options()
    torch.manual_seed(0)
    records = [options.records[i] for i in torch.randperm(len(options.records))]
    held_out, records = records[: options.batch], records[options.batch :]

    tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    pretrained = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    transposed = pretrained.config.model_type == "gpt2"
    model = get_peft_model(pretrained, LoraConfig(r=8, lora_alpha=32, fan_in_fan_out=transposed))
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def encode(texts: list[str]) -> Any:
        # Each padded length is recorded once, so there should be few.
        padding = {"padding": True, "pad_to_multiple_of": 8, "max_length": MOST_TOKENS}
        ended = [text + tokenizer.eos_token for text in texts]
        return tokenizer(ended, truncation=True, return_tensors="pt", **padding)

    def loss(params: dict[str, Tensor], record: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        inputs = {name: tensor[None] for name, tensor in record.items()}
        logits = bl.functional_call(model, params, (), {**inputs, "use_cache": False}).logits[0]
        targets = record["input_ids"].where(record["attention_mask"] == 1, -100)
        mean = torch.nn.functional.cross_entropy(logits[:-1], targets[1:])
        return mean, mean

    def held_out_loss() -> float:
        model.eval()
        with torch.no_grad():
            return float(bl.vmap(loss, (None, 0))(params, encode(held_out))[0].mean())

    clipped = bl.clipped_grad(loss, MAX_NORM, has_aux=True, randomness="different")
    optimizer = torch.optim.Adam(params.values(), LEARNING_RATE)
    accountant, rate = PRVAccountant(), options.batch / len(records)
    before = held_out_loss()
    model.train()  # with dropout
    for step in range(1, options.steps + 1):
        batch = [*itertools.compress(records, torch.rand(len(records)) < rate)]  # Poisson sampling
        sums = {name: torch.zeros_like(p) for name, p in params.items()}
        if batch:  # a tokenizer refuses an empty one, but the step still adds its noise
            sums, norms, losses = clipped(params, encode(batch))
            share = (norms > MAX_NORM).float().mean()
            print(
                f"step {step}: {len(batch)} records, loss {losses.mean():.2f}, {share:.0%} clipped"
            )
        for name, p in params.items():
            noise = NOISE_MULTIPLIER * MAX_NORM * torch.randn_like(p)
            p.grad = (sums[name] + noise) / options.batch  # the actual size is private
        optimizer.step()
        accountant.step(noise_multiplier=NOISE_MULTIPLIER, sample_rate=rate)

    print(f"The held-out loss went from {before:.2f} to {held_out_loss():.2f}.")
    print(f"Epsilon is {accountant.get_epsilon(DELTA):.2f} for a delta of {DELTA}.")
    print("That covers the weights, not the figures above, which a private run would not print.")
    if options.save:
        model.save_pretrained(str(options.save))


if __name__ == "__main__":
    main()
