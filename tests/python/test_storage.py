"""Rewrites keep where a tensor lies for those who can tell: custom ops, and autograd's caller."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from compiling import ALWAYS, compiled
from support import round_trip
from workloads.agreement import expect_agreement


@torch.library.custom_op("storage_tests::from_start", mutates_args=())
def from_start(x: torch.Tensor) -> torch.Tensor:
    """Doubles what lies at the start of the storage, which is right for a fresh tensor."""
    return x.as_strided(x.shape, x.stride(), 0) * 2


from_start.register_fake(torch.empty_like)
from_start.register_autograd(lambda _, gradient: from_start(gradient))

WAYS = {"compiled": compiled(), "captured": round_trip(ALWAYS)}


def linears(xs, w):
    return [F.linear(x, v) for x, v in zip(xs, w.unbind(), strict=True)]


OFFSETS = {
    "clone": lambda x, w: from_start(x.sin()[1:].clone()),
    "views of a clone": lambda x, w: from_start(x[1:].clone().flatten()[None].detach()),
    "neutral factor": lambda x, w: from_start(x[1:] * 1),
    "copying cast": lambda x, w: from_start(x[1:].to(torch.float32, copy=True)),
    "rejoined pieces": lambda x, w: from_start(torch.cat([x[1:2], x[2:]])),
    "cut of a join": lambda x, w: from_start(torch.cat([x[1:], x * 2]).split([3, 4])[1]),
    "siblings": lambda x, w: sum(map(from_start, linears(x.unbind(), w))),
    "views of siblings": lambda x, w: sum(from_start(y[None]) for y in linears(x.unbind(), w)),
    "sibling views": lambda x, w: sum(from_start(y.tanh()[1:]) for y in x.unbind()),
    "another dtype": lambda x, w: torch.view_copy(x.detach().flatten()[1:5].clone(), torch.int64),
    "complex": lambda x, w: torch.view_as_complex(x.flatten()[1:7].clone().view(3, 2)).abs(),
    "gradients": lambda x, w: sum(linears([from_start(y.tanh()) + 1 for y in w.clone()], w)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OFFSETS)
def test_an_op_without_rules_sees_eagers_offsets(name, way):
    def build():
        inputs = torch.randn(4, 3), torch.randn(4, 3, 3, requires_grad=True)
        return OFFSETS[name], inputs

    expect_agreement(build, WAYS[way], gradients=name == "gradients")


def test_inductor_keeps_the_copy_before_a_custom_op():
    def build():
        return OFFSETS["siblings"], (torch.randn(4, 3), torch.randn(4, 3, 3))

    expect_agreement(build, compiled("graphopt"), gradients=False)


def halves(x):
    return x.split(x.shape[1] // 2, 1)


def repeated(x, w):
    returned, saved = x.exp(), x.exp()
    return saved @ w, returned


def copy_of_a_result(x, w):
    y = x + 1
    return y.clone() @ w, y


SAVES = {
    "rejoined pieces": lambda x, w: (torch.cat(halves(x), 1) @ w,),
    "restacked rows": lambda x, w: (torch.stack(x.unbind()) * w[0],),
    "clone": lambda x, w: (x.clone().clone()[1:] @ w,),
    "neutral factor": lambda x, w: ((x * 1) @ w,),
    "contiguous and back": lambda x, w: (x.t().contiguous().t() @ w,),
    "copying reshape": lambda x, w: (x.t().reshape(-1).view(8, 4).t() @ w,),
    "cut of a join": lambda x, w: (torch.cat([x, x + 1])[:4] @ w,),
    "decomposed cat": lambda x, w: (F.linear(torch.cat([x, x + 1], 1), w[:2].view(1, 16)),),
    "siblings on copies": lambda x, w: (sum(linears([r.clone() for r in x], w.view(4, 2, 8))),),
    "filled buffer": lambda x, w: (filled(x) @ w,),
    "write to a copy": lambda x, w: (x.clone().mul_(w[0]),),
    "folded batch": lambda x, w: (w[:3, :2] @ x.view(2, 2, 8),),
    "folded siblings": lambda x, w: (
        sum(map(torch.matmul, w[:4, :2].split(2), x.view(2, 2, 2, 4).unbind())),
    ),
    "attention siblings": lambda x, w: (
        sum(map(F.scaled_dot_product_attention, w.split(4), x.split(2), (x * 2).split(2))),
    ),
    "repeated call": repeated,
    "copy of a result": copy_of_a_result,
}


def filled(x):
    out = torch.empty(4, 8)
    out[:2], out[2:] = x[:2], x[2:]
    return out


SAVING_WAYS = WAYS | {
    "our pair": round_trip(ALWAYS | {"training": True}),
    "PyTorch's pair": round_trip(ALWAYS, training=True),
}


def expect_refilling_to_do_no_harm(function, rewrite):
    gradients = []
    for way in (lambda function, _: function, rewrite):
        torch.manual_seed(0)
        x, w = torch.randn(4, 8), torch.randn(8, 8, requires_grad=True)
        y, *others = way(function, (x, w))(x, w)
        for tensor in (x, *others):
            tensor.numpy().fill(7)
        gradients.append(torch.autograd.grad(y.sin().sum(), w))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", SAVING_WAYS)
@pytest.mark.parametrize("name", SAVES)
def test_the_caller_may_refill_what_eager_does_not_save(name, way):
    expect_refilling_to_do_no_harm(SAVES[name], SAVING_WAYS[way])


@pytest.mark.parametrize("name", ["rejoined pieces", "clone"])
def test_the_caller_may_refill_it_under_inductor(name):
    expect_refilling_to_do_no_harm(SAVES[name], compiled("graphopt"))


class Norms(nn.ModuleList):
    def forward(self, x):
        return sum(norm(piece) for norm, piece in zip(self, x.split(4, 1), strict=True))


@pytest.mark.parametrize("training", [False, True])
def test_running_statistics_keep_their_versions(training):
    model, x = Norms(nn.BatchNorm1d(4) for _ in range(3)), torch.randn(6, 12)
    twin = copy.deepcopy(model)
    program = graphopt.optimize(graphopt.capture(model, (x,)), ALWAYS | {"training": training})
    assert str(program).count("batch_norm_legit_functional.default(") == 1
    earlier = model(x)
    program.to_fx()(*program.example_inputs)
    earlier.sum().backward()
    twin(x), twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
