"""The composites and fused kernels for which PyTorch has no samples, or only few."""

# ruff: noqa: E501  (a case is one line)

import pytest
import torch
from harness import (
    Case,
    cases,
    expect_batching,
    expect_derivative,
    expect_equivalent,
    expect_refusal,
    expect_symbolic_types,
    expect_types,
    expect_values,
)


def small(*shape):
    return f"f32({', '.join(map(str, shape))}, low=-0.5, high=0.5)"


def weights(gates, inputs, hidden=3, biases=True):
    each = [small(3 * gates, inputs), small(3 * gates, hidden)] + [small(3 * gates)] * 2 * biases
    return ", ".join(each + [small(hidden, 3)] * (hidden != 3))


def twice(text):
    return f"{text}, {text}"


def attention(inputs, options="", biases="None, None", zeros=False):
    layers = f"{small(12, 4)}, f32(12), {biases}, {zeros}, 0.0, {small(4, 4)}, f32(4)"
    return f"F.multi_head_attention_forward({inputs}, 4, 2, {layers}, {options})"


SELF, CROSS = "*[f32(3, 2, 4)] * 3", "f32(3, 2, 4), *[f32(5, 2, 4)] * 2"
PADDING = "b8(2, 3, values=[False, False, True, False, True, True])"
FUSED = f"4, 2, {small(12, 4)}, f32(12), {small(4, 4)}, f32(4)"
FEED_FORWARD = f"1e-5, f32(4), f32(4), f32(4), f32(4), {small(6, 4)}, f32(6), {small(4, 6)}, f32(4)"

RECURRENT = cases(f"""
    torch.lstm(f32(2, 5, 4), ({twice("f32(4, 2, 3)")}), [{twice(weights(4, 4))}, {twice(weights(4, 6))}], True, 2, 0.0, True, True, True)
    torch.lstm(f32(5, 2, 4), (f32(1, 2, 2), f32(1, 2, 3)), [{weights(4, 4, 2, False)}], False, 1, 0.0, True, False, False)
    torch.gru(f32(5, 2, 4), f32(2, 2, 3), [{twice(weights(3, 4))}], True, 1, 0.0, False, True, False)
    torch.rnn_tanh(f32(2, 5, 4), f32(2, 2, 3), [{weights(1, 4)}, {weights(1, 3)}], True, 2, 0.5, False, False, True)
    torch.rnn_relu(f32(5, 2, 4), f32(1, 2, 3), [{weights(1, 4)}], True, 1, 0.0, True, False, False)
    torch.lstm_cell(f32(2, 4), (f32(2, 3), f32(2, 3)), {weights(4, 4)})
    torch.gru_cell(f32(2, 4), f32(2, 3), {weights(3, 4, biases=False)})
    torch.rnn_tanh_cell(f32(2, 4), f32(2, 3), {weights(1, 4)})
""")
ATTENTIONS = [
    attention(SELF),
    attention(SELF, f"key_padding_mask={PADDING}, average_attn_weights=False"),
    attention(CROSS, "attn_mask=f32(4, 3, 5)", "f32(1, 1, 4), f32(1, 1, 4)", zeros=True),
    attention("f32(3, 4), f32(5, 4), f32(5, 4)"),
    attention(SELF, "need_weights=False") + "[0]",
    attention(SELF, f"need_weights=False, key_padding_mask={PADDING}, attn_mask=b8(3, 3).triu(1)") + "[0]",
    attention(SELF, "need_weights=False, attn_mask=torch.ones_like(b8(3, 3)).triu(1), is_causal=True") + "[0]",
]  # fmt: skip
OTHERS = cases("""
    F.conv1d(f32(2, 3, 7), f32(4, 3, 4), padding="same")
    F.cross_entropy(f32(4, 3), i64(4, values=[2, 0, -100, 1]), i64(3, low=1).float(), label_smoothing=0.2)
    F.cross_entropy(f32(2, 3, 4), f32(2, 3, 4).softmax(1), label_smoothing=0.2)
    F.binary_cross_entropy(f32(4, values=[0.0, 1.0, 0.5, 1.0]), i64(4, values=[0, 1, 1, 0]).float())
    F.kl_div(f32(2, 3), f32(2, 3, low=0.1), reduction="batchmean")
    F.embedding_bag(i64(3, 4, low=0, gaps=True), f32(3, 5), mode="max", padding_idx=-1)
    F.embedding_bag(i64(6, low=0), f32(3, 5), i64(4, values=[0, 2, 2, 6]), include_last_offset=True)
    F.embedding_bag(i32(3, 4, low=0), f32(3, 5), mode="sum", per_sample_weights=f32(3, 4))
    F.instance_norm(f32(2, 3, 4), f32(3).detach().clone(), f32(3, low=1).detach().clone(), f32(3), f32(3))
    F.interpolate(f32(2, 3, 4, 5, order=NHWC), scale_factor=1.7, mode="bicubic")
    F.pad(f32(2, 3, 4, 5, order=NHWC), (1, 2, 0, 1), "replicate")
    F.fold(f32(2, 8, 6), (3, 4), 2)
    f32(2, 3, values=[0.0, 2.0, 3.0, 0.0, 0.0, 1.0]).prod(1)
    torch._weight_norm(f32(3, 2, 4), f32(1, 1, 4), 2)
    torch.vdot(f32(3), f32(3, gaps=True))
    aten.cdist(f32(3, 4), f32(5, 4), 1.0)
    aten.grid_sampler(f32(2, 3, 4, 5), f32(2, 3, 3, 2), 2, 2, True)
    aten.adaptive_max_pool2d(f32(2, 3, 7, 5), [3, 4])
    (lambda x: (x.diagonal(1).mul_(2), x)[1])(f32(3, 4).clone())
""")


