"""Trains a small bf16 Llama on Python's manual, with and without saved activations in FP8."""

import argparse
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from workloads.families import llama_for_fp8
from workloads.saved_activations import loss_of

_ROWS = 10


def train(steps: int, backend: str, options: dict[str, Any]) -> list[float]:
    """Each run starts from the same weights, and sees the same batches of characters."""
    torch.manual_seed(0)
    model, (example,) = llama_for_fp8("sdpa")
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    windows = text.unfold(0, example.size(1), 1)
    batches = torch.randint(len(windows), (steps, len(example)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    call = torch.compile(model, backend=backend, options=options | {"strict": True})
    losses = []
    for starts in batches:
        loss = loss_of(call(windows[starts]).logits, windows[starts])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--backend", choices=["graphopt", "graphopt_eager"], default="graphopt")
    options = parser.parse_args()
    torch.set_num_threads(1)
    curves = [
        train(options.steps, options.backend, settings)
        for settings in ({}, {"activation_quantization": {"size_in_mb": 0.1}})
    ]
    print(f"{'mean loss':14}{'bf16':>8}{'FP8':>8}{'ratio':>9}")
    span = max(options.steps // _ROWS, 1)
    for start in range(0, options.steps, span):
        plain, fp8 = (statistics.mean(curve[start : start + span]) for curve in curves)
        print(f"steps {start + 1:3} -{start + span:4}{plain:8.3f}{fp8:8.3f}{fp8 / plain:8.3f}x")


if __name__ == "__main__":
    main()
