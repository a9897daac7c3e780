"""Embedding lookups inside regions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compiling import BACKENDS, REGIONS, compiled
from modules import WEIGHTS, Calling, assert_close, assert_same_step, ops_of, optimized
from workloads.agreement import expect_agreement
from workloads.idioms import IDIOMS

LOOKUPS = {
    "columns": lambda ids, t, u: F.embedding(ids[:, 0], t) * F.embedding(ids[:, 2], u),
    "all at once": lambda ids, t, u: F.embedding(ids, t).sum(1) @ u.T,
    "one table twice": lambda ids, t, u: F.embedding(ids[:, :2], t) + F.embedding(ids[:, 1:], t),
    "padding": lambda ids, t, u: F.embedding(ids, t, padding_idx=-2).tanh() * u[0],
    "tied to a linear": lambda ids, t, u: F.linear(F.embedding(ids[:, 1], t), t),
    "rows last": lambda ids, t, u: F.embedding(ids.T, t).sum(0).tanh(),
    "transposed table": lambda ids, t, u: F.embedding(ids, u.T).tanh(),
}


def fused(function, ids, dtype=torch.float32):
    model = Calling(function, torch.randn(5, 6, dtype=dtype), torch.randn(7, 6, dtype=dtype))
    return optimized(model, ids, weights="keep", options=REGIONS), model


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_agree_with_eager(name, index_dtype):
    ids = torch.randint(5, (37, 3), dtype=index_dtype)
    ours, model = fused(LOOKUPS[name], ids)
    assert_same_step(ours, model, ids, tolerance=1e-4)
    assert "embedding" not in ops_of(ours, ids)


def test_a_bfloat16_table_and_a_second_derivative():
    ids = torch.randint(5, (9, 3))
    assert_same_step(*fused(LOOKUPS["columns"], ids, torch.bfloat16), ids, tolerance=2e-2)
    found = []
    for each in fused(LOOKUPS["all at once"], ids):
        (slope,) = torch.autograd.grad(each(ids).tanh().sum(), each.weights[0], create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), each.weights[1]))
    assert_close(*found, 1e-4)


@pytest.mark.parametrize("bad", [-1, 5, 2**24 + 1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("trains", [False, True])
def test_an_index_out_of_range_raises_as_in_eager(bad, trains):
    ids = torch.randint(5, (40, 3))
    with torch.set_grad_enabled(trains):
        models = fused(LOOKUPS["columns"], ids)
        ids[39, 0] = bad
        for each in models:
            with pytest.raises(IndexError, match="index out of range in self"):
                each(ids)


def test_arithmetic_on_integers_stays_exact():
    def masked(ids, t, u):
        return (F.embedding(ids[:, 0], t) * (ids[:, 1:2] == 2**24)).tanh()

    ids = torch.tensor([[1, 2**24, 0], [2, 2**24 + 1, 0]])
    assert_same_step(*fused(masked, ids), ids)


@WEIGHTS
def test_sparse_gradients_stay_sparse(weights):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 4), nn.Tanh())
    ours = optimized(model, ids := torch.randint(5, (9,)), weights=weights, options=REGIONS)
    assert_same_step(ours, model, ids)
    assert ours[0].weight.grad.is_sparse


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_backends_run_them(backend):
    expect_agreement(IDIOMS["fields"], compiled(backend, REGIONS))
