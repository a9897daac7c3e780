"""Measures what a training step keeps for its backward, and how accurate its gradients are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.agreement import tensor_leaves


@dataclass(frozen=True)
class Step:
    outputs: list[Tensor]
    gradient: Tensor  # Of all the parameters, as one vector.
    saved_bytes: int


def loss_of(logits: Tensor, example: Tensor) -> Tensor:
    """That of predicting the next token, or for images a made-up class."""
    if example.is_floating_point():
        return F.cross_entropy(logits.float(), torch.arange(len(logits)) % logits.size(1))
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), example[:, 1:].flatten())


def training_step(
    forward: Callable[[], Any], model: torch.nn.Module, inputs: Sequence[Tensor]
) -> Step:
    """Runs `forward`, whose first result is logits, and differentiates `loss_of` them.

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

    gradients = torch.autograd.grad(loss_of(outputs[0], inputs[0]), list(model.parameters()))
    return Step(outputs, torch.cat([g.flatten().float() for g in gradients]), sum(saved.values()))


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm())
