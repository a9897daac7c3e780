"""The idioms of real models, and each batching rule, against eager PyTorch."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from calls import calls_in
from compiling import ALWAYS, compiled, watching
from support import round_trip
from workloads.agreement import expect_agreement
from workloads.idioms import IDIOMS
from workloads.models import MODELS
from workloads.recommenders import RECOMMENDERS
from workloads.vectorized import VECTORIZED


def in_mode(build, training):
    def built():
        model, inputs = build()
        return model.train(training), inputs

    return built


def calls_left(model, inputs, options=None):
    """The names of the calls in Dynamo's graph, after our passes."""
    names = []

    def backend(module, _inputs):
        optimized = graphopt.optimize(module, {"strict": True, **(options or {})})
        names.extend(getattr(t, "__name__", t).split(".")[0] for t in calls_in(optimized))
        return optimized

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(*inputs)
    return names


WAYS = {
    "always": compiled(),
    "by cost": compiled(options={"strict": True}),
    "captured": round_trip(ALWAYS),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", IDIOMS)
def test_idiom_matches_eager(name, training, way):
    expect_agreement(in_mode(IDIOMS[name], training), WAYS[way], gradients=training)


@pytest.mark.parametrize("name", ["fields", "normed_experts", "filled"])
def test_idiom_matches_eager_under_inductor(name):
    expect_agreement(IDIOMS[name], compiled("graphopt"))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["fields", "normed_experts", "filled"])
def test_calls_do_not_grow_with_the_width(name, training):
    def count(width, options):
        model, inputs = IDIOMS[name](width=width)
        with torch.set_grad_enabled(training):
            return len(calls_left(model.train(training), inputs, options))

    assert count(4, ALWAYS) == count(40, ALWAYS)
    assert count(48, {}) <= count(16, {})


def test_rechubs_mmoe_has_few_calls_left():
    assert len(calls_left(*RECOMMENDERS["multi_gate"]())) <= 60


@pytest.mark.parametrize("bad", [-1, 10, 17, 2**62, -(2**63)])
def test_an_id_outside_its_own_table_still_raises(bad):
    model, (row,) = IDIOMS["fields"]()
    fast = compiled()(model)
    assert calls_left(model, (row,), ALWAYS).count("embedding") == 1
    row["f1"][0] = 16
    fast(row)
    row["f0"][3] = bad
    with pytest.raises(IndexError):
        fast(row)


def test_bad_bags_still_raise():
    model, (ids, starts) = IDIOMS["bags"]()
    with torch.no_grad():
        assert calls_left(model, (ids, starts), ALWAYS).count("embedding_bag") == 1
        fast = compiled()(model)
        for tensor, place, value in [
            (ids[0], 0, 10),
            (starts[2], 0, 1),
            (starts[2], -1, 100),
            (starts[2], 4, 100),
        ]:
            good, tensor[place] = int(tensor[place]), value
            for run in (model, fast):
                with pytest.raises((IndexError, RuntimeError)):
                    run(ids, starts)
            tensor[place] = good


def test_sparse_gradients_stay_sparse():
    model, inputs = IDIOMS["bags"]()
    compiled()(model)(*inputs).sum().backward()
    assert all(bag.weight.grad.is_sparse for bag in model.bags)


def test_an_exported_program_holds_its_new_constants():
    model, inputs = IDIOMS["fields"]()
    optimized = graphopt.optimize(torch.export.export(model, inputs), ALWAYS)
    # One for each result, since either may get a backward of its own.
    assert calls_in(optimized.graph_module).count(torch.ops.aten.embedding.default) == 2
    optimized.validate()
    torch.testing.assert_close(optimized.module()(*inputs), model(*inputs))


class Siblings(nn.Module):
    """Each layer gets its own inputs, or with `shared` the same ones."""

    def __init__(self, layers, shared):
        super().__init__()
        self.layers, self.shared = nn.ModuleList(layers), shared
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.add_(torch.randn_like(parameter) / 4)

    def forward(self, *inputs):
        results = [
            layer(*(x[0 if self.shared else i] for x in inputs))
            for i, layer in enumerate(self.layers)
        ]
        return torch.cat([result.flatten() for result in results]).sin()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Einsum(nn.Module):
    def __init__(self, equation):
        super().__init__()
        self.equation, self.weight = equation, nn.Parameter(torch.randn(2, 3, 4))

    def forward(self, x):
        return torch.einsum(self.equation, x, self.weight)


