"""Reductions, softmax and ranking against eager PyTorch."""

import pytest
from harness import (
    cases,
    expect_batching,
    expect_lowering,
    expect_refusal,
    expect_symbolic_types,
    expect_types,
    expect_values,
)

X = "f32(2, 3, 4, 5, order=NHWC)"
CASES = [
    *(
        f"{x}.{name}({axes})"
        for name in "sum mean amax amin var std any all".split()
        for x, axes in [(X, ""), (X, "-1"), (X, "(3, 0), keepdim=True"), ("f64()", "0")]
    ),
    *(
        f"{x}.{name}({axis})"
        for name in "max min argmax argmin".split()
        for x, axis in [(X, ""), (X, "1, True"), ("f32(2, 2, values=[1, nan, 3, 3])", "-1")]
    ),
    *(
        f"{name}({x}, {axis})"
        for name in "F.softmax F.log_softmax aten._safe_softmax torch.cumsum torch.sort".split()
        for x, axis in [
            (X, "1"),
            ("bf16(3, 4, gaps=True)", "-1"),
            ("f32()", "0"),
            ("f32(0, 2)", "1"),
        ]
    ),
    *(
        f"torch.linalg.vector_norm({x}, {order}, {axes})"
        for order in "2 1 inf -inf 2.5 -1".split()
        for x, axes in [(X, "None"), (X, "(3, 0), True"), ("f32(3, 1, 2, gaps=True)", "1, True")]
    ),
    *cases(f"""
        {X}.norm()
        {X}.norm(1, -1, True)
        torch.norm({X}, dim=(1, 2))
        torch.norm(f32(0, 3), None, 0)
        F.normalize({X})
        F.normalize(bf16(2, 3), 1.0, -1, 0.5)
        F.normalize(f32(2, 2, values=[0, 0, 3, 4]))
        i32(2, 3).sum(0)
        b8(2, 9).sum(dim=[])
        f32(2, 3).sum(None, True)
        f32(2, 9).sum(1, dtype=torch.int32)
        f32(0, 3).sum(0)
        i64(2, 3).mean(1, dtype=torch.float64)
        torch.sum(bf16(2, 3), axis=1, keepdims=True)
        torch.logsumexp({X}, (1, 2), True)
        torch.logsumexp(i64(2, 3), 1)
        u8(2, 3, low=0).any(1)
        b8(4, 2).all(1)
        f32(3, 4).var(False)
        f32(3, 4).var(1, unbiased=False)
        torch.var_mean({X}, [1], correction=0, keepdim=True)
        torch.var_mean(f32(3, 4), 1, True, True)
        b8(2, 9).cumsum(-1)
        i32(2, 3).softmax(1, dtype=torch.float32)
        f32(2, values=[-3e38, -3e38]).softmax(0)
        f32(2, values=[-inf, -inf]).softmax(0)
        aten._safe_softmax(f32(2, 2, values=[-inf, -inf, -inf, 1]), 1)
        aten._softmax_backward_data({X}, {X}, 2, torch.float32)
        aten._log_softmax_backward_data({X}, {X}, -1, torch.float32)
        {X}.topk(2)
        {X}.topk(2, 1, largest=False)
        torch.sort(f32(5, values=[1, nan, 1, -inf, 2]), stable=True, descending=True)
        torch.diff(i64(2, 5), prepend=i64(2, 1))
        torch.diff(b8(9, 2), dim=0)
    """),
]


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("source", CASES)
def test_matches_eager(source):
    expect_types(source)
    expect_symbolic_types(source)
    expect_values(source)
    expect_lowering(source)


def test_histogram_type():
    expect_types("torch.histc(f32(2, 3), 4, -3, 3)")


@pytest.mark.parametrize(
    ("source", "lowered"),
    [
        ("f32(2, 3).sum()", ["sum.dim_IntList"]),
        ("f32(2, 3).var(1, False)", ["var.correction"]),
        ("F.softmax(f32(2, 3), dim=-1)", ["_softmax"]),
        ("bf16(2, 3).log_softmax(0, torch.float32)", ["_to_copy", "_log_softmax"]),
    ],
)
def test_lowers(source, lowered):
    assert expect_lowering(source, requires_grad=True) == lowered


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("f32(2, 3).sum(2)", "axis 2 is out of range"),
        ("f32(2, 3).sum((1, -1))", "axis 1 is given twice"),
        ("f32(2, 3).softmax(-3)", "axis -3 is out of range"),
        ("i64(2, 3).mean()", "no int64"),
        ("i64(2, 3).softmax(0)", "no int64"),
        ("f32(2, 0).amax(1)", "axis 1 is empty"),
        ("f32(2, 3).topk(4)", "4 of 3"),
    ],
)
def test_refuses(source, cause):
    expect_refusal(source, cause)


@pytest.mark.parametrize(
    "source",
    cases("""
        f32(2, 3).sum()
        f32(2, 3, 4).mean((0, -1), keepdim=True)
        f32(2, 3).amax()
        f32(2, 3).var(0)
        f32(2, 3).cumsum(0)
        f32(2, 3).softmax(0)
        F.log_softmax(f32(2, 3), -1)
    """),
)
def test_batches(source):
    expect_batching(source, requires_grad=True)
