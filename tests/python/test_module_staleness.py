"""Changes between two calls, and within one, that an optimized module could miss."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphopt


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        self.active = {"a"}

    def forward(self, x):
        y = torch.stack([nn.functional.linear(x, head.weight * 2) for head in self.heads])
        return y + 1 if "a" in self.active else y


@pytest.mark.parametrize("is_taken_first", [True, False])
@torch.no_grad()
def test_a_write_through_a_state_dict_reaches_folded_weights(is_taken_first):
    x = torch.randn(3, 4)
    model = graphopt.optimize_module(Scaled(), (x,), weights="packed")
    assert "heads.0.weight" in model.packed_slices()
    state = model.state_dict() if is_taken_first else None
    for _ in range(3):
        model(x)
    (state or model.state_dict())["heads.0.weight"].mul_(2)
    assert_close(model(x), model.unpack()(x))


def test_a_set_of_the_same_size_is_noticed():
    x = torch.randn(3, 4)
    model = graphopt.optimize_module(Scaled(), (x,))
    before = model(x)
    model.active.symmetric_difference_update({"a", "b"})
    assert_close(model(x), before - 1)


def test_layers_that_change_places_are_noticed():
    x = torch.randn(3, 4)
    model = graphopt.optimize_module(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), (x,))
    model(x)
    model._modules["0"] = model._modules.pop("0")
    assert_close(model(x), model.unpack()(x))


def test_a_model_that_has_run_can_be_collected():
    x = torch.randn(3, 4)
    model = graphopt.optimize_module(Scaled(), (x,), weights="packed")
    model(x)
    head = weakref.ref(model.heads[0])
    del model
    gc.collect()
    assert head() is None


def test_a_relu_under_no_grad_stops_its_products_gradient():
    class Gate(nn.Linear):
        def forward(self, x):
            product = torch.mm(x, self.weight)
            with torch.no_grad():
                gate = product.relu()
            return gate * 2

    x = torch.randn(3, 4)
    assert not graphopt.optimize_module(Gate(4, 4), (x,))(x).requires_grad
