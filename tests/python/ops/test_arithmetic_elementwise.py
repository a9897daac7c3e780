"""Elementwise ops against eager PyTorch."""

import itertools

import pytest
from harness import (
    DTYPES,
    cases,
    expect_batching,
    expect_lowering,
    expect_refusal,
    expect_symbolic_types,
    expect_types,
    expect_values,
)

SPECIAL = "f32(7, values=[0.0, -0.0, inf, -inf, nan, 1.5, -2.5])"
FUNCTIONS = """
    neg abs sign floor ceil trunc round sqrt exp exp2 expm1 log log2 log10 log1p rsqrt reciprocal
    square sin cos tan asin acos atan sinh cosh tanh erf erfc sigmoid relu nan_to_num logical_not
""".split()
ACTIVATIONS = "relu leaky_relu elu selu celu silu mish hardtanh relu6 hardsigmoid hardswish".split()
OPERATORS = "+ - * / // % ** == != < <= > >=".split()

CASES = [
    *(f"torch.{f}({x})" for f in FUNCTIONS for x in (SPECIAL, "i32(3, 2, order=(1, 0), low=1)")),
    *(f"bf16(2, 3, gaps=True).{f}_()" for f in FUNCTIONS),
    *(f"torch.{f}({SPECIAL})" for f in ("isnan", "isinf", "isfinite")),
    *(f"torch.{f}(i32(2, 3, order=(1, 0)))" for f in ("isnan", "isinf", "isfinite")),
    *(
        f"F.{f}(f32(4, 9, order=(1, 0), low=-8, high=8), inplace={inplace})"
        for f in ACTIVATIONS
        for inplace in (False, True)
    ),
    *(
        f"{a} {op} {b}"
        for op in OPERATORS
        for a, b in [
            ("f32(2, 3, order=(1, 0))", "f32(3)"),
            ("i64(9, low=-9, high=9)", "2"),
            ("i32(2, 3, order=(1, 0), low=1)", "2.5"),
            ("2", "f16(2, 3, order=(1, 0), low=1)"),
        ]
    ),
    *(f"{a} {op} {b}" for op in "&|^" for a, b in [("b8(9)", "b8(9)"), ("5", "i32(9)")]),
    *(
        f"call(operator.i{name}, {a}, f32(3, low=1))"
        for name in "add sub mul truediv floordiv mod pow".split()
        for a in ("f64(2, 3, order=(1, 0), low=1)",)
    ),
    *cases("""
        call(operator.iadd, 0, f32(3))
        call(operator.iand, b8(9), b8(9))
        call(operator.ipow, f32(3), 2)
        -f32(3)
        ~b8(9)
        ~u8(9, low=0)
        abs(i64(9))
        torch.add(f32(3), i64(2, 3), alpha=0.5)
        torch.sub(i32(3), i32(3), alpha=3)
        torch.rsub(f32(3), f32(2, 1), alpha=2)
        torch.multiply(bf16(9), 0.1)
        torch.true_divide(i64(3), i64(3, low=1))
        aten.sub.Tensor(1, f32(2, 3))
        aten.rsub.Scalar(f32(3), 1, 2)
        aten.add.Scalar(i32(3), 2, 3)
        aten.mul.Scalar(bf16(3), 2.0)
        aten.div.Scalar(i64(3), 2)
        aten.div_.Tensor(f32(3), f32())
        aten.__and__.Tensor(b8(9), b8(2, 1))
        torch.div(i64(9, low=-9, high=9), -4, rounding_mode='floor')
        torch.div(i64(9, low=-9, high=9), 4, rounding_mode='trunc')
        torch.div(f32(9), f32(9), rounding_mode='floor')
        i64(9).div(2, rounding_mode=None)
        torch.fmod(i64(9, low=-9, high=9), 4)
        f32(3, values=[0.1, 0.2, 0.3]) == 0.1
        bf16(3, values=[0.1, 0.2, 0.3]) == 0.1
        torch.logical_and(f32(9), i32(9))
        torch.logical_or(b8(9), b8(9))
        torch.logical_xor(b8(9), i8(9))
        torch.addcmul(f32(3), bf16(2, 3), f32(2, 1), value=2)
        torch.addcdiv(f32(3), f32(3), f32(3, low=1), value=2)
        prims.fma(f32(3), f32(3), f32(3))
        torch.lerp(f32(3), f32(3), 0.25)
        torch.maximum(f32(3, values=[1, nan, 3]), f32(2, 1))
        torch.maximum(u8(3, low=0), i32(values=-1))
        torch.min(i64(3), f32(2, 3))
        aten.max.other(i64(3), i32(3))
        f32(2, 9, order=(1, 0)).clamp(-1, 1)
        i64(9).clamp(min=0.5)
        i64(9).clamp_(max=1)
        torch.clip(f32(9), 1, -1)
        f32(9).clamp(f32(2, 1), f64(9))
        f32(3, values=[1, nan, -3]).clamp_min(0)
        f32(9).clamp_max(f32())
        torch.nan_to_num(bf16(3, values=[nan, inf, -inf]), 1.0, neginf=-2.0)
        torch.where(b8(2, 3, order=(1, 0)), f32(2, 3), i64(3))
        torch.where(b8(9), i32(9), 0.5)
        torch.where(b8(9), 1, bf16(9))
        torch.where(b8(9), 1, 0)
        torch.where(b8(9), 1.0, 0)
        f32(9).where(b8(9), f32())
        f32(2, 3, order=(1, 0)).masked_fill(b8(3), -inf)
        i32(9).masked_fill(b8(2, 9), i64())
        f32(2, 3, order=(1, 0)).masked_fill_(b8(3), 0)
        F.gelu(f32(2, 9, order=(1, 0)))
        F.gelu(f32(9), approximate='tanh')
        F.softplus(f32(9), 2, 3)
        F.leaky_relu(f32(9), 0.2)
        F.elu(f32(9), alpha=2.0)
        F.threshold(f32(9), 1, 5)
        F.hardtanh(f32(9), 0.0, 2.0)
    """),
    *(
        f"aten.{name}_backward(f32(3, 4), f32(3, 4, order=(1, 0)){rest})"
        for name, rest in [
            ("sigmoid", ""),
            ("tanh", ""),
            ("silu", ""),
            ("gelu", ""),
            ("gelu", ", approximate='tanh'"),
            ("threshold", ", 0"),
            ("leaky_relu", ", 0.1, False"),
            ("hardtanh", ", -1, 1"),
            ("softplus", ", 2, 3"),
        ]
    ),
    *(f"aten.elu_backward(f32(9), 2, 3, 0.5, {r}, f32(9))" for r in (False, True)),
    "aten.native_dropout_backward(f32(2, 3, order=(1, 0)), b8(2, 3), 2.0)",
]


