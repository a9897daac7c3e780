"""Each derivative rule against finite differences, and the other files' cases against autograd."""

# ruff: noqa: E501  (a case is one line)

import functools
import re

import pytest
import torch
from harness import Case, cases, expect_derivative, expect_types
from structural_cases import CONVERSIONS, INDEXING, JOINS, SPLITS, VIEWS
from test_arithmetic_elementwise import ACTIVATIONS, CASES as ELEMENTWISE
from test_arithmetic_layers import LAYERS
from test_arithmetic_products import EINSUMS, LINEARS, MATMULS, PRIMITIVES
from test_arithmetic_reductions import CASES as REDUCTIONS

from graphopt import _core

X, ROW, POSITIVE = "f64(2, 3)", "f64(3)", "f64(2, 3, low=0.5)"
IMAGE, HEADS = "f64(2, 2, 5, 4)", "f64(1, 2, 3, 4)"
NORM = "f64(3, 2, 4), f64(2), f64(2)"
STATISTICS = "f64(2).detach().clone() * 0, f64(2).detach().clone() * 0 + 2"
ANYWHERE = "neg abs sign sgn floor ceil trunc round exp2 atan erfc sin cos erf tanh sigmoid exp expm1 sinh cosh asinh nan_to_num"
VOLUME = "f64(1, 3, 3, 3)"
RESIZES = [
    (name, rank, "")
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
RESIZES += [
    ("upsample_" + name, rank, "False, ")
    for name, rank in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3))
]

