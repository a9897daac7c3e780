"""Regions inside PyTorch: autograd, threads, the backends and files."""

import concurrent.futures
import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import graphopt
from compiling import BACKENDS, REGIONS, compiled, watching
from modules import WEIGHTS, Calling, assert_close, assert_same_step, gradients, ops_of, optimized
from workloads.agreement import expect_agreement
from workloads.models import MODELS, mlp


def fused(model, *inputs, weights="keep"):
    ours = optimized(model, inputs, weights=weights, options=REGIONS)
    assert "fuse_tiles" in ours.summary()
    return ours


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3), nn.Sigmoid())


def both(run, model=None, x=None):
    """What `run` returns for a region, and for the model."""
    model, x = model or network(), torch.randn(5, 8) if x is None else x
    return [
        run(each, x.detach().clone().requires_grad_(x.requires_grad))
        for each in (fused(model, x), model)
    ]


@contextlib.contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@pytest.mark.smoke
@WEIGHTS
@pytest.mark.parametrize("name", MODELS)
def test_a_whole_model_is_one_region(name, weights):
    model, inputs = MODELS[name](width=4, batch=35)
    ours = fused(model, *inputs, weights=weights)
    assert_same_step(ours, model, *inputs, tolerance=1e-4)
    assert ours(*inputs).grad_fn.name() == "RegionBackward"
    assert not ops_of(ours, *inputs).keys() & {"addmm", "mm", "bmm", "stack", "cat"}


class Sequence(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Parameter(torch.randn(64, 8))
        self.norm, self.qkv, self.out, self.mix = nn.LayerNorm(8), nn.Linear(8, 24), network(), mix

    def forward(self, ids):
        x = self.words(ids) + self.places[: ids.size(1)]
        return self.out(x + self.mix(*self.qkv(self.norm(x)).chunk(3, -1)))


def attend(q, k, v):
    future = torch.ones(q.size(1), q.size(1)).triu(1) > 0
    return (q @ k.mT).masked_fill(future, -1e4).softmax(-1) @ v


MIXERS = {
    "gate": lambda q, k, v: q * k.sigmoid() + v,
    "attention": F.scaled_dot_product_attention,
    "causal": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "masked": attend,
    "linear_attention": lambda q, k, v: q @ (k.softmax(1).mT @ v),
    "pooled": lambda q, k, v: q * k.mean(1, keepdim=True) + v[:, -1:],
    "shifted": lambda q, k, v: q + torch.cat([k[:, 1:], v[:, :1]], 1),
    "across_samples": lambda q, k, v: q + k.mean(0) + v.flip(0),
}


@pytest.mark.parametrize("shape", [(1, 16), (3, 37)])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_few_sequences_are_tiled_by_position(mixer, shape):
    model, ids = Sequence(MIXERS[mixer]), torch.randint(50, shape)
    ours = fused(model, ids)
    assert_same_step(ours, model, ids, tolerance=1e-4)
    assert ours(ids).grad_fn.name() == "RegionBackward"


@pytest.mark.parametrize("mixer", ["gate", "causal"])
def test_one_sequence_of_any_length_has_regions(mixer):
    model = Sequence(MIXERS[mixer])
    twin = copy.deepcopy(model)
    with watching() as seen:
        twin.compile(backend="graphopt_eager", options=REGIONS, dynamic=True)
        for length in (20, 3, 50):
            assert_same_step(twin, model, torch.randint(50, (1, length)), tolerance=1e-4)
    assert "region" in str(seen[0].after)


def test_a_write_to_one_weights_gradient_is_none_to_another():
    def run(model, x):
        model(x).sum().backward()
        saliency = (model[0].weight.grad * model[0].weight).sum()
        model[2].weight.grad.mul_(2)
        return torch.autograd.grad(saliency, model[0].weight), gradients(model)

    assert_close(*both(run, nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))))


def test_a_module_calls_its_regions_without_the_dispatcher():
    ours = fused(network(), x := torch.randn(5, 8))
    with torch.profiler.profile() as profile:
        ours(x)
    assert {"Region", "graphopt::region"} & {each.name for each in profile.events()} == {"Region"}


def test_it_is_on_where_it_pays_and_can_be_switched_off():
    model, inputs = MODELS["critics"](batch=512)
    for options, is_fused in (
        ({}, True),
        ({"fuse_tiles": False}, False),
        ({"passes": "batch"}, False),
    ):
        ours = optimized(model, inputs, weights="keep", options=options | {"profit": "estimate"})
        assert (ours(*inputs).grad_fn.name() == "RegionBackward") is is_fused


