"""What FP8 storage takes and spares under `torch.compile`, and how close its gradients stay."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphopt
from compiling import ALWAYS, BACKENDS, compiled
from workloads.agreement import tensor_leaves
from workloads.hazards import CASES
from workloads.saved_activations import relative_error

FORMATS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
CODECS = [(name, False) for name in FORMATS] + [("e4m3fn", True), ("e5m2", True)]


def fp8(**settings):
    return {"activation_quantization": {"size_in_mb": 0, **settings}}


def own_pair(options):
    """Like `compiled`, for a pair that graphopt differentiates itself."""

    def rewrite(function):
        def call(*inputs):
            program = graphopt.capture(function, inputs)
            return graphopt.optimize(program, options | {"training": True}).to_fx()(*inputs)

        return call

    return rewrite


def through(way, options):
    return own_pair(options) if way == "own" else compiled(way, options)


def step(call, inputs):
    """The gradients as one vector, and what was saved."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = [y for y in tensor_leaves(call(*inputs)) if y.requires_grad]
    rng = torch.Generator().manual_seed(1)
    tangents = [torch.randn(y.shape, generator=rng).to(y.dtype) for y in results]
    gradients = torch.autograd.grad(results, [x for x in inputs if x.requires_grad], tangents)
    return torch.cat([gradient.flatten().float() for gradient in gradients]), saved


def shapes_in_fp8(saved):
    return sorted(list(t.shape) for t in saved if t.is_floating_point() and t.element_size() == 1)


def leaves(*tensors, dtype=torch.float32):
    return [tensor.to(dtype).requires_grad_() for tensor in tensors]


QUANTIZED = {
    "fp8_scale_round_trip": [[8, 8], [8, 16], [16, 8]],  # The cosine of x @ w, x and w.
    "fp8_saved_scalar": [[4, 8]],  # x, and not the gain.
    "fp8_tiny_divisor": [],
    "fp8_nonfinite_in_row": [[4, 8]],
    "fp8_saved_and_returned": [[8, 8], [8, 16], [16, 8]],  # h once, x and w.
    "fp8_backward_compares_saved_values": [],
}


@pytest.mark.parametrize("way", [*BACKENDS, "own"])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("fp8_")])
def test_hazard_quantizes_these_values(name, way):
    function, inputs = CASES[name]()
    _, saved = step(through(way, ALWAYS | fp8())(function), inputs)
    assert shapes_in_fp8(saved) == QUANTIZED[name]


def sharp_attention():
    q, k, v = (torch.randn(2, 2, 64, 32) * scale for scale in (3, 3, 1))
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), leaves(q, k, v)


def layer_norm_far_from_zero():
    inputs = leaves(torch.randn(16, 64) + 100, torch.randn(64))
    return lambda x, w: F.layer_norm(x, (64,), w), inputs


def batch_norm_far_from_zero():
    inputs = leaves(torch.randn(8, 4, 6, 6) + 30 * torch.randn(4, 1, 1), torch.randn(4))
    return lambda x, w: F.batch_norm(x, None, None, w, training=True), inputs


def large_angles():
    return lambda x: torch.sin(x), leaves(torch.randn(16, 64) * 100)


def nearly_fitted():
    x = torch.randn(16, 64)
    return lambda x, y: (x - y).square().sum(1), leaves(x, x + torch.randn_like(x) / 1000)


def activation(function):
    return lambda: (lambda x: function(x), leaves(torch.randn(16, 64) * 2))


# Each with the error that it may have. In the first three, rounding the operands does far worse.
TRAPS = {
    "layer_norm_far_from_zero": (layer_norm_far_from_zero, 0.04),
    "batch_norm_far_from_zero": (batch_norm_far_from_zero, 0.04),
    "large_angles": (large_angles, 0.04),
    "nearly_fitted": (nearly_fitted, 0.04),
    "silu": (activation(F.silu), 0.04),
    "gelu": (activation(F.gelu), 0.04),
    "gelu_by_tanh": (activation(lambda x: F.gelu(x, approximate="tanh")), 0.04),
    "sigmoid": (activation(torch.sigmoid), 0.04),
    "tanh": (activation(torch.tanh), 0.04),
    "open_gate": (activation(lambda x: torch.sigmoid(x / 4 + 6)), 0.2),
    "masked_gate": (activation(lambda x: x.masked_fill(x > 2, -1e9).sigmoid()), 0.04),
    "softmax": (activation(lambda x: x.softmax(-1)), 0.1),
}