RULES = [
    *(f"torch.{name}({X})" for name in ANYWHERE.split()),
    *(f"torch.{name}({POSITIVE})" for name in "sqrt log log2 log10 log1p rsqrt reciprocal".split()),
    *(f"torch.{name}(f64(2, 3, low=-0.9, high=0.9))" for name in ("tan", "asin", "acos", "atanh")),
    *(f"F.{name}(f64(4, 5, low=-7, high=7))" for name in [*ACTIVATIONS, "gelu", "softplus"]),
    *(f"{X} {sign} f64(3, low=0.5)" for sign in "+ - * / %".split()),
    *(
        f"torch.{name}({X}, f64(3, low=0.5))"
        for name in "fmod atan2 maximum minimum clamp_min clamp_max".split()
    ),
    *(
        f"f64(2, 3, 4).{name}(1)"
        for name in "sum prod mean logsumexp cumsum amax amin var std softmax log_softmax".split()
    ),
    *(
        f"F.pad(f64(1, {'3, ' * rank}), {(2, 1) * rank}, '{mode}')"
        for mode in ("constant", "reflect", "replicate")
        for rank in (1, 2, 3)
    ),
    *(
        f"aten.{name}{rank}d.{overload}(f64(1, 1, {'2, ' * rank}), {[3] * rank}, {corners}{factors})"
        for name, rank, corners in RESIZES
        for overload, factors in (("vec", "None"), ("default", ""))
    ),
    *(
        f"{X}.scatter_reduce(1, i64(2, 4, low=0), f64(2, 4), '{reduce}', include_self={includes})"
        for reduce in ("sum", "mean", "prod", "amax", "amin")
        for includes in (False, True)
    ),
    *cases(f"""
        torch.acosh(f64(2, 3, low=1.5))
        {X}.prod()
        f64(2, 3, 4).norm(dim=(0, 2))
        f64(2, 3).norm(1, 1, True)
        F.normalize(f64(2, 3))
        F.gelu({X}, approximate="tanh")
        F.threshold({X}, 0.5, 2.0)
        F.elu({X}, 1.5)
        F.celu({X}, 1.5)
        F.softplus({X}, 2.0, 3.0)
        torch.add({X}, f64(2, 1), alpha=3)
        torch.sub(f64(), {X}, alpha=0.5)
        torch.div({X}, {POSITIVE}, rounding_mode="floor")
        aten.div.Tensor_mode({X}, {POSITIVE}, rounding_mode=None)
        {X} % 1.5
        torch.fmod({X}, 1.5)
        {POSITIVE} ** {ROW}
        {X} ** 3
        {X} ** 2
        {X} ** 0
        1.5 ** {X}
        torch.addcmul({ROW}, {X}, {X}, value=2)
        torch.addcdiv({ROW}, {X}, {POSITIVE}, value=2)
        torch.lerp({X}, {ROW}, 0.3)
        torch.lerp({X}, {ROW}, {X})
        {X}.clamp(-1, 1)
        {X}.clamp_min(0.5)
        {X}.clamp_max(0.5)
        f64(4, 5).clamp(f64(5), f64(4, 1))
        torch.where(b8(2, 3), {X}, {ROW})
        {X}.masked_fill(b8(3), 2.0)
        {X}.masked_fill(b8(3), f64())

        {X}.to(torch.float64, copy=True)
        {X}.clone()
        aten.lift_fresh_copy.default({X})
        {X}.clone().copy_({ROW})
        aten.fill.Scalar({X}, 2.0)
        aten.fill.Tensor({X}, f64())
        aten.zero.default({X})
        aten.alias.default({X})
        f64(2, 3, 4).permute(2, 0, 1)
        {X}.reshape(3, 2)
        {X}.clone().view(6).mul_(2)
        aten._unsafe_view.default({X}, [6])
        f64(2, 1, 3).squeeze(1)
        {X}.unsqueeze(1)
        f64(3, 1).expand(2, 3, 4)
        {X}[:, -1]
        f64(7, 2)[1:-1:2]
        f64(2, 6).split([1, 2, 3], 1)[1]
        {X}.unbind(1)
        torch.cat([{X}, f64(2, 1)], 1)
        torch.stack([{X}, {X}], -1)
        {X}.repeat(2, 1, 2)
        torch.slice_scatter(f64(5, 3), {X}, 0, 1, 5, 2)
        torch.select_scatter({X}, {ROW}, 0, 1)
        f64(3, 4).triu(1)
        f64(3, 4).tril()
        {X}.flip(1)
        f64(3, 4)[:, i64(5, low=-4, high=4)]
        f64(3, 4).index_put((i64(2, values=[2, 0]),), f64(4))
        f64(3, 4).index_put((i64(2, values=[2, 2]),), f64(2, 4), accumulate=True)
        f64(3, 4).index_select(1, i64(5, low=0, high=4))
        f64(3, 4).gather(1, i64(2, 5, low=0, high=4))
        {X}.scatter(1, i64(2, 1, low=0), f64(2, 1))
        {X}.scatter(1, i64(2, 1, low=0), 2.0)
        {X}.scatter_add(1, i64(2, 4, low=0), f64(2, 4))
        {X}.index_add(1, i64(4, low=0), f64(2, 4), alpha=2)
        {X}.index_copy(1, i64(2, values=[2, 0]), f64(2, 2))
        {X}.index_fill(1, i64(2, values=[-1, 0]), 2.0)
        f64(3, 4).diagonal(1)
        f64(2, 7).unfold(1, 3, 2)
        f64(3, 4).as_strided([2, 5], [3, 2])
        F.unfold(f64(1, 2, 3, 4), 2, padding=1)
        F.fold(f64(4, 6), (3, 4), 2)

        {X}.max()
        {X}.min()
        {X}.max(1)
        {X}.min(0, keepdim=True)
        torch.var_mean(f64(2, 3, 4), (0, 2), correction=0)
        aten._safe_softmax.default({X}, 0)
        {X}.sort(1)
        torch.sort({X}, stable=True, descending=True)
        f64(2, 5).topk(2)

        torch.dot({ROW}, {ROW})
        torch.mv({X}, {ROW})
        torch.mm({X}, f64(3, 4, order=(1, 0)))
        torch.bmm(f64(2, 2, 3, order=(0, 2, 1)), f64(2, 3, 4))
        torch.addmm(f64(4), {X}, f64(3, 4), beta=0.5, alpha=2)
        torch.baddbmm(f64(2, 1, 4), f64(2, 2, 3), f64(2, 3, 4), beta=0, alpha=2)

        torch.native_dropout(f64(4, 5), 0.3, True)[0]
        aten.native_dropout_backward(f64(4, 5), b8(4, 5), 1.25)
        F.layer_norm(f64(2, 3, 4), (3, 4), f64(3, 4), f64(3, 4))
        torch.batch_norm({NORM}, None, None, True, 0.1, 1e-5, True)
        torch.batch_norm({NORM}, {STATISTICS}, True, 0.1, 1e-5, True)
        torch.batch_norm({NORM}, {STATISTICS}, False, 0.1, 1e-5, True)
        F.conv2d({IMAGE}, f64(4, 1, 3, 2), f64(4), stride=(2, 1), padding=1, groups=2)
        F.max_pool2d({IMAGE}, 3, 2, 1)
        F.adaptive_avg_pool2d({IMAGE}, (3, 3))
        F.embedding(i64(2, 3, low=0), f64(3, 4))
        F.embedding_bag(i64(2, 3, low=0), f64(3, 4))
        F.binary_cross_entropy(f64(4, low=0.1, high=0.9), f64(4, low=0.1, high=0.9))
        F.max_pool3d({VOLUME}, 2, 1)
        F.avg_pool2d({IMAGE}, 3, 2, 1, count_include_pad=False)
        F.avg_pool3d({VOLUME}, 2, ceil_mode=True)
        F.adaptive_avg_pool3d({VOLUME}, 2)
        aten.avg_pool2d_backward(f64(1, 2, 2), f64(1, 3, 3), [2, 2], [1, 1], [0, 0], False, True, None)
        aten.avg_pool3d_backward(f64(1, 2, 2, 2), {VOLUME}, [2] * 3, [1] * 3, [0] * 3, False, True, None)
        aten._adaptive_avg_pool2d_backward(f64(1, 2, 2), f64(1, 3, 3))
        aten._adaptive_avg_pool3d_backward(f64(1, 2, 2, 2), {VOLUME})
        aten.max_pool2d_with_indices_backward(f64(1, 1, 2), f64(1, 2, 4), [2, 2], [2, 2], [0, 0], [1, 1], False, i64(1, 1, 2, values=[5, 2]))
        aten.convolution_backward(f64(1, 2, 3), f64(1, 3, 4), f64(2, 3, 2), [2], [1], [0], [1], False, [0], 1, [True] * 3)
        aten.embedding_dense_backward({X}, i64(2, low=0), 3, -1, False)
        F.scaled_dot_product_attention({HEADS}, {HEADS}, {HEADS}, is_causal=True)
        F.scaled_dot_product_attention({HEADS}, {HEADS}, {HEADS}, f64(3, 3), scale=0.3)
        F.scaled_dot_product_attention(f64(2, 3, 4), f64(1, 5, 4), f64(1, 5, 2), is_causal=True, enable_gqa=True)
    """),
]
# PyTorch refuses to differentiate these.
WITHOUT_ORACLE = {"aten.floor_divide.default", "aten.remainder.Scalar_Tensor"}
# tests/passes/cuda_test.cc holds these to the rules of their formulas.
ONLY_ON_CUDA = {"aten._fused_rms_norm.default"} | {
    f"aten._scaled_dot_product_{name}_attention.default" for name in ("flash", "efficient", "cudnn")
}
# We take second derivatives only of Core ATen, and cannot follow addresses.
WITHOUT_RULES = re.compile("_backward|_unsafe_masked_index_put|as_strided")

