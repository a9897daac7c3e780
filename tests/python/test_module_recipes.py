"""Everyday training code ends with the same tensors, whether or not the model is optimized."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import graphopt
from modules import WEIGHTS, Tasks, assert_close, gradients

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))
RECIPES = {}


def recipe(function):
    """Takes a function that prepares a model, and returns tensors."""
    RECIPES[function.__name__] = function
    return function


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
            for _ in range(4)
        )

    def forward(self, x):
        hidden = self.stem(x).relu()
        return torch.cat([expert(hidden) for expert in self.experts], dim=1)


def loss(model):
    return (model(X) - X[:, :1]).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.9, weight_decay=0.05)


def train(model, optimizer=None, before_step=lambda: None, loss=loss):
    optimizer = optimizer or sgd(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        loss(model).backward()
        before_step()
        optimizer.step()
    return model.state_dict()


@recipe
def optimizer_built_before(prepare):
    optimizer = sgd((model := Experts()).parameters())
    train(model, optimizer)
    return train(prepare(model), optimizer)


@recipe
def groups_by_rank_type_and_name(prepare):
    model, groups = prepare(Experts()), {}
    for name, parameter in model.named_parameters():
        is_norm = type(model.get_submodule(name.rpartition(".")[0])) is nn.LayerNorm
        key = parameter.ndim, is_norm, name.startswith(("experts.0", "experts.1"))
        groups.setdefault(key, []).append(parameter)
    lists = enumerate(groups.values(), start=1)
    return train(model, sgd([{"params": each, "lr": 0.01 * i} for i, each in lists]))


@recipe
def freezing_one_layer_and_thawing_it(prepare):
    model = prepare(Experts())
    optimizer = sgd(model.parameters())
    for is_trained in (True, False, True):
        model.experts[1][0].requires_grad_(is_trained)
        train(model, optimizer)
    return model.state_dict()


@recipe
def initializing_by_rank(prepare):
    model = prepare(Experts())
    torch.manual_seed(2)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
    return train(model)


@recipe
def clipping_each_parameter(prepare):
    model = prepare(Experts())
    return train(
        model, None, lambda: [nn.utils.clip_grad_norm_(p, 0.02) for p in model.parameters()]
    )


@recipe
def dropping_and_replacing_gradients(prepare):
    model = prepare(Experts())

    def edit():
        model.experts[0][0].weight.grad = None
        model.experts[2][3].bias.grad = model.experts[2][3].bias.grad * 3

    return train(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4), edit)


@recipe
def updating_by_hand(prepare):
    model = prepare(Experts())
    for _ in range(3):
        each = torch.autograd.grad(loss(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), each, strict=True):
            parameter.data = parameter.data - 0.1 * gradient
    return model.state_dict()


@recipe
def averaging_weights(prepare):
    model = prepare(Experts())
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    train(model, None, lambda: average.update_parameters(model))
    return average.state_dict(), average(X)


@recipe
def swapping_other_weights_in_and_out(prepare):
    model, other = prepare(Experts()), Experts()
    optimizer, results = sgd(model.parameters()), []
    for _ in range(2):
        train(model, optimizer)
        for _ in range(2):
            for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
                ours.data, theirs.data = theirs.data, ours.data
            results.append(model(X).detach())
    return results, other.state_dict()


@recipe
def backward_into_some_parameters(prepare):
    model = prepare(Experts())
    loss(model).backward(inputs=list(model.experts[1].parameters()))
    return gradients(model)


@recipe
def keeping_each_steps_gradients(prepare):
    model, kept = prepare(Experts()), []
    train(model, None, lambda: kept.append(gradients(model)))
    return kept


@recipe
def accumulating_over_two_calls_and_two_backwards(prepare):
    model = prepare(Experts())
    for _ in range(2):
        (loss(model) + model(X[:3]).sum()).backward()
    return gradients(model)


@recipe
def penalizing_the_gradient(prepare):
    def penalized(model):
        each = torch.autograd.grad(value := loss(model), model.parameters(), create_graph=True)
        return value + sum(gradient.square().sum() for gradient in each)

    return train(prepare(Experts()), loss=penalized)


@recipe
def hooks_on_parameters(prepare):
    model, seen = prepare(Experts()), []
    loss(model).backward()
    model.experts[1][0].weight.register_hook(lambda gradient: gradient * 2)
    model.experts[2][0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad + 0))
    return train(model), seen


@recipe
def stepping_in_the_backward(prepare):
    model = prepare(Experts())
    optimizers = {parameter: sgd([parameter]) for parameter in model.parameters()}
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    for _ in range(3):
        loss(model).backward()
    return model.state_dict()


@recipe
def leaving_a_diverged_head_out(prepare):
    model = prepare(nn.Sequential(nn.Linear(8, 8), Tasks()))
    model[1].heads[5].weight.data[0, 0] = torch.nan
    train(model, loss=lambda m: sum(y.sum() for y in m(X).values() if y.isfinite().all()))
    return gradients(model)


@recipe
def a_backward_for_each_head(prepare):
    model = prepare(Tasks())
    for result in model(X).values():
        result.sum().backward()
    return gradients(model)


@recipe
def pruning(prepare):
    model = prepare(Experts())
    prune.l1_unstructured(model.experts[0][0], "weight", 0.5)
    train(model)
    prune.remove(model.experts[0][0], "weight")
    return train(model)


@recipe
def parametrizing(prepare):
    model = prepare(Experts())
    parametrizations.weight_norm(model.experts[0][0])
    parametrizations.spectral_norm(model.experts[1][3])
    return train(model)


@recipe
def replacing_a_head(prepare):
    model = prepare(Experts())
    train(model)
    model.experts[2][3] = nn.Linear(8, 5)
    return train(model)


@recipe
def sharing_an_encoder(prepare):
    encoder = Experts()
    first, second, third = (nn.Sequential(encoder, nn.Linear(8, n)) for n in (1, 2, 3))
    return [copy.deepcopy(train(m)) for m in (prepare(first), prepare(second), third, first)]


@recipe
def training_a_copy_of_a_submodule(prepare):
    model = prepare(Experts())
    return train(copy.deepcopy(model.experts[0])), model.state_dict()


@recipe
def calling_with_other_parameters(prepare):
    model = prepare(Experts())
    adapted = {name: parameter * 2 for name, parameter in model.named_parameters()}
    others = dict(Experts().named_parameters())
    for parameters in (adapted, others, {}):
        torch.func.functional_call(model, parameters, X).square().sum().backward()
    return gradients(model), [parameter.grad for parameter in others.values()]


@recipe
def checkpointing(prepare):
    def recomputed(model):
        x = X.clone().requires_grad_()
        return sum(checkpoint(model, x, use_reentrant=way).square().mean() for way in (True, False))

    return train(prepare(Experts()), loss=recomputed)


@recipe
def a_closure_that_runs_several_times(prepare):
    model = prepare(Experts())
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    optimizer.step(closure)
    return model.state_dict()


@WEIGHTS
@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_ends_as_it_does_with_the_original(name, weights):
    def optimize(model):
        return graphopt.optimize_module(model, X, weights=weights, options={"strict": True})

    results = []
    for prepare in (optimize, lambda model: model):
        torch.manual_seed(0)
        results.append(RECIPES[name](prepare))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5, equal_nan=True)


@WEIGHTS
def test_autocast_gives_each_parameter_a_gradient_of_its_own_dtype(weights):
    model = Experts()
    ours = graphopt.optimize_module(copy.deepcopy(model), X, weights=weights)
    for each in (ours, model):
        with torch.autocast("cpu"):
            value = loss(each)
        value.backward()
    assert_close(gradients(ours), gradients(model), 5e-3)
