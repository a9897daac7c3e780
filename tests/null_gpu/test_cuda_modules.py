"""`optimize_module` on CUDA: writes that bypass version counters, CUDA graphs, and launches."""

import copy

import pytest
import torch
from torch import nn

import graphopt
from null_gpu import steady
from on_gpu import BF16, Siblings
from workloads.models import MODELS

WRITES = {
    "foreach AdamW": lambda weights: torch.optim.AdamW(weights, foreach=True).step(),
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, fused=True).step(),
    "fused SGD": lambda weights: torch.optim.SGD(weights, fused=True).step(),
    "foreach on data": lambda weights: torch._foreach_add_([each.data for each in weights], 1),
    "foreach EMA": lambda weights: torch.optim.swa_utils.get_ema_multi_avg_fn(0.99)(
        weights, [weight.grad for weight in weights], 1
    ),
}


def heads():
    model = Siblings([nn.Linear(64, 64) for _ in range(8)])
    return model.cuda().eval(), torch.randn(32, 64, device="cuda")


def add_one(weights):
    for weight in weights:
        weight.add_(1)


def launches_after(write, model, x, **settings):
    fast = graphopt.optimize_module(model, (x,), weights="keep", **settings)
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    with torch.no_grad():
        steady(lambda: fast(x))
        write(list(model.parameters()))
        return steady(lambda: fast(x), warm_up=0)


@pytest.mark.parametrize("write", WRITES)
def test_a_call_after_a_write_does_all_that_it_does_after_add_(write):
    ours, plain = (launches_after(each, *heads()) for each in (WRITES[write], add_one))
    assert len(ours.launch) >= len(plain.launch)


@pytest.mark.parametrize("write", WRITES)
def test_fp8_weights_are_cast_again_after_a_write(write):
    def count(write):
        model, x = nn.Linear(2048, 2048, **BF16).eval(), torch.randn(8, 2048, **BF16)
        options = {"fp8_linear": True, "profit": "always"}
        return len(launches_after(write, model, x, options=options).named("reduce_kernel"))

    with torch.no_grad():  # A cast is one reduction, and the input's is the other.
        assert count(WRITES[write]) == 2


def capture_and_replay(call):
    """Warms up on a side stream and captures, as PyTorch's manual says to."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        steady(call)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return steady(graph.replay).launch


@torch.no_grad()
def test_a_cuda_graph_captures_the_optimized_module():
    model, x = heads()
    fast = graphopt.optimize_module(model, (x,))
    assert "cudaGraphLaunch" in capture_and_replay(lambda: fast(x))


@torch.no_grad()
def test_a_cuda_graph_still_captures_the_original_model():
    model, x = heads()
    fast = graphopt.optimize_module(model, (x,))
    steady(lambda: fast(x))
    assert "cudaGraphLaunch" in capture_and_replay(lambda: model(x))


def test_a_cuda_graph_captures_a_training_step_on_packed_weights():
    model, (x,) = MODELS["towers"](width=4)
    fast, x = graphopt.optimize_module(model, (x,), weights="packed").cuda(), x.cuda()
    optimizer = torch.optim.AdamW(fast.parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        fast(x).square().mean().backward()
        optimizer.step()

    assert "cudaGraphLaunch" in capture_and_replay(step)
    first, second = (layer.weight for layer in model.ups[:2])
    assert first.data_ptr() + first.nbytes == second.data_ptr()


def test_a_training_step_of_towers_needs_a_third_of_the_launches():
    model, (x,) = MODELS["towers"]()
    model, x = model.cuda(), x.cuda()
    fast = graphopt.optimize_module(copy.deepcopy(model), (x,), weights="packed")

    def launches_per_step(module):
        optimizer = torch.optim.AdamW(module.parameters())

        def step():
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()

        return len(steady(step).launch)

    assert 3 * launches_per_step(fast) <= launches_per_step(model)


@pytest.mark.parametrize("backend", ["graphopt_eager", "graphopt"])
def test_a_compiled_region_may_have_a_name(backend):
    model, x = heads()
    fast = torch.compile(model, backend=backend, name="r")
    with torch.no_grad():
        assert [y.shape for y in fast(x)] == [y.shape for y in model(x)]
