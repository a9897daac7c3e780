"""The list of cases, and the inputs that they share."""

from collections.abc import Callable

import torch

CASES: dict[str, Callable[[], tuple[torch.nn.Module | Callable, tuple]]] = {}

N = 5  # siblings per group


def case(build):
    CASES[build.__name__] = build
    return build


def many(*shape, n=N, grad=False):
    return tuple(torch.randn(shape, requires_grad=grad) for _ in range(n))
