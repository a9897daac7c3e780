"""A step that breaks into several graphs keeps to its budget as a whole, or is refused."""

import functools
import logging
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from budgets import Language, expect_like, peak_of, planned, tokens


def after_break(block, x):
    torch._dynamo.graph_break()
    return block(x)


@pytest.mark.parametrize("backend", ["graphopt_eager", "graphopt"])
def test_with_graph_breaks_the_sum_holds_or_is_refused(backend):
    model, x = Language(8, around=after_break), tokens()
    for _ in range(1 + (backend == "graphopt")):  # The second could come from Inductor's cache.
        with (
            pytest.warns(UserWarning, match="graph break"),
            pytest.raises(ValueError, match=r"the sum over the \d+ graphs") as error,
        ):
            planned(model, "1MB", backend)(x).backward()
    assert all(weight.grad is None for weight in model.parameters())
    least = float(re.search(r"can is (\S+)MB", str(error.value))[1]) * 1e6
    with pytest.warns(UserWarning, match="graph break"):
        call = planned(model, round(least), backend)
        peak = peak_of(call, model, x)
    assert 0.75 * least < peak <= min(1.05 * least, 0.7 * peak_of(model, model, x))
    expect_like(call, model, model, x)


@pytest.mark.filterwarnings("ignore:.*graph break")
def test_what_runs_eagerly_between_graphs_counts():
    @torch.compiler.disable
    def widen(x):
        return x.repeat(1, 100).sin()[:, :8].clone()

    def loss(x):
        return model(widen(model(x).tanh())).tanh().sum()

    model, x = nn.Linear(8, 8), torch.randn(1000, 8)
    with pytest.raises(ValueError, match=r"memory_budget 0\.5 cannot be met"):
        planned(loss, 0.5)(x).backward()
    with pytest.raises(ValueError, match="memory_budget 8MB cannot be met"):
        planned(loss, "8MB")(x).backward()
    assert 8e6 < peak_of(planned(loss, "14MB"), model, x) <= 14e6


@pytest.mark.filterwarnings("ignore:.*graph break")
def test_what_runs_eagerly_before_the_first_graph_counts():
    def loss(x):
        return model(widen(x)).tanh().sum()

    model, x = nn.Linear(8, 8), torch.randn(1000, 8)
    widen = torch.compiler.disable(lambda x: model(x).repeat(1, 100).sin()[:, :8].clone())
    with pytest.raises(ValueError, match="memory_budget 2MB cannot be met"):
        planned(loss, "2MB")(x).backward()


@pytest.mark.filterwarnings("ignore:graphopt cannot capture")
def test_the_parts_of_a_module_are_added_up_with_its_eager_loss():
    model, x = Language(4, around=after_break), tokens()
    with pytest.raises(ValueError, match="the sum over the 4 graphs") as error:
        graphopt.optimize_module(model, x, options={"memory_budget": "6MB"})(x)
    least = re.search(r"can is (\S+)MB", str(error.value))[1]
    optimized = graphopt.optimize_module(model, x, options={"memory_budget": f"{least}MB"})
    assert 0.75 * float(least) < peak_of(optimized, model, x) / 1e6 <= 1.05 * float(least)
    expect_like(optimized, model, model, x)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="a backend cannot yet prepare Dynamo")
def test_a_one_time_message_breaks_no_graph_and_is_still_logged(monkeypatch):
    def loss(x):
        logits = model(x)
        log.warning_once("assuming a loss")
        return F.cross_entropy(logits, torch.arange(len(x)))

    said, log = [], logging.getLogger("library")
    once = functools.cache(lambda _, message: said.append(message))
    monkeypatch.setattr(logging.Logger, "warning_once", once, raising=False)
    model, x = nn.Linear(8, 1000), torch.randn(1000, 8)
    assert peak_of(planned(loss, "2MB"), model, x) <= 1.05 * 2e6
    assert said == ["assuming a loss"]


def test_one_graph_is_not_taken_for_several():
    model = Language(layers=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphopt")
        planned(lambda ids: model(ids), 0.9)(tokens())
        with torch.no_grad():
            planned(model, "1kB")(tokens())
