"""Fine-tunes distilgpt2 eagerly, and under a memory budget with FP8, and compares the losses.

It trains the attention's output projections, the norms and the biases. With every weight trained,
the gradients would set the peak of so short a step, and no plan would need FP8.
"""

import argparse
import copy
import statistics
from collections.abc import Sequence
from typing import Any

import torch

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from peers import compiled
from workloads.pretrained import TASKS, manual_in_tokens


def report_fp8(saved: Sequence[torch.Tensor]) -> None:
    count = sum(x.dtype == torch.float8_e4m3fn for x in saved)
    if count == 0:
        raise SystemExit("this budget needs no FP8, so the losses would show nothing")
    print(f"{count} tensors are saved in FP8", flush=True)


def losses(model: torch.nn.Module, settings: Any, batches: list[torch.Tensor]) -> list[float]:
    forward = compiled(model, settings)
    found: list[float] = []
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    for batch in batches:
        optimizer.zero_grad()
        loss = forward(batch)
        if settings and not found:
            report_fp8(loss.grad_fn.saved_tensors)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=64, help="tokens in each step")
    parser.add_argument("--budget", default="0.5")
    options = parser.parse_args()
    model = TASKS["distilgpt2"]().model
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.dim() == 1 or "attn.c_proj" in name)
    batches = list(
        manual_in_tokens("distilbert/distilgpt2", options.length)[: options.steps].split(1)
    )
    tree = {"memory_budget": options.budget, "activation_quantization": {"size_in_mb": 0.1}}
    ours = losses(copy.deepcopy(model), {"backend": "graphopt_eager", "options": tree}, batches)
    eager = losses(model, None, batches)
    gaps = [abs(a / b - 1) for a, b in zip(ours, eager, strict=True)]
    ends = statistics.mean(ours[-20:]), statistics.mean(eager[-20:])
    print(f"the first 20 losses, eagerly: {statistics.mean(eager[:20]):.4f}")
    print(f"the last 20 losses: {ends[0]:.4f}, and eagerly {ends[1]:.4f}")
    print(f"each is off by {statistics.mean(gaps):.3%} on average, and {max(gaps):.3%} at most")


if __name__ == "__main__":
    main()
