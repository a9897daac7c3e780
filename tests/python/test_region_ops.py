"""Each op of the runtime against eager PyTorch, on every instruction set and on hard numbers."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import graphopt
from graphopt import _core
from graphopt._regions.region import runner
from modules import Calling

HARD = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 1e-7, 25.0, -25.0, 80.0, -95.0, 100.0, 1e30]
HARD += [math.inf, -math.inf, math.nan]

# `x` and `y` are [rows, 4, 6], `w` is [6, 6] and `v` is [6].
POINTWISE = """
    x + y; x.sub(y, alpha=2); x * y; x / y; 2 / x; 1 - x; -x; x.abs(); x.sqrt(); x.rsqrt()
    x.exp(); x.expm1(); x.log(); x.log1p(); x.square(); x**3; x**-2; x**0.5; x.addcmul(x, y)
    x.maximum(y); x.minimum(y); x.clamp(-1, 3); x.clamp_min(0); x.clamp(max=1)
    x.relu(); x.tanh(); x.sigmoid(); F.silu(x); F.mish(x); F.elu(x); F.selu(x); F.softplus(x)
    F.leaky_relu(x, 0.1); F.hardtanh(x); F.relu6(x); F.hardsigmoid(x); F.hardswish(x)
    x.where(x > y, y); x.masked_fill(y <= 1, 2); x * (y != 3); x * (x >= 1).float()
    x.where((x < 1).logical_and(y), 0); x.where((x == 1).logical_or(y).logical_not(), 0)
"""
ALONG_AXES = """
    x.sum(2); x.mean((1, 2)); x.amax(1); x.amin(2, keepdim=True); x.softmax(2); x.log_softmax(1)
    F.linear(x, w, v); x @ w; x @ v; x @ y.mT; torch.einsum("nik,njk->nij", x, y)
    torch.cat([x, y], 2)[:, 1:, ::2]; torch.stack([x, y]).permute(1, 0, 3, 2).flatten(2)
"""
# PyTorch's own kernels for these differ on infinities, from one instruction set to another.
FOR_FINITE_NUMBERS = """
    F.gelu(x); F.gelu(x, approximate="tanh"); F.normalize(x, dim=2)
    F.layer_norm(x, [6], v, v); F.layer_norm(x, [4, 6]); F.rms_norm(x, [6], v)
    F.batch_norm(x[:, 0], v.detach(), v.detach().exp(), v, v)
    F.scaled_dot_product_attention(x, y, y, is_causal=True)
    F.scaled_dot_product_attention(x, y, x, w[:4, :4] > 0)
    F.scaled_dot_product_attention(x, y, x, x @ y.mT, scale=0.3)
"""


def listed(*tables):
    lines = (line for table in tables for line in table.strip().splitlines())
    return [case.strip() for line in lines for case in line.split(";")]


@pytest.fixture(autouse=True)
def _restore_instruction_set():
    yield
    runner().instruction_set = 0


def outcomes(function, x, y, w, v):
    leaves = [each.detach().requires_grad_() for each in (x, y, w, v)]
    result = function(*leaves)
    tangent = torch.linspace(0.5, 1.5, result.numel()).view(result.shape).to(result.dtype)
    return result, torch.autograd.grad(result, leaves, tangent, allow_unused=True)


def expect_as_eager(case, inputs, **tolerances):
    model = Calling(eval(f"lambda x, y, w, v: ({case}) * 2", {"torch": torch, "F": F}))
    examples = [each.detach().requires_grad_() for each in inputs]
    ours = graphopt.optimize_module(model, examples, options={"profit": "always", "strict": True})
    want = outcomes(model, *inputs)
    for runner().instruction_set in range(len(_core.instruction_sets())):
        got = outcomes(ours, *inputs)
        assert got[0].grad_fn.name() == "RegionBackward"
        torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def ordinary(dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in ((37, 4, 6), (37, 4, 6), (6, 6), (6,))]


@pytest.mark.parametrize("case", listed(POINTWISE))
def test_pointwise_ops_on_every_pair_of_hard_numbers(case):
    inputs = ordinary()
    pairs = torch.tensor(list(itertools.product(HARD, HARD))).T
    for tensor, values in zip(inputs, pairs, strict=False):
        tensor.view(-1)[: len(values)] = values
    expect_as_eager(case, inputs, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("case", listed(ALONG_AXES))
def test_nan_and_infinity_stay_in_their_rows(case):
    inputs = ordinary()
    inputs[0][[1, 9, 36], [0, 2, 3], [5, 0, 2]] = torch.tensor([math.nan, math.inf, -math.inf])
    inputs[0][4] = 1  # Ties.
    expect_as_eager(case, inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", listed(FOR_FINITE_NUMBERS))
def test_composite_ops(case):
    expect_as_eager(case, ordinary(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    listed("""
        F.linear(x, w, v).relu(); F.layer_norm(x, [6], v, v); F.gelu(x * v); (x @ y.mT).softmax(2)
        (x + 256) - 256; x * (y > 0.1); x.float().exp().bfloat16()
        (x * 0 + 0.1).where(x * 0 + 0.1 == v[0].float() * 0 + 0.1, 9); F.rms_norm(x, [6], v)
    """),
)
def test_bfloat16_is_rounded_after_each_op_and_summed_in_float32(case):
    expect_as_eager(case, ordinary(torch.bfloat16), rtol=0.08, atol=0.3)
