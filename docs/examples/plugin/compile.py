"""Runs the plugin under torch.compile: python compile.py build/libacme.so"""

import logging
import sys

import torch


@torch.library.custom_op("acme::snake", mutates_args=())
def snake(x: torch.Tensor, a: float = 1.0) -> torch.Tensor:
    return torch.empty_like(x).copy_(x + (a * x).sin().square() / a)


@snake.register_fake
def _(x: torch.Tensor, a: float = 1.0) -> torch.Tensor:
    return torch.empty_like(x)


def heads(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    products = [torch.nn.functional.linear(x * (0.5 + i), w) for i, w in enumerate(weights)]
    return torch.cat([snake(each) for each in products], 1)


logging.basicConfig()
logging.getLogger("graphopt").setLevel(logging.INFO)
inputs = torch.randn(64, 32), [torch.randn(4, 32) for _ in range(8)]
fast = torch.compile(heads, backend="graphopt_eager", options={"plugins": [sys.argv[1]]})
torch.testing.assert_close(fast(*inputs), heads(*inputs), rtol=1e-4, atol=1e-3)
