"""The ops that move data, against eager PyTorch."""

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
from structural_cases import (
    ARBITRARY,
    CONVERSIONS,
    CREATION,
    INDEXING,
    JOINS,
    NUMBERS,
    REFUSED,
    SPLITS,
    VIEWS,
    WRITES,
)

PURE = [*VIEWS, *SPLITS, *JOINS, *INDEXING, *CONVERSIONS, *CREATION]


@pytest.mark.parametrize("source", [*PURE, *WRITES, *NUMBERS, *ARBITRARY])
def test_types(source):
    expect_types(source)


@pytest.mark.parametrize("source", PURE)
def test_types_with_gradients(source):
    expect_types(source, requires_grad=True)


@pytest.mark.parametrize("source", [*PURE, *WRITES, *ARBITRARY])
def test_symbolic_types(source):
    expect_symbolic_types(source)


@pytest.mark.parametrize("source", [*PURE, *WRITES, *NUMBERS])
def test_values(source):
    expect_values(source)


@pytest.mark.parametrize("source", [*PURE, *WRITES])
def test_lowering(source):
    expect_lowering(source)


@pytest.mark.parametrize("source", REFUSED)
def test_refusal(source):
    expect_refusal(source, "node '")


@pytest.mark.parametrize(
    "source",
    cases("""
        f32(2, 3, 4).sin().permute(2, 0, 1)
        f32(4, 6).sin().reshape(-1, 8)
        f32(4, 6).sin().unsqueeze(-1)
        f32(1, 6, 1).sin().squeeze()
        f32(4, 6).sin()[:, -2]
        f32(4, 6).sin()[1::2]
        f32(3, 1).sin().expand(2, 5, 3, 4)
        f32().sin().expand(3)
        f32(4, 6).sin().detach()
        f32(4, 6).bfloat16()
    """),
)
def test_batching(source):
    expect_batching(source)


@pytest.mark.parametrize("source", [*VIEWS, *SPLITS, *JOINS, *INDEXING])
def test_lowering_keeps_gradients(source):
    expect_lowering(source, requires_grad="detach" not in source)