@pytest.mark.parametrize("way", [*BACKENDS, "own"])
@pytest.mark.parametrize("name", TRAPS)
def test_value_is_quantized_and_the_gradient_stays_close(name, way):
    build, limit = TRAPS[name]
    function, inputs = build()
    # Batching would stack the saved value with a gradient, and that is kept exact.
    options = ALWAYS | fp8() | {"batch_pointwise": False}
    gradient, saved = step(through(way, options)(function), inputs)
    assert list(inputs[0].shape) in shapes_in_fp8(saved)
    assert relative_error(gradient, step(function, inputs)[0]) < limit


def spelled_attention(q, k, v):
    return ((q / 6) @ k.mT).softmax(-1) @ v


def attention(attend, *, scale=1, offset=0):
    def build():
        q, k, v = torch.randn(3, 2, 2, 48, 32)
        return attend, leaves(q * scale, k * scale + offset, v + offset)

    return build


def shared_channels(norm):
    """As in trained models, the gradient of a large channel adds up to little over the rows."""

    def build():
        x = torch.randn(64, 32) * 0.2
        x[:, :4] += torch.tensor([20.0, -17, 13, 9])
        x[0] *= 300

        def function(x, w):
            y = norm(x, (32,), w)
            return y - y.mean(0)

        return function, leaves(x, torch.ones(32))

    return build


def linear_before_batch_norm():
    inputs = leaves(torch.randn(48, 32) + 30, torch.randn(16, 32))
    return lambda x, w: F.batch_norm(x @ w.T, None, None, training=True), inputs


def convolution_before_batch_norm(activate):
    """Most channels lie far from zero, and are still cut off here and there."""

    def build():
        x = torch.randn(4, 8, 12, 12) + 30 * torch.rand(8, 1, 1).round()
        x[:, :, 0, 0] = -1

        def function(x, w):
            return F.batch_norm(F.conv2d(activate(x), w), None, None, training=True)

        return function, leaves(x, torch.randn(8, 8, 1, 1))

    return build


def masked(apply):
    def build():
        mask = torch.rand(16, 64) < 0.3
        inputs = [*leaves(torch.randn(16, 64), torch.rand(64) + 1), mask, mask * -1e9]
        return apply, inputs

    return build


def nearly_equal(loss):
    def build():
        x = torch.randn(16, 64)
        return loss, leaves(x, x + torch.randn_like(x) / 100)

    return build


FUSED = F.scaled_dot_product_attention
CANCELLING = {
    "fused_attention_with_offsets": attention(FUSED, offset=20),
    "sharp_fused_attention": attention(FUSED, scale=4),
    "spelled_attention_with_offsets": attention(spelled_attention, offset=20),
    "sharp_spelled_attention": attention(spelled_attention, scale=4),
    "layer_norm_with_shared_channels": shared_channels(F.layer_norm),
    "rms_norm_with_shared_channels": shared_channels(F.rms_norm),
    "linear_before_batch_norm": linear_before_batch_norm,
    "convolution_before_batch_norm": convolution_before_batch_norm(lambda x: x.cumsum(0)),
    "relu_before_convolution": convolution_before_batch_norm(F.relu),
    "leaky_relu_before_convolution": convolution_before_batch_norm(
        lambda x: F.leaky_relu_(x.clone())
    ),
    "constant_mask": masked(lambda x, w, mask, _: (x.masked_fill(mask, -1e9) * w).relu()),
    "mask_as_input": masked(lambda x, w, _, mask: ((x + mask) * w).softmax(-1)),
    "cosine": nearly_equal(F.cosine_similarity),
    "spelled_cosine": nearly_equal(lambda x, y: (F.normalize(x) * F.normalize(y)).sum(1)),
    "soft_targets": nearly_equal(lambda x, y: (x.log_softmax(1) * y.softmax(1)).sum(1)),
}

# We have no derivative of our own for a cosine, and Inductor takes long over each convolution.
SKIPPED = [
    ("cosine", "own"),
    ("convolution_before_batch_norm", "graphopt"),
    ("leaky_relu_before_convolution", "graphopt"),
]


