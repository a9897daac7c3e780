"""Higher-order ops keep their bodies as subgraphs, and run again."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import graphopt
from support import calls, exported, round_trip
from workloads.agreement import expect_agreement


class Tripled(torch.autograd.Function):
    """Its backward is not the derivative, so losing it shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0]


def conditional(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin() @ y, lambda y: y.cos(), (x,))


def checkpointed(x):
    return checkpoint(lambda y: (y @ y).tanh(), x, use_reentrant=False) * 2


def custom_gradient(x):
    return Tripled.apply(x.exp())


def checkpointed_under_autocast(x):
    def body(y):
        with torch.autocast("cpu", enabled=False):
            exact = y @ y
        return exact, y @ y.sin()

    with torch.autocast("cpu"):
        return checkpoint(body, x, use_reentrant=False)


@pytest.mark.parametrize("training", [False, True], ids=["pre_grad", "pair"])
@pytest.mark.parametrize(
    "function", [conditional, checkpointed, custom_gradient, checkpointed_under_autocast]
)
def test_optimized_program_agrees_with_eager(function, training):
    def build():
        return function, (torch.randn(3, 3, requires_grad=True),)

    expect_agreement(build, round_trip({"profit": "always"}, training=training))


def test_loaded_conditional_takes_either_branch(tmp_path):
    x = torch.rand(3, 3)
    graphopt.capture(conditional, (x,)).save(tmp_path / "cond.json")
    module = graphopt.load(tmp_path / "cond.json").to_fx()
    for value in (x, -x):
        torch.testing.assert_close(module(value)[0], conditional(value))


def test_subgraph_nodes_inherit_the_mode():
    with torch.no_grad():
        graph = exported(conditional, torch.rand(3, 3))
    inner = [node for subgraph in graph["subgraphs"].values() for node in calls(subgraph)]
    assert [node["mode"] for node in inner] == [{"grad": False}] * 3


@pytest.mark.parametrize("training", [False, True], ids=["pre_grad", "pair"])
def test_checkpoint_recomputes_with_the_same_dropout_mask(training):
    def function(x):
        return checkpoint(lambda y: F.dropout(y, 0.5).square(), x, use_reentrant=False)

    x = torch.ones(64, requires_grad=True)
    (y,) = graphopt.capture(function, (x,), training=training).to_fx()(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(gradient, 2 * y)
