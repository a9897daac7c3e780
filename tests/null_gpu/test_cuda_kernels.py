"""PyTorch's fused kernels for attention and RMS norm: typed, differentiated and batched."""

import contextlib
import json

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphopt
from null_gpu import held_bytes, steady
from on_gpu import calls_of, layout, leaf, optimized, saved_dtypes

aten = torch.ops.aten
F32 = torch.float32
LENGTH = 1024


def heads(count=8, length=LENGTH, depth=32, dtype=torch.bfloat16):
    return leaf(2, count, length, depth, dtype=dtype)


def flags(*shape):
    return torch.ones(shape, dtype=torch.bool, device="cuda")


def three(make=heads, **settings):
    return [make(**settings) for _ in range(3)]


def positions_first(**settings):
    return heads(**settings).transpose(1, 2).contiguous().transpose(1, 2).detach().requires_grad_()


# Each gives the operands, and the other arguments.
ATTENTIONS = {
    "causal": lambda: (three(), {"is_causal": True}),
    "positions first": lambda: (three(positions_first), {"scale": 0.3}),
    "float16 with dropout": lambda: (three(dtype=torch.float16), {"dropout_p": 0.1}),
    "float32 with dropout": lambda: (three(dtype=F32), {"dropout_p": 0.1}),
    "grouped": lambda: ([heads(), heads(2), heads(2)], {"enable_gqa": True}),
    "grouped in float32": lambda: ([heads(n, dtype=F32) for n in (8, 2, 2)], {"enable_gqa": True}),
    "one key head": lambda: ([heads(n, dtype=F32) for n in (8, 1, 1)], {}),
    "causal with fewer queries": lambda: (
        [heads(length=999), heads(), heads()],
        {"is_causal": True},
    ),
    "deeper values": lambda: ([heads(), heads(), heads(depth=64)], {}),
    "an odd depth": lambda: (three(depth=20), {}),
    "no batch": lambda: ([leaf(16, LENGTH, 32) for _ in range(3)], {}),
    "a padding mask": lambda: ([*three(length=1001), flags(2, 1, 1, 1001)], {}),
    "a learned bias": lambda: ([*three(), leaf(8, LENGTH, LENGTH)], {}),
    "an unaligned bias": lambda: ([*three(length=1001), leaf(1, 1001)], {}),
}


def kernels_of_step(forward, inputs):
    def step():
        result = forward()
        torch.autograd.grad(
            result, [x for x in inputs if x.requires_grad], torch.empty_like(result)
        )

    launches = steady(step, warm_up=0).launch
    return {name for name in launches if "flash" in name or "fmha" in name or "_norm" in name}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_training_runs_eagers_attention_kernels(name):
    inputs, settings = ATTENTIONS[name]()

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, **settings)

    program = optimized(attend, inputs, training=True)
    ours, eager = lambda: program()[0], lambda: attend(*inputs)
    assert kernels_of_step(ours, inputs) == kernels_of_step(eager, inputs) != set()
    assert layout(ours()) == layout(eager())
    # Our call of the efficient kernel repeats grouped keys and values, and saves those copies.
    assert held_bytes(ours) <= (3 if name == "grouped in float32" else 2) * held_bytes(eager)