@pytest.mark.parametrize("source", CASES)
def test_matches_eager(source):
    expect_types(source)
    expect_symbolic_types(source)
    expect_values(source)
    expect_lowering(source)


@pytest.mark.parametrize("left", DTYPES)
def test_promotion(left):
    for right in [*(f"{name}({shape})" for name in DTYPES for shape in ("", 2)), True, 2, 2.0]:
        for shape in ("", 2):
            expect_types(f"{left}({shape}) * {right}")


LAYOUTS = [
    *(f"f32(2, 3, 4, 5, order={order})" for order in [(0, 1, 2, 3), "NHWC", (3, 1, 0, 2)]),
    "f32(2, 3, 4, 5, order=(2, 3, 0, 1), gaps=True)",
    "f32(2, 3, 4, 5, order=NHWC, broadcast=2)",
    "f32(2, 1, 4, 1, order=(3, 2, 1, 0))",
    "f32(2, 3, 1, 1, order=NHWC)",
    "f32(1, 3, 1, 5, order=(3, 0, 2, 1))",
    "f32(4, 5, order=(1, 0))",
    "i32(4, 5, broadcast=0)",
    "f32(3, 1, 1)",
    "f32(0, 1, 1, 1, 1)",
    "f32()",
]


@pytest.mark.parametrize("left", LAYOUTS)
def test_strides(left):
    expect_types(f"{left}.exp()")
    for right in [*LAYOUTS, 2]:
        expect_types(f"{left} + {right}")


@pytest.mark.parametrize(
    "source",
    cases("""
        f32(3) > 0
        f32(3).floor()
        f32(3) * i64(3)
        torch.where(b8(3), f32(3), 0)
        2 / f32(3)
    """),
)
def test_requires_grad(source):
    expect_types(source, requires_grad=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("f32(2, 3) + f32(2)", r"\[2, 3\] and \[2\] do not broadcast"),
        ("f32(3).add_(f32(2, 3))", "cannot be stored"),
        ("i64(3).div_(2)", "cannot be stored"),
        ("b8(3) - i64(3)", "no bool"),
        ("-b8(3)", "no bool"),
        ("f32(3) & f32(3)", "no float32"),
        ("F.gelu(i64(3))", "no int64"),
        ("F.gelu(f32(3), approximate='fast')", "unknown approximate 'fast'"),
        ("torch.div(f32(3), 2, rounding_mode='up')", "unknown rounding_mode 'up'"),
        ("torch.add(i64(3), 1, alpha=0.5)", "alpha must be an integer"),
        ("i64(3) ** -1", "negative powers"),
        ("f32(3).clamp()", "a min or a max"),
        ("torch.where(f32(3), f32(3), f32(3))", "condition must be bool"),
        ("f32(3).masked_fill(i64(3), 0)", "mask must be bool"),
        ("f32(3).masked_fill(b8(3), f32(3))", "must be 0-d"),
    ],
)
def test_refuses(source, cause):
    expect_refusal(source, cause)


@pytest.mark.parametrize(
    ("source", "shared"),
    [
        *itertools.product(
            cases("""
                torch.sub(f32(2, 3), f32(3), alpha=3)
                f32(3) * bf16(4, 2, 3)
                f32() / f32(2, 3, low=1)
                torch.where(b8(3), f32(2, 1), f32(2, 3))
                f32(3).masked_fill(b8(2, 3), 1.5)
            """),
            [(), (0,), (1,)],
        ),
        ("F.gelu(f32(2, 3), approximate='tanh')", ()),
        ("f32().exp()", ()),
        ("f32(3) * f64()", (1,)),
    ],
)
def test_batches(source, shared):
    expect_batching(source, shared=shared)
    expect_batching(source, shared=shared, requires_grad=True)


@pytest.mark.parametrize(
    "source",
    cases("""
        bf16(3) * f32()
        f16(3, values=[0.1, 0.2, 0.3]) == f64(values=0.1)
        f32(3).masked_fill(b8(3), f32())
    """),
)
def test_stacking_leaves_0d_operands_their_meaning(source):
    expect_lowering(source, copies=5)