def test_one_symbolic_graph_takes_any_number_of_rows_and_any_strides():
    model = network()
    program = graphopt.capture(model, torch.randn(5, 8).requires_grad_())
    fused_program = graphopt.optimize(program, REGIONS | {"fuse_tiles": True, "until": "pre_grad"})
    (call,) = [node for node in fused_program.to_fx().graph.nodes if "region" in str(node.target)]
    weights = [model[i].get_parameter(name) for i in (0, 2) for name in ("weight", "bias")]
    wide = torch.randn(140, 24)
    for x in (
        wide[:0, :8],
        wide[:1, :8],
        wide[::2, ::3],
        wide[:8, :20].T,
        wide[0, :8].expand(33, 8),
    ):
        x = x.detach().requires_grad_()
        results = torch.ops.graphopt.region([x, *weights], call.args[1])[0], model(x)
        assert_close(*((y, torch.autograd.grad(y.sum(), [x, *weights])) for y in results))
    with pytest.raises(ValueError, match=r"operand 0 must be f32\[n, 8\]"):
        torch.ops.graphopt.region([wide, *weights], call.args[1])


def test_a_backward_with_nothing_to_do():
    body = "graph(x: f32[n, 2], y: f32[n, 2]) { a = tanh(x)  b = tanh(y)  return a, b }"
    x, y = torch.randn(2, 70, 2)
    *_, snapshot = torch.ops.graphopt.region_forward([x, y], body, "10")
    assert torch.ops.graphopt.region_backward(snapshot, [], [y], body, "10", "01") == []


def test_a_saved_region_loads_and_runs(tmp_path):
    model, x = network(), torch.randn(5, 8)
    program = graphopt.capture(model, x)
    assert "region" not in str(graphopt.optimize(program, REGIONS))
    graphopt.optimize(program, REGIONS | {"fuse_tiles": True}).save(tmp_path / "a.json")
    loaded = graphopt.load(tmp_path / "a.json")
    assert "graphopt.region" in str(loaded)
    assert_close(loaded.to_fx()(*program.example_inputs)[0], model(x))


@pytest.mark.smoke
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_backends_run_regions(backend, dynamic):
    with watching() as seen:
        rewrite = compiled(backend, REGIONS, dynamic=dynamic)
        expect_agreement(lambda: MODELS["mmoe"](width=3, batch=5), rewrite, resize=dynamic)
    assert "graphopt.region" in str(seen[0].module.graph)


def test_an_exporter_gets_plain_ops():
    x = torch.randn(5, 8)
    exported = torch.export.export(fused(network(), x), (x,))
    assert "graphopt" not in str(exported.graph)


def test_frozen_and_detached_weights_get_no_gradient():
    model = Calling(
        lambda x, a, b, c: (x @ a).tanh() * (x @ b).detach() + c,
        *torch.randn(3, 8, 8)[:2],
        torch.randn(8),
    )
    model.weights[2].requires_grad_(False)
    x = torch.randn(5, 8)
    ours = fused(model, x)
    assert_same_step(ours, model, x)
    assert [each is None for each in gradients(ours).values()] == [False, True, True]


def test_a_dropout_that_draws_nothing_still_returns_its_operand():
    def twice(x):
        y = x.tanh().exp()
        return y, nn.functional.dropout(y, 0.0)

    first, second = fused(Calling(twice), x := torch.randn(5, 8))(x)
    assert first.data_ptr() == second.data_ptr()


def test_second_derivatives():
    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x * 2).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, gradients(model)

    x = torch.randn(5, 8, requires_grad=True)
    assert_close(*both(penalty, x=x))
    assert_close(*both(penalty, nn.Sequential(nn.Tanh(), *network()[:3]), x))