@pytest.mark.filterwarnings("ignore:.*changed nothing")
@pytest.mark.parametrize(
    ("name", "way"),
    [case for case in itertools.product(CANCELLING, [*BACKENDS, "own"]) if case not in SKIPPED],
)
def test_no_gradient_suffers_where_large_terms_cancel(name, way):
    function, inputs = CANCELLING[name]()
    call = through(way, ALWAYS | fp8() | {"recompute_saved": "mask" not in name})
    got, want = step(call(function), inputs)[0], step(function, inputs)[0]
    sizes = [x.numel() for x in inputs if x.requires_grad]
    errors = list(map(relative_error, got.split(sizes), want.split(sizes)))
    assert max(errors) < 0.06


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_centring_lets_no_odd_row_spoil_another(dtype):
    x = torch.randn(32, 64) + 5
    x[0], x[1, 0], x[2, 1] = 0, torch.inf, torch.nan
    x, w = x.to(dtype), torch.ones(64, dtype=dtype, requires_grad=True)
    (y,) = own_pair(ALWAYS | fp8())(torch.mul)(x, w)
    assert shapes_in_fp8(y.grad_fn.saved_tensors) == [[32, 64]]
    (sums,) = torch.autograd.grad(y, w, torch.ones_like(y))
    torch.testing.assert_close(sums, x.sum(0), rtol=0.01, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_convolutions_centred_input_keeps_its_zeros_and_signs(dtype):
    def function(x, w):
        y = F.conv2d(x.relu(), w)
        return y - y.mean(0, keepdim=True)

    x = torch.randn(4, 4, 8, 8) + 30
    x[0, 0, 0, :3], x[0, 1, 0, 0] = torch.tensor([1e-4, 0, -1]), torch.inf
    inputs = leaves(x, torch.rand(8, 4, 1, 1) + 1, dtype=dtype)
    gradient, saved = step(own_pair(fp8() | {"recompute_saved": False})(function), inputs)
    sizes = [each.numel() for each in inputs]
    (of_x, of_w), exact = gradient.split(sizes), step(function, inputs)[0].split(sizes)
    assert shapes_in_fp8(saved) == [[4, 4, 8, 8]]
    assert torch.equal(of_x == 0, exact[0] == 0)
    assert torch.equal(of_w.isfinite(), exact[1].isfinite())
    assert relative_error(of_w.view(8, 4)[:, 2:], exact[1].view(8, 4)[:, 2:]) < 0.1


def test_a_norms_input_that_also_gives_a_sign_is_not_centred():
    def function(x, w):
        return F.rms_norm(x.relu(), (64,), w)

    x, w = leaves(torch.randn(32, 64), torch.ones(64))
    call = own_pair(fp8() | {"recompute_saved": False})(function)
    gradient, saved = step(call, [x, w])
    assert shapes_in_fp8(saved)
    assert not gradient[: x.numel()][x.flatten() < 0].any()


@pytest.mark.parametrize("way", [*BACKENDS, "own"])
def test_a_request_that_changes_nothing_says_so(way):
    call = through(way, fp8(size_in_mb=5))(lambda x: x.cumsum(0).square())
    with pytest.warns(UserWarning, match=r"activation_quantization changed nothing.*too-small"):
        call(torch.randn(4, 8, requires_grad=True))


@pytest.mark.filterwarnings("ignore:.*changed nothing")
@pytest.mark.parametrize("way", ["graphopt_eager", "own"])
@pytest.mark.parametrize(("repeats", "quantized", "limit"), [(False, 0, 1e-4), (True, 3, 0.25)])
def test_attention_is_repeated_only_on_request(repeats, quantized, limit, way):
    attend, inputs = sharp_attention()

    def function(*inputs):
        return attend(*(x.cumsum(0) for x in inputs)).cumsum(0)

    call = through(way, fp8(repeat_attention=repeats))(function)
    gradient, saved = step(call, inputs)
    assert shapes_in_fp8(saved) == [list(inputs[0].shape)] * quantized
    assert relative_error(gradient, step(function, inputs)[0]) < limit
    if way != "own":
        with torch.profiler.profile() as profile:
            step(call, inputs)
        assert sum(e.name.endswith("attention_for_cpu") for e in profile.events()) == 1 + repeats


@pytest.mark.filterwarnings("ignore:.*changed nothing")
@pytest.mark.parametrize(("repeats", "quantized"), [(False, 0), (True, 3)])
def test_attention_in_a_checkpoint_takes_rounded_operands_on_request(repeats, quantized):
    attend, inputs = sharp_attention()

    def function(*inputs):
        return checkpoint(attend, *(x.cumsum(0) for x in inputs), use_reentrant=False)

    call = compiled(options=fp8(repeat_attention=repeats))(function)
    assert len(shapes_in_fp8(step(call, inputs)[1])) == quantized


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scaling", ["none", "tensor", "row", "block"])
@pytest.mark.parametrize(("name", "use_kernels"), CODECS)
def test_format_restores_each_kind_of_number(name, use_kernels, scaling, dtype):
    x = torch.randn(3, 200)
    x[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    x[1] = 0
    x, w = x.to(dtype), torch.ones(3, 200, dtype=dtype, requires_grad=True)
    options = fp8(format=name, scaling=scaling, use_kernels=use_kernels)
    (y,) = own_pair(ALWAYS | options)(torch.mul)(x, w)
    data, *scales = sorted(y.grad_fn.saved_tensors, key=torch.numel, reverse=True)
    assert data.dtype == getattr(torch, f"float8_{name}")
    assert [s.numel() for s in scales] == {"none": [], "tensor": [1], "row": [3], "block": [21]}[
        scaling
    ]
    (restored,) = torch.autograd.grad(y, w, torch.ones_like(y))
    last_place = 2**-3 if "e5m2" in name else 2**-4
    torch.testing.assert_close(restored, x, rtol=1.1 * last_place, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["e4m3fn", "mxfp8_e4m3", "mxfp8_e5m2"])
@pytest.mark.parametrize("use_kernels", [False, True])
def test_largest_number_comes_back_finite(use_kernels, name, dtype):
    x, w = torch.full((2, 32), torch.finfo(dtype).min, dtype=dtype), torch.ones(2, 32, dtype=dtype)
    (y,) = own_pair(ALWAYS | fp8(format=name, use_kernels=use_kernels))(torch.mul)(
        x, w.requires_grad_()
    )
    torch.testing.assert_close(torch.autograd.grad(y, w, torch.ones_like(y))[0], x)


@pytest.mark.parametrize("way", [*BACKENDS, "own"])
def test_mxfp8_gives_each_block_its_own_power_of_two(way):
    x = torch.randn(4, 64) * torch.tensor([1e-20, 1e20]).repeat_interleave(32)
    inputs = [x, torch.ones(4, 64, requires_grad=True)]
    function = through(way, ALWAYS | fp8(format="mxfp8_e4m3"))(lambda x, w: x * w)
    gradient, saved = step(function, inputs)
    assert sorted(t.nbytes for t in saved) == [8, 256]
    torch.testing.assert_close(gradient, step(torch.mul, inputs)[0], rtol=0.07, atol=1e-24)


def two_blocks():
    widths = {"first": 24, "second": 40}
    blocks = {
        name: nn.Sequential(nn.Linear(8, n), nn.GELU(), nn.Linear(n, 8))
        for name, n in widths.items()
    }
    model = nn.Sequential()
    for name, block in blocks.items():
        model.add_module(name, block)
    return model


@pytest.mark.parametrize(
    ("settings", "widths"),
    [
        ({}, {8, 24, 40}),
        ({"exclude": "first"}, {40}),
        ({"exclude": ["first.1", "*.2"]}, set()),
        ({"include": "second.1"}, {40}),
        ({"include": "*", "exclude": "second"}, {24}),
    ],
)
def test_modules_are_chosen_by_path(settings, widths):
    model, x = two_blocks(), torch.randn(5, 8, requires_grad=True)
    pair = graphopt.optimize(graphopt.capture(model, (x,)), fp8(**settings) | {"training": True})
    for call in (
        compiled(options=fp8(**settings))(model),
        lambda _: pair.to_fx()(*pair.example_inputs),
    ):
        assert {shape[-1] for shape in shapes_in_fp8(step(call, [x])[1])} == widths


@pytest.mark.parametrize(("policy", "is_quantized"), [("apply", True), ("decline", False)])
def test_threshold_on_a_symbolic_size_adds_no_guard(policy, is_quantized):
    options = fp8(size_in_mb=0.01, if_undecided=policy)
    call = compiled(options=options | {"strict": True}, dynamic=True)(nn.Sequential(two_blocks()))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 3000):
            _, saved = step(call, [torch.randn(rows, 8, requires_grad=True)])
            assert bool(shapes_in_fp8(saved)) == is_quantized


@pytest.mark.parametrize("backend", BACKENDS)
def test_masks_are_saved_as_bits(backend):
    x = torch.ones(16, 20, requires_grad=True)
    y = compiled(backend)(lambda x: F.dropout(x, 0.5))(x)
    assert [t.nbytes for t in y.grad_fn.saved_tensors] == [40]
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize(("options", "bits"), [({}, 8), ({"pack_masks": True}, 1)])
def test_inductor_packs_a_large_mask_only_if_asked(options, bits):
    x = torch.ones(1024, 2048, requires_grad=True)
    y = compiled("graphopt", options | {"strict": True})(lambda x: F.dropout(x, 0.5))(x)
    assert [8 * t.nbytes for t in y.grad_fn.saved_tensors] == [bits * x.numel()]


@pytest.mark.parametrize("backend", BACKENDS)
def test_saved_tensor_hooks_that_are_graphs_find_the_new_values(backend):
    hooks = [torch.fx.symbolic_trace(lambda x: x.clone()) for _ in range(2)]
    model, x = two_blocks(), torch.randn(5, 8, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = compiled(backend, ALWAYS | fp8())(model)(x)
    got, want = (torch.autograd.grad(result.sum(), x)[0] for result in (y, model(x)))
    assert 0 < relative_error(got, want) < 0.1
