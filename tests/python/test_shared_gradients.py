"""Each parameter's `.grad` has memory of its own, though autograd shares a sum's gradient."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from modules import STOCK, assert_close, count_products, gradients, ops_of

OPTIONS = {"profit": "always", "strict": True}
SIBLINGS = range(6)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body
        self.a, self.b, self.c = (nn.ParameterList([*torch.randn(6, 8)]) for _ in range(3))
        self.u, self.v = (nn.ParameterList([*torch.randn(6, 8, 8)]) for _ in range(2))
        self.table = nn.Parameter(torch.randn(6, 8))

    def forward(self, x):
        return self.body(self, x)


def each(body):
    return lambda m, x: torch.stack([body(m, x, i).tanh() for i in SIBLINGS])


def cell(m, x, i):
    return F.linear(x[i], m.u[i], m.a[i]) + F.linear(x[i].sin(), m.v[i], m.b[i])


# Each body, and the shape of its input.
BODIES = {
    "add": (each(lambda m, x, i: m.a[i] + m.b[i]), [1]),
    "subtract and add": (each(lambda m, x, i: (m.a[i] - x) + (m.b[i] + m.c[i])), [8]),
    "rows of one parameter": (each(lambda m, x, i: m.table[i] + m.b[i]), [1]),
    "biases at a batch of one": (each(cell), [6, 1, 8]),
    "biases of vectors": (each(cell), [6, 8]),
    "biases of a shared vector": (each(lambda m, x, i: cell(m, [x] * 6, i)), [8]),
    "addcmul": (each(lambda m, x, i: m.a[i].addcmul(x, x) + m.b[i].addcmul(x, -x)), [8]),
    "products with one": (
        lambda m, x: ((m.a[0] * 1).view(2, 4) + (m.b[0] * 1).view(2, 4)).exp(),
        [1],
    ),
    "rejoined": (lambda m, x: (torch.cat(m.u[0].unbind()) + torch.cat(m.v[0].unbind())).exp(), [1]),
    "long sum": (lambda m, x: sum(m.a).tanh(), [1]),
    "returned sums": (lambda m, x: sum(m.a[i] + x.sin() for i in SIBLINGS), [8]),
}


def as_program(model, x):
    program = graphopt.optimize(graphopt.capture(model, (x,)), OPTIONS)
    return lambda _: program.to_fx()(*program.example_inputs)[0]


WAYS = {
    "keep": lambda model, x: graphopt.optimize_module(model, x, options=OPTIONS),
    "packed": lambda m, x: graphopt.optimize_module(m, x, weights="packed", options=OPTIONS),
    "backend": lambda model, x: torch.compile(model, backend="graphopt_eager", options=OPTIONS),
    "program": as_program,
}


@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BODIES)
def test_accumulating_and_clipping_give_eagers_gradients(name, way):
    body, shape = BODIES[name]
    model, x = Model(body), torch.randn(shape)
    ours = copy.deepcopy(model)
    tangent = torch.randn_like(model(x))
    for owner, call in ((ours, WAYS[way](ours, x)), (model, model)):
        given = tangent.clone()
        for _ in range(2):
            call(x).backward(given)
        nn.utils.clip_grad_norm_(owner.parameters(), 0.1)
        assert torch.equal(given, tangent)
    assert_close(gradients(ours), gradients(model))


@pytest.mark.parametrize(("rows", "copies"), [(1, 2), (3, 0)])
def test_a_gradient_is_copied_only_where_no_sum_over_rows_makes_a_new_one(rows, copies):
    x = torch.randn(6, rows, 8)
    ours = graphopt.optimize_module(Model(each(cell)), x, options=OPTIONS | STOCK)
    assert count_products(ours, x) <= 2
    assert ops_of(ours, x)["mul"] == copies