def floats(*shape):
    return lambda: (torch.randn(3, *shape, requires_grad=True),)


def ids(*shape, dtype=torch.int64):
    return lambda: (torch.randint(5, (3, *shape), dtype=dtype),)


def attention(*shape, mask=None, **settings):
    def inputs():
        masks = [torch.randn(3, *mask)] if mask else []
        return (*(torch.randn(3, *shape, requires_grad=True) for _ in range(3)), *masks)

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, **settings)

    return Case(lambda i: Function(attend), inputs, "scaled_dot_product_attention")


def one(layer):
    made = []

    def make(i):
        made[:] = made if i else [layer()]
        return made[0]

    return make


Case = collections.namedtuple("Case", "layer inputs op shared", defaults=[False])
NORM = "_native_batch_norm_legit_functional"
CASES = {
    "tables": Case(lambda i: nn.Embedding(5 + i, 4), ids(6, 2), "embedding"),
    "tables, int32": Case(lambda i: nn.Embedding(5 + i, 4), ids(6, dtype=torch.int32), "embedding"),
    "padded": Case(lambda i: nn.Embedding(5 + i, 4, padding_idx=i - 1), ids(20), "embedding"),
    "by frequency": Case(
        lambda i: nn.Embedding(5, 4, scale_grad_by_freq=True), ids(20), "embedding", True
    ),
    "one table": Case(one(lambda: nn.Embedding(5, 4, padding_idx=2)), ids(20), "embedding"),
    **{
        f"bags, {mode}": Case(
            lambda i, mode=mode: nn.EmbeddingBag(5 + i, 4, mode=mode), ids(6, 3), "embedding_bag"
        )
        for mode in ("sum", "mean", "max")
    },
    "batch norm": Case(lambda i: nn.BatchNorm2d(4), floats(2, 4, 3, 3), NORM),
    "batch norm, shared": Case(lambda i: nn.BatchNorm1d(4, affine=False), floats(6, 4), NORM, True),
    "batch norm, no statistics": Case(
        lambda i: nn.BatchNorm1d(4, track_running_stats=False), floats(6, 4, 2), "batch_norm"
    ),
    "batch norm, frozen": Case(lambda i: nn.BatchNorm1d(4).eval(), floats(6, 4), "batch_norm"),
    "rms norm": Case(lambda i: nn.RMSNorm(4), floats(2, 3, 4), "rms_norm"),
    "rms norm, shared": Case(lambda i: nn.RMSNorm([3, 4]), floats(2, 3, 4), "rms_norm", True),
    "group norm": Case(lambda i: nn.GroupNorm(2, 4), floats(2, 4, 3, 3), "group_norm"),
    "prelu": Case(lambda i: nn.PReLU(), floats(5), "prelu"),
    "prelu by channel": Case(lambda i: nn.PReLU(4), floats(2, 4, 3), "prelu"),
    "grouped": Case(
        lambda i: nn.Conv2d(4, 6, 3, padding=1, groups=2), floats(2, 4, 5, 5), "conv2d"
    ),
    "grouped, no batch": Case(lambda i: nn.Conv1d(4, 6, 3, padding="same"), floats(4, 5), "conv1d"),
    "wider": Case(lambda i: nn.Conv2d(4, 2 + i, 3, stride=2), floats(2, 4, 5, 5), "conv2d", True),
    "one filter": Case(one(lambda: nn.Conv1d(4, 6, 3)), floats(2, 4, 5), "conv1d"),
    "unequal linears": Case(lambda i: nn.Linear(4, 2 + i), floats(2, 3, 4), "linear", True),
    "one linear": Case(one(lambda: nn.Linear(4, 5)), floats(2, 4), "linear"),
    "one feature": Case(lambda i: nn.Linear(1, 5), floats(2, 3, 1), "addcmul"),
    "normalize": Case(lambda i: Function(F.normalize), floats(2, 4, 3), "linalg_vector_norm"),
    "norm": Case(lambda i: Function(torch.norm), floats(2, 4), "linalg_vector_norm"),
    "max": Case(
        lambda i: Function(lambda x: x.round().max(1).values + x[:, 0]), floats(6, 4), "max"
    ),
    "einsum": Case(lambda i: Einsum("bAd,bjd->bAj"), floats(2, 3, 4), "einsum"),
    "einsum, shared": Case(lambda i: Einsum("...d, ...d -> ..."), floats(3, 4), "einsum", True),
    "attention": attention(2, 2, 5, 4, is_causal=True),
    "attention, one head": attention(2, 5, 4, mask=(5, 5)),
    "attention, masked": attention(2, 2, 5, 4, mask=(1, 2, 5, 5)),
}


