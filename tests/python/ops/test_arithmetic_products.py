"""matmul, linear, einsum and the products that they lower to, against eager PyTorch."""

import itertools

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

MATMULS = cases("""
    f32(4) @ f32(4)
    f32(4) @ f32(4, 5)
    f32(3, 4) @ f32(4)
    f32(3, 4) @ f32(4, 5)
    f32(4) @ f32(2, 4, 5)
    f32(2, 3, 4) @ f32(4)
    f32(2, 3, 4) @ f32(4, 5)
    f32(3, 4) @ f32(2, 4, 5)
    f32(7, 1, 3, 4) @ f32(2, 4, 5)
    f32(2, 3, 4, order=(2, 0, 1)) @ f32(2, 4, 5, order=(1, 2, 0))
""")
LINEARS = cases("""
    F.linear(f32(4), f32(5, 4), f32(5))
    F.linear(f32(3, 4), f32(5, 4))
    F.linear(f32(3, 4, order=(1, 0)), f32(5, 4), f32(5))
    F.linear(f32(3, 4), f32(5, 4), f32(1))
    F.linear(f32(3, 4), f32(5, 4), f32())
    F.linear(f32(2, 3, 4, order=(1, 0, 2)), f32(5, 4), f32(5))
    F.linear(f32(2, 1, 3, 4), f32(5, 4))
""")
PRIMITIVES = cases("""
    torch.mm(f32(3, 4), f32(4, 5))
    torch.bmm(f32(2, 3, 4), f32(2, 4, 5))
    torch.addmm(f32(5), f32(3, 4), f32(4, 5), beta=0.25, alpha=-2.0)
    torch.addmm(f32(3, 1), f32(3, 4), f32(4, 5))
""")
EINSUMS = cases("""
    torch.einsum('ij,jk', f32(3, 4), f32(4, 5))
    torch.einsum('ij,jk->ki', f32(3, 4), f32(4, 5))
    torch.einsum('bqhd,bkhd->bhqk', f32(2, 3, 4, 5), f32(2, 6, 4, 5))
    torch.einsum('bhqk,bkhd->bqhd', f32(2, 4, 3, 6), f32(2, 6, 4, 5))
    torch.einsum('abk,kcd->cadb', f32(2, 3, 4), f32(4, 5, 6))
    torch.einsum('akz,kc->ca', f32(2, 4, 3), f32(4, 5))
    torch.einsum('...ij,...jk->...ik', f32(2, 1, 3, 4), f32(5, 4, 6))
    torch.einsum('i,j->ji', f32(3), f32(4))
    torch.einsum('ij,ij->', f32(3, 4), f32(3, 4))
    torch.einsum('ij, j -> i', f32(3, 4), f32(1))
    torch.einsum('bA', f32(3, 4))
    torch.einsum('ijk->ki', f32(2, 3, 4))
""")
OTHERS = cases("""
    torch.mv(f32(3, 4), f32(4))
    torch.dot(f32(4), f32(4))
    torch.baddbmm(f32(2, 1, 5), f32(2, 3, 4), f32(2, 4, 5))
    F.linear(f32(2, 3, 4), f32(4))
    F.linear(f32(3, 4), f32(5, 4), f32(3, 5))
""")


@pytest.mark.parametrize("source", MATMULS + LINEARS + PRIMITIVES + EINSUMS + OTHERS)
@pytest.mark.parametrize("autocast", [False, True])
def test_matches_eager(source, autocast):
    expect_types(source, requires_grad=True, autocast=autocast)
    expect_symbolic_types(source)
    expect_values(source, autocast=autocast)
    expect_lowering(source, requires_grad=True, autocast=autocast)


@pytest.mark.parametrize(
    "source",
    cases("""
        f32(3, 0) @ f32(0, 5)
        f32(0, 3, 4) @ f32(1, 4, 5)
        F.linear(f32(2, 0, 4), f32(5, 4), f32(5))
        i32(2, 3, 4) @ i32(4, 5)
        torch.einsum('xyk,xykn->xyn', i32(2, 3, 4), i32(2, 3, 4, 5))
        torch.addmm(f32(1, values=[nan]), f32(3, 4), f32(4, 5), beta=0)
        f16(1, 2, values=[256, 256]) @ f16(2, 1, values=[512, -511])
    """),
)
def test_edge_cases(source):
    expect_types(source)
    expect_values(source)
    expect_lowering(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("f32(3, 4) @ f32(5, 6)", "contracted sizes 4 and 5 differ"),
        ("f32(3, 4) @ f64(4, 6)", "float32 and float64"),
        ("torch.mm(f32(2, 3, 4), f32(4, 5))", "'self' must be 2-d"),
        ("torch.bmm(f32(1, 3, 4), f32(2, 4, 5))", "batch sizes 1 and 2 differ"),
        ("torch.addmm(f32(4), f32(3, 4), f32(4, 5))", r"\[4\] does not broadcast to \[3, 5\]"),
        ("F.linear(f32(3, 4), f32(4, 5))", "does not fit"),
        ("torch.einsum('ij,jk', f32(3, 4), f32(5, 6))", "sizes 4 and 5"),
        ("torch.einsum('ij->k', f32(3, 4))", "'k' is repeated, or in no input"),
        ("torch.einsum('ijk', f32(3, 4))", "do not fit"),
    ],
)
def test_refuses(source, cause):
    expect_refusal(source, cause)


@pytest.mark.parametrize(
    ("source", "shared"),
    list(itertools.product(MATMULS + LINEARS + PRIMITIVES, [(), (0,), (1,), (1, 2), (0, 2)])),
)
def test_batches(source, shared):
    expect_batching(source, shared=shared, requires_grad=True)


@pytest.mark.parametrize("shared", [(), (0,), (1, 2)])
def test_batches_under_autocast(shared):
    source = "F.linear(f32(2, 3, 4), f32(5, 4), f32(5))"
    expect_batching(source, shared=shared, requires_grad=True, autocast=True)


def test_axes_of_length_one_sway_an_outer_products_strides():
    expect_types("torch.einsum('da,abe->ebda', f32(2, 1, gaps=True), f32(1, 4, 1))")