@pytest.mark.parametrize("source", RECURRENT + ATTENTIONS + OTHERS)
def test_types_values_and_gradients(source):
    torch.manual_seed(0)
    expect_types(source)
    expect_values(source)
    expect_derivative(source)


CLASSES = "i64(4, values=[2, 0, -100, 1])"
CHANCES = "f32(2, 2, values=[0.0, 1.0, 0.3, 0.9], order=(1, 0)), f32(2, 2, low=0, high=1)"


@pytest.mark.parametrize("reduction", [0, 1, 2])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_kernels_that_autograd_records_for_losses(reduction, is_weighted):
    def weight(length):
        return f"f32({length}, low=1).detach()" if is_weighted else None

    def grad(shape):
        return "f32()" if reduction else f"f32({shape})"

    operands = f"f32(4, 3, order=(1, 0)), {CLASSES}, {weight(3)}, {reduction}, -100"
    for source in (
        f"aten.nll_loss_forward.default({operands})",
        f"aten.nll_loss_backward.default({grad('4')}, {operands}, f32(low=1))",
        f"aten.binary_cross_entropy_backward.default({grad('2, 2')}, {CHANCES}, {weight(2)}, {reduction})",
    ):
        expect_types(source)
        expect_values(source)
    expect_derivative(f"aten.nll_loss_forward.default({operands})")


@pytest.mark.parametrize(
    "source",
    cases(f"""
        torch._native_multi_head_attention(*[f32(2, 3, 4)] * 3, {FUSED}, {PADDING}, True, True, 1)
        torch._native_multi_head_attention(f32(2, 3, 4), f32(2, 3, 4), f32(2, 3, 4), {FUSED}, None, False)[0]
        torch._transformer_encoder_layer_fwd(f32(2, 3, 4), {FUSED}, False, False, {FEED_FORWARD})
        torch._transformer_encoder_layer_fwd(f32(2, 3, 4), {FUSED}, True, True, {FEED_FORWARD}, b8(2, 2, 3, 3).triu(1).float() * -1e9, 2)
    """),
)
def test_fused_kernel_for_inference(source):
    expect_types(source)
    expect_values(source)


@pytest.mark.parametrize(
    "source",
    cases("""
        F.pad(f32(2, 3, 5), (1, 2))
        F.pad(f32(2, 3, 5), (1, 1), "reflect")
        F.interpolate(f32(2, 3, 5, 7), scale_factor=1.5)
        F.avg_pool1d(f32(2, 3, 9), 2)
        F.conv_transpose1d(f32(2, 3, 5), f32(3, 4, 7), stride=2)
    """)
    + RECURRENT[2:3],
)
def test_symbolic_types(source):
    expect_symbolic_types(source)