# Where a function has a kink or no value, PyTorch's convention decides.
CONVENTIONS = cases("""
    f32(3, values=[0.0, 1.0, -1.0]).relu()
    f32(3, values=[0.0, 1.0, -1.0]).abs()
    F.hardtanh(f32(3, values=[0.0, 1.0, -1.0]))
    f32(4, values=[2.0, 1.0, 2.0, 2.0]).amax()
    torch.maximum(f32(2, values=[1.0, 2.0]), f32(2, values=[1.0, 3.0]))
    f32(3, values=[0.0, 0.0, 2.0]) ** f32(3, values=[0.0, 2.0, 0.0])
    f32(3, values=[1.0, 1.0, 1.0]).std()
    f32(3, values=[nan, inf, 1.0]).nan_to_num()
    torch.where(b8(2, values=[True, False]), f32(2), f32(2, values=[nan, 1.0]))
    F.embedding(i64(4, values=[0, 1, 1, 2]), f32(3, 4), padding_idx=2, scale_grad_by_freq=True)
""")
if torch.__version__ < "2.14":
    WITHOUT_ORACLE.add("prims.fma.default")
else:
    RULES.append(f"prims.fma.default({X}, {X}, {X})")
    # Earlier releases pass the whole gradient at a bound.
    CONVENTIONS += cases("""
        f32(3, values=[0.0, 1.0, -1.0]).clamp(-1, 1)
        f32(3, values=[0.0, 1.0, -1.0]).clamp(f32(values=-1.0), f32(values=1.0))
    """)


