"""Results that get separate backwards, from one region."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from compiling import REGIONS
from modules import WEIGHTS, assert_close, gradients, optimized
from workloads.models import mlp


class Tasks(nn.Module):
    def __init__(self, trunk=None, entries=None):
        super().__init__()
        self.trunk = trunk or nn.Identity()
        self.entries = nn.ModuleList(entries or [nn.Identity() for _ in range(3)])
        self.heads = nn.ModuleList(nn.Sequential(mlp(8, 4, 1), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        x = self.trunk(x)
        return [head(entry(x)) for entry, head in zip(self.entries, self.heads, strict=True)]


def both(run, model=None, weights="keep"):
    model, x = model or Tasks(), torch.randn(5, 8)
    ours = optimized(model, x, weights=weights, options=REGIONS)
    assert_close(run(ours, x), run(model, x))
    return ours


def count_nodes(model):
    with torch.profiler.profile() as profile:
        model(torch.randn(5, 8))
    return sum(event.name == "Region" for event in profile.events())


@pytest.mark.smoke
@WEIGHTS
def test_heads_get_separate_backwards_and_one_that_is_left_out_gets_none(weights):
    def run(model, x):
        for result in model(x)[:2]:
            result.sum().backward()
        return gradients(model)

    assert count_nodes(both(run, weights=weights)) == 1


@pytest.mark.parametrize("trunk", [nn.Linear(8, 8), nn.BatchNorm1d(8)], ids=["inside", "before"])
def test_they_may_share_a_trunk(trunk):
    def run(model, x):
        first, _, last = model(x)
        last.sum().backward(retain_graph=True)
        first.sum().backward()
        return gradients(model)

    assert count_nodes(both(run, Tasks(trunk))) == 1


def test_heads_with_calls_of_their_own_before_the_region_stay_apart():
    def run(model, x):
        for result in model(x)[:2]:
            result.sum().backward()
        return gradients(model)

    assert count_nodes(both(run, Tasks(entries=[nn.BatchNorm1d(8) for _ in range(3)]))) == 3


def test_a_step_between_two_backwards_troubles_only_its_own_head():
    def run(model, x):
        first, second, third = model(x)
        first.sum().backward()
        with torch.no_grad():
            model.heads[0][0][2].weight.add_(1)
            model.heads[2][0][2].weight.add_(1)
        second.sum().backward()
        found = {name: g if g is None else g.clone() for name, g in gradients(model).items()}
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            third.sum().backward()
        return found

    both(run)


def test_a_write_to_one_result_or_a_second_backward_raises_for_that_head():
    def run(model, x):
        first, second, _ = model(x)
        first.detach().add_(1)
        second.sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            second.sum().backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            first.sum().backward()

    both(run)


def test_a_hook_on_a_head_that_is_left_out_is_not_called():
    def run(model, x):
        seen = []
        model(x)
        with model.heads[1][0][0].weight.register_hook(seen.append):
            model(x)[0].sum().backward()
        return seen, gradients(model)

    both(run)


def test_nor_is_one_that_runs_after_accumulation():
    def run(model, x):
        seen = []
        with model.heads[1][0][0].weight.register_post_accumulate_grad_hook(seen.append):
            model(x)[0].sum().backward()
        return len(seen)

    both(run)


@pytest.mark.smoke
@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_nor_is_one_on_its_accumulator(register):
    def run(model, x):
        seen = []
        node = torch.autograd.graph.get_gradient_edge(model.heads[1][0][0].weight).node
        with getattr(node, register)(lambda *gradients: seen.append(gradients[-1])):
            for head in (0, 1, 0):
                model(x)[head].sum().backward()
        return seen

    assert count_nodes(both(run)) == 1


def test_one_that_is_added_after_the_forward_is_refused():
    x = torch.randn(5, 8)
    model = optimized(Tasks(), x, options=REGIONS)
    results = model(x)
    model.heads[1][0][0].weight.register_hook(print)
    with pytest.raises(RuntimeError, match="got a hook after the forward"):
        results[0].sum().backward()


def test_a_hook_on_a_result_sees_only_its_own_backward():
    def run(model, x):
        results = model(x)
        for result in results:
            result.register_hook(lambda gradient: gradient * 2)
        for result in results:
            result.sum().backward()
        return gradients(model)

    assert count_nodes(both(run)) == 1


def test_a_result_may_be_written_to_or_dropped_before_its_backward():
    def run(model, x):
        losses = [result.mul_(2).sum() for result in model(x)]
        while losses:
            losses.pop().backward()
        return gradients(model)

    model = Tasks()
    for head in model.heads:
        head[1] = nn.Identity()
    assert count_nodes(both(run, model)) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_second_derivatives(reentrant):
    def run(model, x):
        x = x.clone().requires_grad_()
        checkpoint(lambda x: model(x)[1], x, use_reentrant=reentrant).sum().backward()
        (slope,) = torch.autograd.grad(model(x)[0].sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, gradients(model)

    both(run)


def test_the_last_backward_frees_what_was_saved():
    x = torch.randn(5, 8)
    results = optimized(Tasks(), x, weights="keep", options=REGIONS)(x)
    memory = weakref.ref(x.untyped_storage())
    del x
    for result in results:
        gc.collect()
        assert memory() is not None
        result.sum().backward()
    assert memory() is None


def test_a_loss_that_is_kept_holds_nothing_for_the_heads_that_were_dropped():
    x = torch.randn(5, 8)
    loss = optimized(Tasks(), x, weights="keep", options=REGIONS)(x)[0].sum()
    memory = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert memory() is not None
    loss.backward()
    assert memory() is None
