"""Measures the figures of the cost model's `cpu` target, each from calls that isolate it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import randn

from models import median_seconds

aten = torch.ops.aten


def main() -> None:
    torch.set_num_threads(1)
    x, vector, ids = randn(16, 8), randn(8), torch.randint(8, (16,))
    norm = (x, vector, vector, randn(8), randn(8), True, 0.1, 1e-5)
    in_cache, beyond, square = randn(1 << 16), randn(1 << 23), randn(512, 512)
    calls: dict[str, tuple[Any, ...]] = {
        "call": (aten.add.Tensor, x, x),
        "view": (aten.permute.default, x, [1, 0]),
        "64 operands": (aten.cat.default, [vector] * 64),
        "64 results": (aten.unbind.int, randn(64, 8)),
        "in cache": (aten.relu.default, in_cache),
        "beyond": (aten.relu.default, beyond),
        "product": (aten.mm.default, square, square),
        "8192 rows": (aten.sum.dim_IntList, randn(512, 16, 16), [1]),
        "512 matrices": (aten.bmm.default, randn(512, 1, 32), randn(512, 32, 16)),
        "plain loop": (aten.bmm.default, randn(512, 1, 16), randn(512, 16, 16)),
    }
    overheads: dict[str, tuple[Any, ...]] = {
        "linear": (aten.linear.default, x, randn(8, 8), vector),
        "softmax": (aten._softmax.default, x, 1, False),
        "layer norm": (aten.native_layer_norm.default, x, [8], vector, vector, 1e-5),
        "embedding": (aten.embedding.default, randn(8, 8), ids),
        "embedding bag": (aten._embedding_bag.default, randn(8, 8), ids, torch.arange(4)),
        "batch norm": (aten.native_batch_norm.default, *norm),
        "functional batch norm": (aten._native_batch_norm_legit_functional.default, *norm),
        "attention": (aten.scaled_dot_product_attention.default, *[randn(1, 2, 4, 8)] * 3),
        "convolution": (aten.conv2d.default, randn(2, 4, 8, 8), randn(4, 4, 3, 3)),
    }
    steps: dict[str, Callable[[], Any]] = {
        name: functools.partial(op, *args) for name, (op, *args) in (calls | overheads).items()
    }
    us = {name: median_seconds([step], 0.2)[0] * 1e6 for name, step in steps.items()}
    extra = {name: each - us["call"] for name, each in us.items()}
    figures = {
        "call, us": us["call"],
        "view, us": us["view"],
        "further operand, us": extra["64 operands"] / 63,
        "further result, us": extra["64 results"] / 63,
        "in cache, GB/s": 2e-3 * in_cache.nbytes / extra["in cache"],
        "beyond it, GB/s": 2e-3 * beyond.nbytes / extra["beyond"],
        "arithmetic, GFLOPS": 2e-3 * 512**3 / extra["product"],
        "row, ns": extra["8192 rows"] / 8.192,
        "matrix, ns": extra["512 matrices"] / 0.512,
        "plain term, ns": extra["plain loop"] / (0.512 * 256),
        **{f"{name}, calls": us[name] / us["call"] for name in overheads},
    }
    for name, figure in figures.items():
        print(f"{name:30}{figure:8.2f}")


if __name__ == "__main__":
    main()