@functools.cache
def check_rule(source):
    torch.manual_seed(0)
    return expect_derivative(source, finite_differences=True)


@pytest.mark.parametrize("source", RULES)
def test_rule_agrees_with_finite_differences(source):
    check_rule(source)


def test_every_rule_is_among_those():
    with_rules = {target for target, op in _core.op_schemas().items() if op["has_own_derivative"]}
    checked = {target.removeprefix("torch.ops.") for s in RULES for target in check_rule(s)}
    assert with_rules - checked == WITHOUT_ORACLE | ONLY_ON_CUDA


def is_differentiable(source):
    try:
        results, _ = Case(source).run(requires_grad=True)
        results = [result for result in results if result.grad_fn]
        sum(result.sum() for result in results).backward()
    except (RuntimeError, AttributeError):  # PyTorch has no gradient for it either.
        return False
    return not WITHOUT_RULES.search(source)


OTHERS = [*ELEMENTWISE, *REDUCTIONS, *MATMULS, *LINEARS, *PRIMITIVES, *EINSUMS, *LAYERS]
OTHERS += [*VIEWS, *SPLITS, *JOINS, *INDEXING, *CONVERSIONS]


@pytest.mark.parametrize("source", [*CONVENTIONS, *filter(is_differentiable, OTHERS)])
def test_gradients_agree_with_autograd(source):
    expect_derivative(source)


@pytest.mark.parametrize("source", [*MATMULS, *LINEARS])
def test_gradients_under_autocast(source):
    expect_derivative(source, autocast=True)


CLASSES = "f32(4, 3), i64(4, values=[2, 0, -100, 1])"
LOSSES = [
    f"F.{loss}, reduction='{reduction}')"
    for reduction in ("none", "mean", "sum")
    for loss in cases(f"""
        mse_loss(f32(4, 3, order=(1, 0)), f32(4, 3)
        l1_loss(f32(4, 3), f32(4, 3)
        binary_cross_entropy_with_logits(f32(4, 3, low=-30, high=30), f32(4, 3, low=0, high=1)
        binary_cross_entropy_with_logits(f32(4), f32(4), i64(4).float(), pos_weight=i64(1).float()
        nll_loss({CLASSES}
        cross_entropy({CLASSES}
        cross_entropy({CLASSES}, i64(3, low=1).float()
        cross_entropy(f32(2, 3, 5), i64(2, 5, low=0), ignore_index=1
        cross_entropy(f32(3), i64(low=0)
    """)
] + [
    f"aten.cross_entropy_loss.default({CLASSES}, None, 2)",
    "aten.mse_loss.default(bf16(3), bf16(3))",
]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("source", LOSSES)
def test_loss(source, autocast):
    expect_types(source, autocast=autocast)
    expect_derivative(source, autocast=autocast)
