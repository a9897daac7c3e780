"""Measures what a training step keeps for its backward, and how accurate its gradients are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workloads.agreement import tensor_leaves


@dataclass(frozen=True)
class Step:
    outputs: list[Tensor]
    gradient: Tensor  # Of all the parameters, as one vector.
    saved_bytes: int


def language_model_step(
    forward: Callable[[], Any], model: torch.nn.Module, inputs: Sequence[Tensor]
) -> Step:
    """Runs `forward`, whose first result is logits, and differentiates the next-token loss.

    Each saved storage counts once and in full. Weights and inputs, which live anyway, don't count.
    """
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = tensor_leaves(forward())
    for tensor in (*model.parameters(), *model.buffers(), *inputs):
        saved.pop(tensor.untyped_storage().data_ptr(), None)

    logits, next_tokens = outputs[0][:, :-1], inputs[0][:, 1:]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), next_tokens.flatten())
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return Step(outputs, torch.cat([g.flatten().float() for g in gradients]), sum(saved.values()))


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())
