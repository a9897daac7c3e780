"""One seed gives a module the same masks in every graph that is made of it."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphopt
from graphopt._live.editor import Editor
from graphopt._live.new_nodes import WouldGuardError
from support import round_trip

STRICT = {"strict": True}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Noise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.5)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 2)
    return F.dropout(x, 0.5)


LINKS = {
    "plain": lambda x: F.dropout(x.relu(), 0.5),
    "in place": lambda x: F.dropout(F.dropout(x, 0.5, inplace=True).relu_() + 1, 0.5),
    "transposed": lambda x: F.dropout(x.t(), 0.5).t(),
    "other draws": lambda x: F.dropout(x + torch.randn_like(x), 0.5),
    "function": lambda x: F.dropout(Reverse.apply(x), 0.5),
    "function that draws": Noise.apply,
    "hook": hooked,
}


class Heads(nn.Module):
    """A head's two rates make the order of the draws show, whichever way a kernel draws."""

    def __init__(self, link="plain", widths=(32,) * 6):
        super().__init__()
        self.link = LINKS[link]
        self.ups = nn.ModuleList(nn.Linear(16, width) for width in widths)
        self.downs = nn.ModuleList(nn.Linear(width, 4, bias=False) for width in widths)

    def forward(self, x):
        heads = zip(self.ups, self.downs, strict=True)
        return [F.dropout(down(self.link(up(x))), 0.25) for up, down in heads]


class Summed(Heads):
    def forward(self, x):
        return torch.stack(super().forward(x)).sum(0)


def compile_eagerly(model, _x=None, options=STRICT, **settings):
    return torch.compile(model, backend="graphopt_eager", options=options, **settings)


WAYS = {
    "compile": compile_eagerly,
    "keep": lambda model, x: graphopt.optimize_module(model, (x,), weights="keep"),
    "to_fx": lambda model, _: lambda x: round_trip({})(model, (x,))(x),
}


def seeded(run, x):
    run(x)  # Compiling may draw.
    torch.manual_seed(1)
    return [y.detach().clone() for y in run(x)], torch.rand(1)


def expect_same_masks_in_every_mode(model, wrap):
    x = torch.randn(8, 16)
    run = wrap(copy.deepcopy(model), x)
    expected = seeded(run, x)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(seeded(run, x), expected)
    frozen = wrap(copy.deepcopy(model).requires_grad_(False), x)
    torch.testing.assert_close(seeded(frozen, x.clone().requires_grad_()), expected)
    return expected[0], seeded(model, x)[0]


@pytest.mark.parametrize("way", WAYS)
def test_batched_masks_are_the_same_in_every_mode(way):
    ours, eagers = expect_same_masks_in_every_mode(Heads(widths=(32, 8, 32, 32, 24)), WAYS[way])
    assert not torch.allclose(ours[1], eagers[1]), "the dropouts were not batched"


@pytest.mark.parametrize("way", ["compile", "keep"])
@pytest.mark.parametrize("link", LINKS)
def test_what_differs_between_dynamos_graphs_changes_no_mask(link, way):
    expect_same_masks_in_every_mode(Summed(link), WAYS[way])


@pytest.mark.parametrize("weights", ["keep", "packed"])
def test_reentrant_checkpointing_differentiates_the_function_that_ran(weights):
    model, x = Summed(), torch.randn(8, 16, requires_grad=True)
    kept = graphopt.optimize_module(copy.deepcopy(model), (x,), weights="keep")
    fast = graphopt.optimize_module(model, (x,), weights=weights)
    results = []
    for run in (kept, lambda x: checkpoint(fast, x, use_reentrant=True)):
        torch.manual_seed(1)
        x.grad, y = None, run(x)
        y.square().sum().backward()
        results.append((y, x.grad))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_dynamic_graph_draws_as_a_static_one_on_both_sides_of_the_size_limit():
    model = Summed()
    inputs = [torch.randn(rows, 16) for rows in (32, 512, 4096, 3)]
    with torch.no_grad():
        static = [seeded(compile_eagerly(model, dynamic=False), x) for x in inputs]
        torch.compiler.reset()
        dynamic = [seeded(compile_eagerly(model, dynamic=True), x) for x in inputs]
    torch.testing.assert_close(dynamic, static, rtol=1e-4, atol=1e-4)


