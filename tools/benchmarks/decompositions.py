"""Times each product that the default options decompose, beside the ops that it replaces."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
import graphopt
from timing import median_seconds

Shapes = list[tuple[int, ...]]


def linear_of_cat(weight: Tensor, *pieces: Tensor) -> Tensor:
    return F.linear(torch.cat(pieces, dim=1), weight)


def einsum(equation: str) -> Callable[..., Tensor]:
    return functools.partial(torch.einsum, equation)


CASES: list[tuple[str, Callable[..., Tensor], Shapes]] = [
    ("mm", torch.mm, [(1024, 1), (1, 64)]),
    ("mm", torch.mm, [(1, 256), (256, 256)]),
    ("mm", torch.mm, [(20480, 4), (4, 4)]),
    ("addmm", torch.addmm, [(1,), (1024, 64), (64, 1)]),
    ("bmm", torch.bmm, [(1024, 8, 1), (1024, 1, 32)]),
    ("bmm", torch.bmm, [(10240, 8, 1), (10240, 1, 8)]),
    ("bmm", torch.bmm, [(10240, 2, 1), (10240, 1, 2)]),
    ("bmm", torch.bmm, [(2048, 3, 3), (2048, 3, 32)]),
    ("bmm", torch.bmm, [(10240, 4, 4), (10240, 4, 4)]),
    ("bmm", torch.bmm, [(4096, 1, 32), (4096, 32, 32)]),
    ("baddbmm", torch.baddbmm, [(32,), (512, 1, 8), (512, 8, 32)]),
    ("bn,bnd->bd", einsum("bn,bnd->bd"), [(512, 8), (512, 8, 32)]),
    ("bd,bnd->bn", einsum("bd,bnd->bn"), [(1024, 32), (1024, 8, 32)]),
    ("bd,bd->b", einsum("bd,bd->b"), [(4096, 32), (4096, 32)]),
    ("cat", linear_of_cat, [(1, 512), (4096, 256), (4096, 256)]),
    ("cat", linear_of_cat, [(8, 256), (16384, 128), (16384, 128)]),
    ("cat", linear_of_cat, [(4, 768), (512, 256), (512, 256), (512, 256)]),
    ("cat", linear_of_cat, [(128, 512), (4096, 256), (4096, 256)]),
]


def measure(function: Callable[..., Tensor], inputs: list[Any], seconds: float) -> str:
    program = graphopt.capture(lambda *operands: function(*operands), inputs)
    whole = graphopt.optimize(program, {"decompose_matmul": False, "decompose_cat": False})
    decomposed = graphopt.optimize(program)
    if str(decomposed) == str(whole):
        return f"{'kept':>10}"
    steps = [functools.partial(each.to_fx(), *each.example_inputs) for each in (whole, decomposed)]
    before, after = median_seconds(steps, seconds)
    return f"{before / after:9.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", nargs="+", default=[name for name, _, _ in CASES])
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'':64}{'float32':>10}{'bfloat16':>10}")
    for name, function, shapes in CASES:
        if name in options.ops:
            figures = [
                measure(function, [torch.randn(s, dtype=dtype) for s in shapes], options.seconds)
                for dtype in (torch.float32, torch.bfloat16)
            ]
            print(f"{name:12}{' '.join(str(list(s)) for s in shapes):52}", *figures, sep="")


if __name__ == "__main__":
    main()
