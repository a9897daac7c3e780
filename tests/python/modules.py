"""Models and helpers for the tests of `optimize_module`."""

import copy

import torch
from torch import nn

import graphopt


class Heads(nn.Module):
    def __init__(self, width=6, bias=True):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 4, bias=bias) for _ in range(width))
        self.out = nn.Linear(4 * width, 2)

    def features(self, x):
        return torch.cat([head(x).tanh() for head in self.heads], dim=1)

    def forward(self, x):
        return self.out(self.features(x))


class Tasks(Heads):
    def forward(self, x):
        return {f"task{i}": head(x).tanh() for i, head in enumerate(self.heads)}


def rows(count=5, dtype=torch.float32):
    return torch.randn(count, 8, dtype=dtype)


def optimized(model, inputs=None, *, weights="packed", options=None, **keywords):
    """An optimized copy, for which a call that would run eagerly is an error."""
    return graphopt.optimize_module(
        copy.deepcopy(model),
        (rows(),) if inputs is None else inputs,
        weights=weights,
        options={"strict": True, **(options or {})},
        **keywords,
    )


def count_products(function, *arguments):
    """The profiler leaves a call as it is, where a dispatch mode would get the model's own code."""
    function(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    products = {f"aten::{name}" for name in ("mm", "addmm", "bmm", "baddbmm")}
    return sum(
        event.name in products and not _within(event, products) for event in profile.events()
    )


def _within(event, names):
    return (parent := event.cpu_parent) is not None and (
        parent.name in names or _within(parent, names)
    )


def gradients(model):
    """By the original names."""
    return {name: _attribute(model, name).grad for name, _ in _original(model)}


def _original(model):
    return (model.unpack() if hasattr(model, "unpack") else model).named_parameters()


def _attribute(model, path):
    parent, _, name = path.rpartition(".")
    return getattr(model.get_submodule(parent), name)


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=10 * tolerance, atol=tolerance)


def assert_same_step(ours, model, *arguments, tolerance=1e-5):
    results = []
    for each in (ours, model):
        each.zero_grad()
        (result := each(*arguments)).square().sum().backward()
        results.append((result, gradients(each)))
    assert_close(*results, tolerance)
