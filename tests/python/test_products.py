"""Products whose cheap form must be kept: a batch that folds, and a cat that is never made."""

import pytest
import torch
import torch.nn.functional as F

import graphopt
from compiling import ALWAYS, compiled, watching
from support import round_trip
from workloads.agreement import expect_agreement

aten = torch.ops.aten
TRAINING = ALWAYS | {"training": True}
FOLDING = [
    ((32, 32), (64, 32, 1)),
    ((24, 32), (8, 8, 32, 2)),
    ((64, 1, 32), (32, 32)),
    ((8, 8, 2, 32), (32, 24)),
    ((32,), (16, 32, 3)),
    ((16, 3, 32), (32,)),
]


def largest_allocation(run, inputs):
    with torch.profiler.profile(profile_memory=True) as profile:
        run(*inputs).sum().backward()
    return max(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("shared", [None, 0, 1])
@pytest.mark.parametrize("shapes", FOLDING, ids=str)
def test_batched_matmuls_fold_as_each_did(shapes, shared):
    def products(*factors):
        pairs = [[factors[(0 if shared == i else 2 * k) + i] for i in range(2)] for k in range(4)]
        return torch.stack([a @ b for a, b in pairs])

    def build():
        return products, tuple(torch.randn(s, requires_grad=True) for s in shapes * 4)

    _, inputs = build()
    options = ALWAYS | {"until": "pre_grad"}
    program = graphopt.optimize(graphopt.capture(products, inputs), options)
    assert str(program).count("aten.matmul") == 1
    module = program.to_fx()
    ours = largest_allocation(lambda *xs: module(*xs)[0], inputs)
    assert ours <= 4 * largest_allocation(products, inputs)
    expect_agreement(build, lambda *_: lambda *xs: module(*xs)[0])


@pytest.mark.parametrize(
    "shapes",
    [*FOLDING[:2], ((1, 24, 32), (64, 32, 2)), ((64, 2, 32), (1, 32, 24))],
    ids=str,
)
def test_a_training_program_makes_one_gradient_of_a_shared_matrix(shapes):
    def build():
        return (lambda a, b: a @ b), tuple(torch.randn(s, requires_grad=True) for s in shapes)

    program = graphopt.optimize(graphopt.capture(*build()), {"training": True})
    assert "expand" not in str(program)
    expect_agreement(build, round_trip({"training": True}))


def linear_of_cat(a, b, weight, bias):
    return F.linear(torch.cat([a, b], -1), weight, bias)


def product_with_cat(a, b, weight, bias):
    return torch.cat([a.tanh(), b[..., :20], b[..., 20:].sin()], -1) @ weight.t() + bias


def cat_operands(rows):
    shapes = ((*rows, 64), (*rows, 48), (2, 112), (2,))
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


@pytest.mark.parametrize("rows", [(16,), (4, 5)], ids=str)
@pytest.mark.parametrize("function", [linear_of_cat, product_with_cat])
def test_a_cat_that_the_backward_needs_is_saved_in_pieces(function, rows):
    with watching() as seen:
        expect_agreement(lambda: (function, cat_operands(rows)), compiled())
    assert seen[-1].stage == "pair" and aten.cat.default not in seen[-1].after
    expect_agreement(lambda: (function, cat_operands(rows)), round_trip(TRAINING))


def test_the_caller_may_refill_the_pieces_of_a_saved_cat():
    gradients = []
    for run in (linear_of_cat, compiled()(linear_of_cat)):
        torch.manual_seed(0)
        a, b, weight, bias = cat_operands((16,))
        y = run(a, b, weight, bias)
        a.detach().numpy().fill(0)
        gradients.append(torch.autograd.grad(y.square().sum(), weight))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("is_callers", [True, False])
def test_a_saved_cat_is_decomposed_by_default_unless_its_pieces_need_copies(is_callers):
    def function(a, b, weight):
        return F.linear(torch.cat([a, b] if is_callers else [a.tanh(), b.sin()], -1), weight)

    inputs = (torch.randn(2048, 128), torch.randn(2048, 128), torch.randn(2, 256).requires_grad_())
    with watching() as seen:
        compiled(options={"strict": True, "fuse_tiles": False})(function)(*inputs)
    assert (aten.cat.default in seen[-1].after) == is_callers
