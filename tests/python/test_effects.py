"""The effects that the exporter declares on calls."""

import pytest
import torch
import torch.nn.functional as F

from support import exported

aten = torch.ops.aten
PURE, BARRIER = {}, None
ALIASES_X = {"aliases": ["x"]}
IN_PLACE = {"writes": ["x"], "aliases": ["x"]}


@torch.library.custom_op("graphopt_test::accumulate", mutates_args=["total"])
def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
    total.add_(x)


@torch.compiler.allow_in_graph
def arbitrary_python(x):
    return x + 1


def assign(x, y):
    x[0] = y[1, 1]


CASES = {
    "pure": (lambda x, y: torch.atan2(x, y), PURE),
    "composite": (lambda x, y: F.cosine_similarity(x, y), PURE),
    "overload": (lambda x, y: aten.hypot.default(x, y), PURE),
    "literal": (lambda x, y: torch.tensor([1.0, 2.0]), PURE),
    "view": (lambda x, y: x.diagonal(), ALIASES_X),
    "view_of_both": (lambda x, y: torch.broadcast_tensors(x, y), {"aliases": ["x", "y"]}),
    "reshape_that_copies_here": (lambda x, y: y.flatten(), {"aliases": ["y"]}),
    "contiguous_that_copies_here": (lambda x, y: y.contiguous(), {"aliases": ["y"]}),
    "contiguous_that_does_nothing": (lambda x, y: x.contiguous(), ALIASES_X),
    "einsum_that_only_permutes": (lambda x, y: torch.einsum("ij->ji", x), ALIASES_X),
    "undeclared_view": (lambda x, y: aten._unsafe_view.default(x, [16]), ALIASES_X),
    "in_place_method": (lambda x, y: x.hypot_(y), IN_PLACE),
    "in_place_argument": (lambda x, y: F.elu(x, inplace=True), IN_PLACE),
    "out_argument": (lambda x, y: torch.erf(y, out=x), IN_PLACE),
    "setitem": (assign, {"writes": ["x"]}),
    "custom_op": (lambda x, y: accumulate(y, x), {"writes": ["x"]}),
    "random": (lambda x, y: torch.rand_like(x), {"random": True}),
    "random_overload": (lambda x, y: aten.bernoulli.default(x), {"random": True}),
    "dropout_on": (lambda x, y: F.alpha_dropout(x, 0.5, True), {"random": True}),
    "dropout_off": (lambda x, y: F.alpha_dropout(x, 0.5, False), ALIASES_X),
    "raises_on_bad_data": (lambda x, y: torch.linalg.inv(x), {"ordered": True}),
    "metadata_in_place": (lambda x, y: x.sin().t_(), BARRIER),
    "metadata_in_place_overload": (lambda x, y: aten.unsqueeze_.default(x.sin(), 0), BARRIER),
    "detach_in_place": (lambda x, y: x.sin().detach_(), BARRIER),
    "sees_addresses": (lambda x, y: x.as_strided((2,), (1,), 3), BARRIER),
    "arbitrary_python": (lambda x, y: arbitrary_python(x), BARRIER),
}


def last_effects(function, *inputs, **options):
    document = exported(function, *inputs, **options)
    nodes = [node for node in document["nodes"] if node["op"].startswith("call_")]
    return [node for node in nodes if node["target"] != "operator.getitem"][-1].get("effects")


@pytest.mark.parametrize("name", CASES)
def test_declared_effects(name):
    function, expected = CASES[name]
    assert last_effects(function, torch.rand(4, 4), torch.rand(4, 4).t()) == expected


def test_calls_that_differ_only_in_an_operands_shape_have_their_own_effects():
    def reduce(x):
        return x.sum_to_size(4, 4)

    assert last_effects(reduce, torch.rand(4, 4)) == ALIASES_X
    assert last_effects(reduce, torch.rand(2, 4, 4)) == PURE


@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x, mean, var, on: F.batch_norm(x, mean, var, training=on),
        lambda x, mean, var, on: F.instance_norm(x, mean, var, use_input_stats=on),
        lambda x, mean, var, on: aten.native_batch_norm.default(
            x, None, None, mean, var, on, 0.1, 1e-5
        ),
    ],
    ids=["batch_norm", "instance_norm", "native_batch_norm"],
)
def test_norms_write_their_statistics(norm, updates):
    effects = last_effects(norm, torch.randn(2, 3, 4), torch.zeros(3), torch.ones(3), updates)
    assert effects == ({"writes": ["mean", "var"]} if updates else PURE)


def test_embedding_with_max_norm_writes_its_table():
    def look_up(ids, table):
        return F.embedding(ids, table, max_norm=1.0)

    assert last_effects(look_up, torch.tensor([1]), torch.randn(3, 2)) == {"writes": ["table"]}


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_is_random_only_with_dropout(dropout):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    assert last_effects(attend, torch.randn(1, 2, 4, 8)) == ({"random": True} if dropout else PURE)


def test_collectives_are_ordered():
    def reduce(x):
        return torch.ops._c10d_functional.all_reduce.default(x, "sum", "0")

    assert last_effects(reduce, torch.randn(2)) == {"ordered": True}


def test_size_arithmetic_is_pure_and_observing_adds_no_guard():
    graph = exported(lambda x: x.roll(x.shape[0] // 2, 0), torch.randn(6), dynamic=True)
    assert [node["effects"] for node in graph["nodes"][1:-1]] == [PURE] * 3
    assert list(graph["symbols"].values()) == [{"min": 2, "example": 6}]
