"""In-place ops, filled buffers and sums of products, against eager PyTorch."""

import pytest
import torch

from compiling import ALWAYS, calls_left, compiled
from support import round_trip
from workloads.agreement import expect_agreement


def statement(x, y):
    h = x * 2
    h.add_(y).relu_()
    return h * 3, h.sum()


def through_a_view(x, y):
    return (x @ y.T).view(-1).sigmoid_() * 2


def seen_by_a_view(x, y):
    h = x * 2
    row = h[0]
    h += y
    return row * 1, h


def sliced_fill(x, y):
    out = torch.empty(4, 7)
    out[:, 4:], out[:, 3], out[:, :3] = x, 1.0 + y[0, 0], y[:1].double()
    return out.tanh()


def read_while_filled(x, y):
    out = torch.zeros(2, 4, 3)
    out[0] = x
    early = out.sum()
    out[1] = y
    return out * early


def partly_filled(x, y):
    out = torch.ones(3, 4, 3)
    out[0], out[2] = x, y
    return out.exp()


def clamped_without_grad(x, y):
    filled = torch.zeros(2, 4, 3)
    filled[0], filled[1] = x, x * 3
    h = filled * 2
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h * y


def copies_with_hidden_gradients(x, y):
    filled = torch.zeros(4, 3)
    filled[0] = x[0]
    p, q = filled * 2, filled * 3
    p[1:] += 1
    q[1:] += 1
    return p * y, q * y


def overwritten_copy(x, y):
    filled = torch.zeros(2, 4, 3)
    filled[0] = x
    out = filled.clone()
    out[0], out[1] = y, y * 2
    return out


def weighted(x, y):
    return (x[:, None, :, None] * y.T[None, None]).sum(2, keepdim=True) + 1


def crossed(x, y):
    rows = torch.cat([x, y]).unbind()
    return sum(rows[i] * rows[j].exp() for i in range(5) for j in range(i))


@pytest.mark.parametrize(
    ("function", "op", "count"),
    [
        (statement, "add_", 0),
        (through_a_view, "sigmoid_", 0),
        (seen_by_a_view, "iadd", 1),
        (sliced_fill, "cat", 1),
        (read_while_filled, "stack", 0),
        (partly_filled, "stack", 0),
        (clamped_without_grad, "clamp_", 1),
        (copies_with_hidden_gradients, "_foreach_copy_", 0),
        (overwritten_copy, "stack", 0),
        (weighted, "mm", 1),
        (crossed, "index_select", 2),
    ],
)
def test_program_is_rewritten_as_far_as_is_legal(function, op, count):
    def build():
        return function, tuple(torch.randn(4, 3, requires_grad=True) for _ in range(2))

    assert calls_left(*build(), ALWAYS).count(op) == count
    expect_agreement(build, compiled())
    expect_agreement(build, round_trip(ALWAYS))
