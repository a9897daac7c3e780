"""What rewrites must heed on a GPU alone: alignment, the host, launches, rates and autocast."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphopt
from null_gpu import steady
from on_gpu import BF16, Siblings, calls_of, layout, leaf, optimized


def products(call):
    """Each one's rows, columns and alignment in bytes. cuBLAS's products with vectors have none."""
    return [tuple(map(int, re.findall(r"=(\d+)", each))) for each in steady(call).named("align=")]


def misaligned(call):
    return [(m, n) for m, n, alignment in products(call) if min(m, n) > 1 and alignment < 16]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("widths", "count"),
    [((5632, 5632, 1), 1), ((1, 256, 64, 1), 1), ((512, 4, 128, 3), 2), ((64, 32, 16), 1)],
)
@torch.no_grad()
def test_widened_linears_stay_aligned(widths, count, autocast):
    settings = {"device": "cuda"} if autocast else BF16
    model = Siblings([nn.Linear(256, width, bias=False, **settings) for width in widths])
    x = torch.randn(64, 256, **settings)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        ours = optimized(model, (x,), profit="always", until="pre_grad")
        assert len(misaligned(ours)) <= len(misaligned(lambda: model(x)))
        assert len([each for each in products(ours) if min(each[:2]) > 1]) == count


@pytest.mark.parametrize("weights", ["keep", "packed"])
def test_an_optimized_module_stays_aligned_in_training(weights):
    model = Siblings([nn.Linear(256, width, **BF16) for width in (512, 512, 1)])
    x = leaf(64, 256)

    def step(module):
        sum(y.sum() for y in module(x)).backward()

    eager = misaligned(lambda: step(model))
    fast = graphopt.optimize_module(model, (x,), weights=weights)
    assert len(misaligned(lambda: step(fast))) <= len(eager)


class Lookups(Siblings):
    def forward(self, ids):
        return torch.cat([table(ids[:, i]) for i, table in enumerate(self.layers)], 1)


class Bags(Siblings):
    def forward(self, ids):
        return torch.cat([table(ids[:, i : i + 2]) for i, table in enumerate(self.layers)], 1)


ALWAYS = {"profit": "always", "strict": True}
WAYS = {
    "pre_grad": lambda model, x: optimized(model, (x,), **ALWAYS, until="pre_grad"),
    "post_grad": lambda model, x: optimized(model, (x,), **ALWAYS),
    "module": lambda model, x: functools.partial(
        graphopt.optimize_module(model, (x,), options=ALWAYS), x
    ),
    "graphopt_eager": lambda model, x: functools.partial(
        torch.compile(model, backend="graphopt_eager", options=ALWAYS), x
    ),
    "exported": lambda model, x: functools.partial(
        graphopt.optimize(torch.export.export(model, (x,)), ALWAYS).module(), x
    ),
    "graph module": lambda model, x: functools.partial(
        graphopt.optimize(torch.export.export(model, (x,)).module(), ALWAYS), x
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["lookups", "bags"])
def test_batched_embeddings_stay_on_the_device(kind, way):
    if kind == "bags":
        model, kernel = Bags([nn.EmbeddingBag(100 + i, 16) for i in range(8)]), "EmbeddingBag"
    else:
        model, kernel = Lookups([nn.Embedding(100 + i, 16, i) for i in range(8)]), "gather"
    ids = torch.zeros(32, 9, dtype=torch.long, device="cuda")
    ours, eager = steady(WAYS[way](model.cuda(), ids)), steady(lambda: model(ids))
    assert not (ours.to_device or ours.to_host or ours.sync), ours
    assert len(ours.named(kernel)) < len(eager.named(kernel))


@torch.no_grad()
def test_fp8_linear_declines_where_its_launches_would_not_pay():
    model, x = nn.Linear(2048, 2048, **BF16).eval(), torch.randn(8, 2048, **BF16)
    fast = graphopt.optimize_module(model, (x,), options={"fp8_linear": True})
    assert len(steady(lambda: fast(x)).launch) == len(steady(lambda: model(x)).launch)


def fp8_products(rows, size, dtype, **options):
    x, weight = leaf(rows, size, dtype=dtype).detach(), leaf(size, size, dtype=dtype).detach()
    return calls_of("_scaled_mm", optimized(F.linear, (x, weight), fp8_linear=True, **options).func)


def test_fp8_linear_takes_a_product_that_outweighs_its_launches():
    assert fp8_products(16384, 16384, torch.bfloat16) == 1
    assert fp8_products(2048, 2048, torch.bfloat16) == 0
    assert fp8_products(2048, 2048, torch.bfloat16, assume_fusion=True) == 1


@torch.no_grad()
def test_inductor_fuses_each_cast_of_fp8_linear():
    model, x = nn.Linear(2048, 2048, **BF16), torch.randn(4096, 2048, **BF16)
    fast = torch.compile(model, backend="graphopt", options={"fp8_linear": True, "strict": True})
    assert len(steady(lambda: fast(x)).launch) == 3


def test_float32_is_priced_at_the_rate_that_pytorch_allows(request):
    assert fp8_products(2048, 2048, torch.float32) == 1
    request.getfixturevalue("tf32")
    assert fp8_products(2048, 2048, torch.float32) == 0


UNDER_AUTOCAST = [
    'torch.einsum("ik,jk->ij", x, x)',
    'torch.einsum("bi,bj->bij", x, x)',
    'torch.einsum("ij->i", x)',
    'torch.einsum("ij,kl->ik", x, x)',
    'torch.einsum("ij->ji", x)',
    "x[0] @ x[1]",
    "F.linear(x, x[0])",
    "torch.addcmul(x.bfloat16(), x, x)",
    "F.softmax(x.bfloat16(), -1)",
    "F.layer_norm(x.bfloat16(), (16,))",
    "F.normalize(x.bfloat16())",
    "F.scaled_dot_product_attention(x, x, x)",
    "F.mse_loss(x.bfloat16(), x.bfloat16().detach())",
]


@pytest.mark.parametrize("training", [False, True])
def test_programs_follow_cudas_autocast(training):
    source = f"lambda x: ({', '.join(UNDER_AUTOCAST)})"
    function, x = eval(source, {"torch": torch, "F": F}), leaf(8, 16, dtype=torch.float32)
    with torch.autocast("cuda", torch.bfloat16):
        program, eager = optimized(function, (x,), training=training), function(x)
    ours = dict(zip(UNDER_AUTOCAST, map(layout, program()), strict=True))
    assert ours == dict(zip(UNDER_AUTOCAST, map(layout, eager), strict=True))