def test_an_input_that_was_written_gets_the_same_masks():
    run = compile_eagerly(lambda x: [F.dropout(x, p) for p in (0.5, 0.25) * 4])
    x = torch.randn(8, 16, requires_grad=True)
    written = (x * 1).relu_()
    torch.testing.assert_close(seeded(run, written), seeded(run, written.detach()))


def test_a_range_that_the_user_states_gets_no_guard():
    run, results = compile_eagerly(Summed()), []
    small, large = torch.randn(8, 16), torch.randn(4096, 16)
    for mode, first in ((torch.no_grad, small), (torch.enable_grad, large)):
        torch._dynamo.mark_dynamic(first, 0, min=2, max=8192)
        with mode():
            run(first)
            results.append(seeded(run, small))
    torch.testing.assert_close(*results)


def test_checkpointing_drops_a_stated_range_and_still_draws_the_same_masks():
    run, x = (
        compile_eagerly(lambda x: sum(F.dropout(x, 0.5) for _ in range(4))),
        torch.ones(4096, 16),
    )
    torch._dynamo.mark_dynamic(x.requires_grad_(), 0, min=2, max=8192)
    y = checkpoint(run, x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("is_warm", [False, True])
def test_checkpointing_refuses_a_graph_break_in_one_grad_mode(is_warm):
    def breaking(x):
        y = sum(F.dropout(x, 0.5) for _ in range(4))
        if torch.is_grad_enabled():
            torch._dynamo.graph_break()
        return y + sum(F.dropout(x, 0.5) for _ in range(4))

    run, x = compile_eagerly(breaking, options={}), torch.ones(4, 16, requires_grad=True)
    if is_warm:
        run(x).sum().backward()
    with pytest.raises(Exception, match="breaks in one grad mode only"):
        checkpoint(run, x, use_reentrant=True).sum().backward()


def test_checkpointed_modules_of_one_class_may_differ_in_their_dropouts():
    x = torch.randn(8, 16, requires_grad=True)
    for count in (6, 5):
        run = compile_eagerly(Summed(widths=(32,) * count), options={})
        results = []
        for call in (lambda x, run=run: checkpoint(run, x, use_reentrant=True), run):
            torch.manual_seed(1)
            x.grad = None
            call(x).sum().backward()
            results.append(x.grad)
        torch.testing.assert_close(*results)


def test_a_graph_that_refuses_its_edits_still_draws_the_same_masks():
    run, x = compile_eagerly(Summed()), torch.randn(8, 16)
    expected = seeded(run, x)
    stage, refusals = Editor.stage, [WouldGuardError("a rewrite would add a guard")]

    def refuse_once(editor):
        if refusals:
            raise refusals.pop()
        stage(editor)

    with mock.patch.object(Editor, "stage", refuse_once), torch.no_grad():
        torch.testing.assert_close(seeded(run, x), expected)
    assert not refusals


@pytest.mark.parametrize("link", ["plain", "transposed", "other draws"])
def test_switched_off_it_keeps_eagers_masks(link):
    model, x = Summed(link), torch.randn(8, 16)
    run = compile_eagerly(model, options=STRICT | {"batch_dropout": False, "profit": "always"})
    torch.testing.assert_close(seeded(run, x), seeded(model, x))


def test_returned_dropouts_of_one_tensor_have_one_draw_and_their_own_gradients():
    def pieces(x):
        return [F.dropout(piece, 0.25) for piece in x.split(600, 1)]

    x = torch.ones(4, 3000, requires_grad=True)
    program = graphopt.optimize(graphopt.capture(pieces, (x,)), {"until": "pre_grad"})
    assert str(program).count("aten.dropout") == 1
    ys = program.to_fx()(x)
    (gradient,) = torch.autograd.grad(ys[1].sum(), x)
    assert torch.equal(gradient[:, 600:1200], ys[1]) and gradient.sum() == pytest.approx(
        ys[1].sum().item()
    )
    assert not torch.equal(ys[0], ys[1])
    assert torch.cat(ys).unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.cat(ys).mean().item() == pytest.approx(1, abs=0.03)