@pytest.mark.parametrize(
    "source", [RECURRENT[0], "F.interpolate(f32(2, 3, 4), 7)", "F.pad(f32(3), (1, 1))"]
)
def test_optimizing_leaves_a_fused_kernel_whole(source):
    assert len(expect_equivalent(Case(source), requires_grad=False)) == 1


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("source", "shared"),
    [
        (attention(SELF, "need_weights=False") + "[0]", ()),
        (attention(SELF) + "[0]", ()),
        ("torch.baddbmm(f32(2, 3, 5), f32(2, 3, 4), f32(2, 4, 5), alpha=2)", ()),
        ("torch.baddbmm(f32(5), f32(2, 3, 4), f32(2, 4, 5), beta=0.5)", (0,)),
        ("torch.baddbmm(f32(3, 1), f32(2, 3, 4), f32(2, 4, 5))", (2,)),
        ("f32(2, 3).prod(1)", ()),
        ("f32(2, 3).prod()", ()),
        ("F.conv_transpose2d(f32(2, 4, 3, 3), f32(4, 3, 2, 2), f32(6), 2, groups=2)", ()),
        ("F.conv_transpose2d(f32(2, 4, 3, 3), f32(4, 3, 2, 2), f32(3), 2)", (0,)),
        ("F.conv_transpose1d(f32(2, 4, 3), f32(4, 3, 2), f32(3), 2)", (1, 2)),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else None,
)
def test_siblings_are_batched(source, shared, requires_grad):
    expect_batching(source, shared=shared, requires_grad=requires_grad)


@pytest.mark.parametrize(
    ("inputs", "shared", "projections"), [(SELF, (0,), 2), (CROSS, (), 3)], ids=["one", "cross"]
)
def test_sibling_attentions_share_their_matmuls(inputs, shared, projections):
    case = Case(attention(inputs, "need_weights=False") + "[0]", copies=5, shared=shared)
    targets = expect_equivalent(case, requires_grad=True)
    assert sum("mm." in target for target in targets) == projections
    assert sum("attention" in target for target in targets) == 1


def test_average_pooling_of_volumes_is_widened_under_autocast():
    source = "F.avg_pool3d(bf16(1, 2, 4, 4, 4), 2)"
    expect_types(source, autocast=True)
    expect_derivative(source, autocast=True)


def test_stochastic_depth_draws_as_eager_does():
    expect_derivative("(lambda x: x * x.new_empty(16, 1).bernoulli_(0.6).div_(0.6))(f32(16, 3))")


def test_attention_with_dropout_draws_as_eager_does():
    source = attention(SELF).replace("0.0", "0.5") + "[0]"
    expect_equivalent(Case(source, copies=3), requires_grad=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("F.pad(f32(2, 3), (3, 0), 'reflect')", "too short"),
        ("F.pad(f32(3), (1, 1, 1, 1))", "does not fit"),
        ("F.interpolate(f32(2, 3, 4), 5, 2.0)", "either a size or scale factors"),
        ("F.glu(f32(2, 3))", "cannot be halved"),
        ("F.pixel_shuffle(f32(3, 2, 2), 2)", "no multiple of 4"),
        ("f32(3, 3).diagonal(0, 1, 1)", "two different axes"),
        ("aten._adaptive_avg_pool2d_backward(f32(2), f32(1, 2, 4, 4))", "as many axes"),
        ("aten.avg_pool2d_backward(f32(2, 3, 3), f32(2, 4, 4), [2], [2], [0], False, True, None)", "'grad_output' must be"),
        ("aten.max_pool2d_with_indices_backward(f32(2), f32(2, 4, 4), [2], [2], [0], [1], False, i64(2, 2, 2))", "'grad_output' must be"),
        ("aten.reflection_pad1d_backward(f32(5), f32(2, 3), [1, 1])", "'grad_output' must be"),
        ("aten.upsample_nearest1d_backward(f32(1, 2, 4), [4], [1, 3, 2])", "'grad_output' must be"),
        ("aten.embedding_dense_backward(f32(2, 3), i64(2), -1, -1, False)", "negative size"),
        ("aten.embedding_dense_backward(f32(2, 3), i64(4), 5, -1, False)", "a row for each index"),
        ("aten.nll_loss_forward(f32(4, 3), i64(2, low=0), None, 1, -100)", "'target' must be"),
    ],
)  # fmt: skip
def test_refusal(source, cause):
    expect_refusal(source, cause)
