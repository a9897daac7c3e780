"""Matmuls that may be turned into a multiply and a sum."""

import torch

from workloads.hazards.common import case


@case
def addmm_beta_alpha():
    """Decomposing addmm must keep both coefficients."""

    def fn(c, a, b):
        return torch.addmm(c, a, b, beta=0.25, alpha=-2.0)

    return fn, (torch.randn(20), torch.randn(1, 24), torch.randn(24, 20))


@case
def mm_half_products_overflow():
    """Half-precision products that overflow but cancel need a float32 accumulator."""

    def fn(a, b):
        return a @ b

    column = torch.tensor([[512.0], [-512.0], [1.0], [2.0]])
    return fn, (torch.full((1, 24), 256.0).half(), column.repeat(6, 20).half())


@case
def einsum_int32_accumulation():
    """An int32 contraction stays int32 although a plain sum would widen it."""

    def fn(a, b, c):
        return torch.einsum("xyk,xykn->xyn", a, b) + c

    shapes = ((2, 3, 4), (2, 3, 4, 5), (2, 3, 5))
    return fn, tuple(torch.randint(-9, 9, s, dtype=torch.int32) for s in shapes)