@pytest.mark.parametrize("masked", [False, True])
def test_training_keeps_fused_attention_at_any_length(masked):
    def attend(x):
        q = x.unflatten(-1, (-1, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(
            q, q, q, x[:, None, None, :, 0] > 0 if masked else None
        )

    module = optimized(attend, [leaf(2, 24, 96)], dynamic=True, training=True).func
    for x in (leaf(3, 64, 96), leaf(5, 37, 96)):
        ours = kernels_of_step(lambda x=x: module(x)[0], [x])
        assert ours == kernels_of_step(lambda x=x: attend(x), [x]) != set()


def test_a_gpu_without_the_kernels_trains_without_them():
    inputs = three(length=16)
    old = json.dumps({"base": "sm_80", "assumed": {"has_fused_attention": False}})
    program = optimized(F.scaled_dot_product_attention, inputs, training=True, target=old)
    assert not kernels_of_step(lambda: program()[0], inputs)


RMS_NORMS = {
    "with a weight": lambda: (leaf(8, 64), leaf(64)),
    "without one": lambda: (leaf(4, 8, 64, dtype=F32),),
    "transposed": lambda: (leaf(64, 8).T.detach().requires_grad_(), leaf(64)),
    "mixed": lambda: (leaf(8, 64), leaf(64, dtype=F32)),
    "channels last": lambda: (leaf(2, 3, 64, 4).permute(0, 3, 1, 2).detach().requires_grad_(),),
}


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", RMS_NORMS)
def test_training_runs_eagers_rms_norm_kernels(name, autocast):
    inputs = RMS_NORMS[name]()

    def normalize(x, weight=None):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return F.rms_norm(x, (64,), weight)

    program = optimized(normalize, inputs, training=True)
    ours, eager = lambda: program()[0], lambda: normalize(*inputs)
    assert kernels_of_step(ours, inputs) == kernels_of_step(eager, inputs)
    assert layout(ours()) == layout(eager())


def cudnn(q, k, v):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0]


def block(attend):
    def run(x, gain):
        h = F.rms_norm(x * 2, (32,), gain)
        return attend(h @ h[0, 0, :32], h @ h[0, 1, :32], h @ h[0, 2, :32]) @ x[0, 0, :32]

    return run


@pytest.mark.parametrize("dtype", [torch.bfloat16, F32])
@pytest.mark.parametrize("way", ["program", "graphopt_eager"])
def test_fp8_storage_reaches_the_kernels_operands(way, dtype):
    run, inputs = block(F.scaled_dot_product_attention), [heads(dtype=dtype), leaf(32, dtype=dtype)]

    def fp8_tensors(**settings):
        options = {"activation_quantization": {"size_in_mb": 0.5, **settings}, "strict": True}
        if way == "program":
            program = optimized(run, inputs, training=True, **options)
            return saved_dtypes(lambda: program()[0]).count(torch.float8_e4m3fn)
        torch.compiler.reset()
        fast = torch.compile(run, backend=way, options=options)
        return saved_dtypes(lambda: fast(*inputs)).count(torch.float8_e4m3fn)

    assert fp8_tensors(repeat_attention=True) > fp8_tensors()


def test_cudnns_kernels_are_known(tmp_path):
    """The null GPU cannot run them, but PyTorch traces them."""
    inputs = [heads(), leaf(32)]
    options = {"activation_quantization": {"size_in_mb": 0.5, "repeat_attention": True}}
    for program in (
        graphopt.optimize(graphopt.capture(block(cudnn), inputs, training=True), options),
        graphopt.optimize(graphopt.capture(block(cudnn), inputs), options | {"training": True}),
    ):
        program.save(tmp_path / "pair.json")
        backward = graphopt.load(tmp_path / "pair.json").to_fx().backward_graph
        assert calls_of("cudnn_attention_backward", backward) == 1
        assert calls_of("cudnn_attention.default", backward) == 1  # Repeated on rounded operands.


def small(count=4, **settings):
    return heads(count, length=16, **settings)


def attend_to_itself(x, *others):
    return F.scaled_dot_product_attention(x, x, x, *others)


# Each gives a sibling's operands.
SIBLINGS = {
    "flash": (attend_to_itself, lambda: [small()]),
    "positions first": (attend_to_itself, lambda: [positions_first(length=16)]),
    "efficient": (attend_to_itself, lambda: [small(dtype=F32)]),
    "masked": (attend_to_itself, lambda: [small(), flags(2, 1, 16, 16)]),
    "no batch": (attend_to_itself, lambda: [leaf(4, 16, 32)]),
    "no heads": (attend_to_itself, lambda: [leaf(16, 32, dtype=F32)]),
    "rms norm": (lambda x: F.rms_norm(x, (64,)), lambda: [leaf(8, 64, dtype=F32)]),
    "rms norm with gains": (lambda x, g: F.rms_norm(x, (64,), g), lambda: [leaf(8, 64), leaf(64)]),
}


def siblings_of(name):
    call, make = SIBLINGS[name]
    inputs = [x.detach() for _ in range(8) for x in make()]
    count = len(inputs) // 8

    def run(*operands):
        return torch.stack([call(*operands[i : i + count]) for i in range(0, len(operands), count)])

    return run, inputs


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
@pytest.mark.parametrize("name", SIBLINGS)
def test_siblings_are_batched(name, stage):
    run, inputs = siblings_of(name)
    program = graphopt.capture(run, inputs, stage=stage)
    options = {"profit": "always", "until": stage, "max_memory_growth": 100}
    module = graphopt.optimize(program, options).to_fx()
    assert calls_of("_attention", module) + calls_of("rms_norm", module) <= 1
    assert layout(module(*inputs)[0]) == layout(run(*inputs))


@pytest.mark.parametrize("kernel", [None, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
@pytest.mark.parametrize("make", [heads, positions_first])
def test_batched_results_have_eagers_strides_whichever_kernel_runs(make, kernel):
    def run(*parts):
        return [attend_to_itself(x) for x in parts]

    inputs = [make(length=16).detach() for _ in range(4)]
    with sdpa_kernel(kernel) if kernel else contextlib.nullcontext():
        ours = optimized(run, inputs, profit="always", until="pre_grad")()
        assert list(map(layout, ours)) == list(map(layout, run(*inputs)))
