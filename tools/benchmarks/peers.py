"""Ways to run a training step: ours, ours with every pass off, and the fastest that PyTorch has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from workloads.agreement import tensor_leaves
from workloads.optimus import optimus_options

Step = Callable[[], Any]

PASSES_OFF = {"passes": ""}
# By name, the arguments of torch.compile. None is eager PyTorch.
TRAINING_PEERS: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "optimus": {"options": optimus_options()},
    "optimus_cpp": {"options": optimus_options() | {"cpp_wrapper": True}},
}


def compiled(function: Callable[..., Any], settings: dict[str, Any] | None) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return function(*arguments)

    # A code object of its own, so that one contender never scans another's guards.
    call.__code__ = call.__code__.replace()
    return function if settings is None else torch.compile(call, dynamic=False, **settings)


def training_step(
    forward: Callable[..., Any], model: torch.nn.Module, inputs: Sequence[Any], updates: bool
) -> Step:
    """Forward and backward, and with `updates` fused Adam."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        first, *others = (result.sum() for result in tensor_leaves(forward(*inputs)))
        sum(others, first).backward()
        if updates:
            optimizer.step()

    return step


def step_under(
    backend: str, options: dict[str, Any], model: torch.nn.Module, inputs: Sequence[Any]
) -> Step:
    """The forward, and for a model in training the backward too."""
    forward = compiled(model, {"backend": backend, "options": options})
    if model.training:
        return training_step(forward, model, inputs, updates=False)
    return functools.partial(forward, *inputs)