def test_batched_sparse_and_forward_gradients():
    def run(model, x):
        jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
        picked = model(x).gather(1, torch.tensor([[0], [2]]), sparse_grad=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent
        return (
            jacobian,
            torch.autograd.grad(picked.sum(), x),
            tangent,
            torch.vmap(model)(torch.stack([x, -x])),
        )

    model = nn.Sequential(*network()[:2], nn.Linear(16, 3, bias=False))
    assert_close(*both(run, model, torch.randn(5, 8, requires_grad=True)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lone_dropout_is_inside_and_keeps_eagers_mask(dtype):
    layers = [nn.Linear(8, 16), nn.Dropout(0.3), nn.Tanh(), nn.Dropout(0.6), nn.Linear(16, 3)]
    model, x = nn.Sequential(*layers).to(dtype), torch.randn(5, 8, dtype=dtype)

    def run(model, x):
        torch.manual_seed(1)
        (result := model(x)).sum().backward()
        return result, gradients(model), torch.rand(1)

    assert_close(*both(run, model, x), 1e-5 if dtype is torch.float32 else 1e-2)
    assert not ops_of(fused(model, x), x).keys() & {"addmm", "tanh"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    model, (x,) = MODELS["towers"](width=4, batch=6, dropout=0.5)
    ours, found = fused(model, x.requires_grad_()), []
    for call in (ours, lambda x: checkpoint(ours, x, use_reentrant=reentrant)):
        ours.zero_grad()
        torch.manual_seed(1)
        call(x).sum().backward()
        found.append(copy.deepcopy(gradients(ours)))
    assert_close(*found)


def test_writes_that_eager_does_not_notice_change_the_same_gradients():
    def run(model, x):
        result = model(x)
        x.zero_()  # Only the tanh of it was saved.
        with torch.no_grad():
            model[1].bias.add_(1)
            model[1].weight.add_(1)
        model[3].weight.data.mul_(2)
        result.sum().backward()
        return gradients(model)

    assert_close(*both(run, nn.Sequential(nn.Tanh(), *network())))


def test_an_unseen_write_to_a_saved_input_changes_only_the_first_layers_gradient():
    def run(model, x):
        result = model(x)
        x.data.mul_(2)
        result.sum().backward()
        return gradients(model)

    assert_close(*both(run))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x.clone() @ a).tanh() @ b.clone(),
        lambda x, a, b: (x[:, :4].contiguous() @ a[:4]).tanh() @ b.t().contiguous(),
        lambda x, a, b: (x.view(5, 2, -1).mT.reshape(5, -1)[:, :8] @ a).tanh() @ (b * 1),
    ],
)
def test_a_copy_still_protects_its_source(function):
    def run(model, x):
        result = model(x)
        with torch.no_grad():
            x.mul_(2)
            model.weights[1].mul_(2)
        result.sum().backward()
        return gradients(model)

    assert_close(*both(run, Calling(function, *torch.randn(2, 8, 8))))


def test_a_dispatch_mode_sees_the_calls_of_a_backward():
    def run(model, x):
        result = model(x)
        traced = make_fx(lambda g: torch.autograd.grad(result, x, g, retain_graph=True)[0])
        return traced(torch.ones(5, 3))(torch.full((5, 3), 2.0))

    assert_close(*both(run, x=torch.randn(5, 8, requires_grad=True)))


def test_a_second_derivative_ignores_a_later_write_to_a_computed_bias():
    model, x = Calling(lambda x, b, a: (x @ a + b).tanh(), torch.randn(8, 8)), torch.randn(5, 8)
    found = []
    for each in (fused(model, x, torch.ones(8, requires_grad=True) * 1), model):
        leaf = torch.ones(8, requires_grad=True)
        result = each(x, bias := leaf * 1)
        bias.mul_(3)
        (slope,) = torch.autograd.grad(result.sum(), leaf, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), leaf))
    assert_close(*found)


@pytest.mark.parametrize("written", ["input", "weight", "result"])
def test_writes_that_eager_refuses_still_raise(written):
    def run(model, x):
        result = model(x)
        with torch.no_grad():
            {"input": x, "weight": model[2].weight, "result": result}[written].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()

    both(run)


def test_weights_are_read_where_they_are():
    def run(model, x):
        with torch.no_grad():
            model(x)
            torch.from_dlpack(model[0].weight.detach()).mul_(3)
            return model(x)

    assert_close(*both(run))


@pytest.mark.parametrize("name", MODELS)
def test_a_step_saves_under_two_thirds_of_eagers_activations(name):
    model, inputs = MODELS[name](batch=64)
    given = {each.untyped_storage().data_ptr() for each in (*inputs, *model.parameters())}

    def saved_bytes(module):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            module(*inputs)
        return sum(each.nbytes() for at, each in storages.items() if at not in given)

    ours = graphopt.optimize_module(model, inputs, options=REGIONS)
    weights = sum(each.nbytes for each in model.parameters())
    assert saved_bytes(ours) - weights < saved_bytes(model) * 2 / 3


@pytest.mark.smoke
def test_pytorchs_threads_share_the_tiles_and_repeat_their_bits():
    model, inputs = MODELS["critics"](batch=700)
    with threads(3):
        ours = fused(model, *inputs)
        assert_same_step(ours, model, *inputs, tolerance=1e-4)
        first = copy.deepcopy(gradients(ours))
        assert_same_step(ours, model, *inputs, tolerance=1e-4)
    torch.testing.assert_close(gradients(ours), first, rtol=0, atol=0)


def test_threads_and_loader_workers_may_call_it():
    model, batches = mlp(8, 64, 64, 3), list(torch.randn(6, 2000, 8))
    with threads(2), torch.no_grad():
        ours = fused(model, batches[0])
        want = list(map(model, batches))
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert_close(list(pool.map(torch.no_grad()(ours.__call__), batches)), want)
        loader = torch.utils.data.DataLoader(batches, None, num_workers=1, collate_fn=ours)
        assert_close(list(loader), want)


@pytest.mark.filterwarnings("ignore:graphopt changed nothing")
def test_autocast_keeps_pytorchs_kernels():
    with torch.autocast("cpu"):
        x = torch.randn(5, 8)
        model = network()
        assert_close(optimized(model, x, weights="keep", options=REGIONS)(x), model(x))
