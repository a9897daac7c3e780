"""Models and helpers for the tests of `optimize_module`."""

import collections
import copy
import itertools

import pytest
import torch
from torch import nn

import graphopt

STOCK = {"fuse_tiles": False}  # For tests that count the calls which batching leaves.
WEIGHTS = pytest.mark.parametrize("weights", ["keep", "packed"])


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


class Calling(nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def rows(count=5, dtype=torch.float32):
    return torch.randn(count, 8, dtype=dtype)


def bert():
    import transformers  # It takes seconds.

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**sizes, **dropouts, num_attention_heads=2)
    return transformers.BertForSequenceClassification(config)


def bert_batch(count=4, seed=0):
    ids = torch.randint(64, (count, 8), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids[:, 0] % 2}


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
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def side_by_side(tensors):
    pairs = itertools.pairwise(tensors)
    return all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairs)


def ops_of(function, *arguments):
    """How often a second call runs each op."""
    function(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return collections.Counter(event.name.removeprefix("aten::") for event in profile.events())


def is_packed(model):
    """Whether a model of `Heads` reads their weights where they lie."""
    x = rows(dtype=model.out.weight.dtype)
    is_joined = ops_of(model, x)["cat"] > 0
    return side_by_side(head.weight for head in model.heads) and not is_joined


def assert_close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got, want, rtol=10 * tolerance, atol=tolerance)


def assert_same_step(ours, model, *arguments, tolerance=1e-5):
    results = []
    for each in (ours, model):
        each.zero_grad()
        (result := each(*arguments)).square().sum().backward()
        results.append((result, gradients(each)))
    assert_close(*results, tolerance)
