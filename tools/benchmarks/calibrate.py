"""Prints the figures of the cost model's `cpu` target, and each op's overhead in plain calls."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import randn

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from timing import median_seconds

aten = torch.ops.aten


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        target = graphopt.calibrate(Path(folder, "cpu.yaml"))
    x, vector, ids = randn(16, 8), randn(8), torch.randint(8, (16,))
    norm = (x, vector, vector, randn(8), randn(8), True, 0.1, 1e-5)
    calls: dict[str, tuple[Any, ...]] = {
        "call": (aten.add.Tensor, x, x),
        "64 results": (aten.unbind.int, randn(64, 8)),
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
    us = {
        name: median_seconds([functools.partial(op, *args)], 0.2)[0] * 1e6
        for name, (op, *args) in (calls | overheads).items()
    }
    figures = {
        "call, us": target["call_seconds"] * 1e6,
        "view, us": target["view_seconds"] * 1e6,
        "further operand, us": target["item_seconds"] * 1e6,
        "further result, us": (us["64 results"] - us["call"]) / 63,
        "in cache, GB/s": target["cache_bytes_per_second"] / 1e9,
        "beyond it, GB/s": target["memory_bytes_per_second"] / 1e9,
        "arithmetic, GFLOPS": target["flops_per_second"] / 1e9,
        "row, ns": target["row_seconds"] * 1e9,
        "matrix, ns": target["matrix_seconds"] * 1e9,
        "plain term, ns": target["plain_term_seconds"] * 1e9,
        **{f"{name}, calls": us[name] / us["call"] for name in overheads},
    }
    for name, figure in figures.items():
        print(f"{name:30}{figure:8.2f}")


if __name__ == "__main__":
    main()