@pytest.mark.parametrize("name", CASES)
def test_rule_fires_and_matches_eager(name):
    case = CASES[name]

    def build():
        return Siblings([case.layer(i) for i in range(3)], case.shared), case.inputs()

    assert calls_left(*build(), ALWAYS).count(case.op) == 1
    expect_agreement(build, compiled())
    expect_agreement(build, round_trip(ALWAYS))


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (lambda: Einsum("bid,bjd"), "einsum"),
        (lambda: Function(lambda x: torch.mul(*x.max(1))), "max"),
        (lambda: Function(lambda x: x.norm("nuc", (1, 2))), "norm"),
    ],
)
def test_rule_declines_and_matches_eager(layer, op):
    def build():
        return Siblings([layer() for _ in range(3)], shared=False), floats(2, 3, 4)()

    assert calls_left(*build(), ALWAYS).count(op) == 3
    expect_agreement(build, compiled())


def test_a_layer_norm_with_narrower_weights_still_raises():
    model = Siblings([nn.LayerNorm(4).bfloat16() for _ in range(3)], shared=False)
    for run in (model, compiled()(model)):
        with pytest.raises(RuntimeError, match="mixed dtype"):
            run(*floats(2, 4)())


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(5 + i, 4) for i in range(3))

    def forward(self, ragged, offsets):
        pairs = zip(self.bags, ragged, strict=True)
        return torch.stack([bag(each, offsets).tanh() for bag, each in pairs])


def test_offsets_into_no_ids_still_raise():
    model, inputs = Bags(), ([torch.randint(5, (4 * i,)) for i in range(3)], torch.arange(3))
    for run in (model, compiled()(model)):
        with pytest.raises((IndexError, RuntimeError)):
            run(*inputs)


def test_what_follows_bags_of_symbolic_lengths_is_batched():
    model, inputs = Bags(), ([torch.randint(5, (4 + i,)) for i in range(3)], torch.arange(3))
    for each in inputs[0]:
        torch._dynamo.mark_dynamic(each, 0)
    with watching() as seen:
        torch.testing.assert_close(compiled()(model)(*inputs), model(*inputs))
    assert seen[0].after.count(torch.ops.aten.tanh.default) == 1


def test_a_batch_norm_that_is_used_twice_keeps_its_order():
    def build():
        return Siblings([nn.BatchNorm1d(4)] * 3, shared=False), floats(6, 4)()

    assert calls_left(*build(), ALWAYS).count("batch_norm") == 3
    expect_agreement(build, round_trip(ALWAYS))


def test_empty_batch_norms_stay_apart():
    expect_agreement(
        lambda: (Siblings([nn.BatchNorm1d(4) for _ in range(3)], False), floats(0, 4)()), compiled()
    )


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


def test_heads_with_separate_results_are_batched_after_autograd():
    model, inputs = IDIOMS["twins"](width=8)
    with watching() as seen:
        compiled(options={**ALWAYS, "max_memory_growth": 10})(copy.deepcopy(model))(*inputs)
    before, after = seen
    assert len(before.after) == len(before.before)
    assert after.after.count(torch.ops.aten.addmm.default) == 1


@pytest.mark.parametrize("name", VECTORIZED)
def test_the_experts_rewrite_is_the_same_model(name):
    model, inputs = MODELS[name]()
    pack, run = VECTORIZED[name](model)
    torch.testing.assert_close(run(pack(), *inputs), model(*inputs), rtol=1e-4, atol=1e-4)
