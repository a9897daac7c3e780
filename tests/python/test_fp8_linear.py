"""`fp8_linear` on the CPU's `_scaled_mm`, against the unquantized model."""

import collections
import ctypes
import math

import pytest
import torch
from torch import nn

import graphopt
from compiling import BACKENDS, compiled
from workloads.saved_activations import relative_error

FP8 = {"fp8_linear": {"size_in_mb": 0}, "target": "sm_90", "strict": True}


def mlp(dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32, bias=False)).to(dtype)


def counting(call, *inputs):
    """The result, and how often it cast and multiplied in FP8."""
    with torch.profiler.profile() as profile:
        result = call(*inputs)
    calls = collections.Counter(event.name for event in profile.events())
    return result, calls["graphopt::quantize"], calls["aten::_scaled_mm"]


def expect_close(got, want):
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    assert 0.01 < relative_error(got.float(), want.float()) < 0.07


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_frozen_weights_are_quantized_once(dtype):
    model, x = mlp(dtype), torch.randn(2, 5, 64, dtype=dtype)
    fast = graphopt.optimize_module(model, (x,), options=FP8)
    fast(x)
    y, casts, products = counting(fast, x)
    assert (casts, products) == (2, 2)  # Of the two inputs alone.
    expect_close(y, model(x))


def test_calls_of_other_shapes_do_not_quantize_them_again():
    model, inputs = mlp(), [torch.randn(shape).bfloat16() for shape in [(4, 64), (2, 3, 64)]]
    fast = graphopt.optimize_module(model, inputs[:1], options=FP8)
    for x in inputs * 2:
        fast(x)
    assert [counting(fast, x)[1:] for x in inputs] == [(2, 2), (2, 2)]


def by_fused_step(weight, value):
    weight.grad = weight - value
    torch.optim.SGD([weight], lr=1, fused=True).step()


WRITES = {
    "in place": lambda weight, value: weight.copy_(value),
    "through data": lambda weight, value: torch._foreach_copy_([weight.data], [value]),
    "new data": lambda weight, value: setattr(weight, "data", value.clone()),
    "fused optimizer": by_fused_step,
    "dlpack": lambda weight, value: torch.from_dlpack(weight.detach()).copy_(value),
}


@pytest.mark.parametrize("write", WRITES)
def test_weights_and_scales_follow_a_write(write):
    model, inputs = mlp(torch.float32), [torch.randn(8, 64), torch.randn(3, 64)]
    fast = graphopt.optimize_module(model, inputs[:1], options=FP8)
    for scale in (1000, 1):  # The old scales would clip the first.
        for x in inputs * 2:
            expect_close(fast(x), model(x))
        WRITES[write](model[2].weight, torch.randn(32, 128) * scale)
    for x in inputs:
        expect_close(fast(x), model(x))
        assert counting(fast, x)[1:] == (2, 2)


def test_nothing_is_kept_of_a_weight_that_others_can_write():
    model, x = mlp(torch.float32), torch.randn(8, 64)
    memory = torch.from_dlpack(model[2].weight.detach())
    fast = graphopt.optimize_module(model, (x,), options=FP8)
    for _ in range(2):
        expect_close(fast(x), model(x))
        memory.neg_()


def test_sync_follows_a_write_through_a_pointer():
    model, x = mlp(torch.float32), torch.randn(8, 64)
    address, values = model[2].weight.data_ptr(), torch.randn(32, 128)
    fast = graphopt.optimize_module(model, (x,), options=FP8)
    fast(x)
    ctypes.memmove(address, values.data_ptr(), values.nbytes)
    fast.sync()
    expect_close(fast(x), model(x))


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_model_reads_the_current_weights(backend):
    model = mlp()
    call = compiled(backend, FP8 | {"profit": "always"}, dynamic=True)(model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 40):
            x = torch.randn(rows, 5, 64).bfloat16()
            expect_close(call(x), model(x))
            assert backend == "graphopt" or counting(call, x)[1:] == (4, 2)
            model.load_state_dict(mlp().state_dict())


@pytest.mark.parametrize("fuses", [False, True])
def test_rows_do_not_affect_each_other(fuses):
    model, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64)
    x[0, 0], x[1] = math.inf, x[1] * 1e30
    fast = graphopt.optimize_module(model, (x,), options=FP8 | {"assume_fusion": fuses})
    y = fast(x)
    assert y[0].isnan().all()
    expect_close(y[1] / 1e30, model(x)[1] / 1e30)
    expect_close(y[2:], model(x)[2:])


def test_autocast_decides_the_dtype():
    model, x = mlp(torch.float32), torch.randn(8, 64)
    with torch.autocast("cpu", torch.bfloat16):
        expect_close(graphopt.optimize_module(model, (x,), options=FP8)(x), model(x))


@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({"target": "sm_90"}, 0),
        (FP8 | {"target": "cpu"}, 0),
        (FP8 | {"target": "sm_80"}, 0),
        (FP8 | {"fp8_linear": True}, 0),
        (FP8 | {"fp8_linear": {"size_in_mb": 0, "exclude": "2"}}, 1),
    ],
)
def test_it_takes_only_what_the_options_and_the_target_allow(options, products):
    model, x = mlp(), torch.randn(8, 64).bfloat16()
    assert counting(graphopt.optimize_module(model, (x,), options=options), x)[2] == products


def test_training_stays_exact():
    model, x = mlp(), torch.randn(8, 64).bfloat16()
    fast = graphopt.optimize_module(model, (x,), options=FP8)
    with torch.enable_grad():
        y = fast(x)
        assert y.requires_grad and torch.equal(y, model(x))
