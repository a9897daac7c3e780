"""Each batching rule, against eager PyTorch."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from compiling import ALWAYS, calls_left, compiled, watching
from modules import Calling
from support import round_trip
from workloads.agreement import expect_agreement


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

    return Case(lambda i: Calling(attend), inputs, "scaled_dot_product_attention")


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
    "normalize": Case(lambda i: Calling(F.normalize), floats(2, 4, 3), "linalg_vector_norm"),
    "norm": Case(lambda i: Calling(torch.norm), floats(2, 4), "linalg_vector_norm"),
    "max": Case(
        lambda i: Calling(lambda x: x.round().max(1).values + x[:, 0]), floats(6, 4), "max"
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
        (lambda: Calling(lambda x: torch.mul(*x.max(1))), "max"),
        (lambda: Calling(lambda x: x.norm("nuc", (1, 2))), "norm"),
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
