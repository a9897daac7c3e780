"""What only an inference graph does: writing over spent products, and merging their views."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graphopt


class After(nn.Module):
    def __init__(self, rest):
        super().__init__()
        self.layer, self.rest = nn.Linear(8, 12), rest

    def forward(self, x, y):
        return self.rest(self.layer(x), y)


def heads(h):
    return h[:, 4:].reshape(5, 2, 4).permute(1, 0, 2)


# The rest of the model, the op of a shortcut, and whether it is taken.
CASES = {
    "spent": (lambda h, y: h.tanh(), "tanh_", True),
    "spent twice": (lambda h, y: (h * y).sigmoid(), "sigmoid_", True),
    "spent view": (lambda h, y: h.t().tanh() @ y, "tanh_", True),
    "read again": (lambda h, y: (h.tanh(), h), "tanh_", False),
    "second operand": (lambda h, y: y * h, "mul_", False),
    "broadcast": (lambda h, y: h * y.expand(2, 5, 12), "mul_", False),
    "promoted": (lambda h, y: h * y.double(), "mul_", False),
    "returned view": (lambda h, y: h.t().tanh(), "tanh_", False),
    "views": (lambda h, y: heads(h).exp(), "permute", False),
    "views of a turned product": (lambda h, y: (h.t_(), h[2:].t().exp())[1], "as_strided", False),
    "views with a copy": (lambda h, y: h.t().reshape(6, 10)[2:].exp(), "reshape", True),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_shortcut_is_taken_only_where_it_cannot_show(case):
    rest, op, is_called = CASES[case]
    model, inputs = After(rest), (torch.randn(5, 8), torch.randn(5, 12))
    ours = graphopt.optimize_module(model, inputs, options={"strict": True})
    ours(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = ours(*inputs)
    outermost = {event.name for event in profile.events() if event.cpu_parent is None}
    assert (f"aten::{op}" in outermost) == is_called
    assert_close(got, expected := model(*inputs), check_stride=True)
    if isinstance(got, torch.Tensor):
        assert got._is_view() == expected._is_view()


def test_a_repeated_call_is_told_from_every_other():
    model = After(lambda h, y: h + y.mul_(2).sum())
    ours = graphopt.optimize_module(model, (torch.randn(5, 8), torch.randn(5, 8)))
    others = [
        lambda x, y: (x, x),
        lambda x, y: (x[:3], y),
        lambda x, y: (x, y.double()),
        lambda x, y: (x.t().contiguous().t(), y),
        lambda x, y: (x.requires_grad_(), y),
    ]
    for other in others:
        with torch.no_grad():
            for _ in range(3):
                ours(torch.randn(5, 8), torch.randn(5, 8))
        for grad in (False, True):
            x, y = torch.randn(5, 8), torch.randn(5, 8)
            with torch.set_grad_enabled(grad):
                got, expected = (f(*other(x.clone(), y.clone())) for f in (ours, model))
            assert_close(got, expected)
            assert got.requires_grad == expected.requires_grad
