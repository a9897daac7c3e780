"""Dropout, norms, convolution, pooling, attention and lookups against eager PyTorch."""

# ruff: noqa: E501  (a case is one line)

import pytest
from harness import (
    Case,
    cases,
    expect_batching,
    expect_lowering,
    expect_refusal,
    expect_symbolic_types,
    expect_types,
    expect_values,
)

IMAGES = [
    "f32(2, 4, 7, 6)",
    "f32(2, 4, 7, 6, order=NHWC)",
    "f32(2, 4, 7, 6, order=NHWC, gaps=True)",
    "f32(2, 4, 7, 6, order=(3, 2, 1, 0))",
]
STATISTICS = "f32(4), f32(4, low=1)"
HEADS = "f32(2, 4, 3, 8, order=(0, 2, 1, 3))"
KEYS = "f32(2, 4, 5, 8), f32(2, 4, 5, 8)"
ALL = "[True, True, True]"

# What users call. These are also differentiated.
LAYERS = [
    *(
        layer.format(x)
        for x in IMAGES
        for layer in cases("""
            F.layer_norm({}, (7, 6), f32(7, 6), f32(7, 6))
            F.rms_norm({}, (6,), f32(6))
            F.conv2d({}, f32(6, 2, 3, 2), f32(6), stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
            F.max_pool2d({}, 3, 2, 1)
            F.adaptive_avg_pool2d({}, (3, 4))
            F.adaptive_avg_pool2d({}, 1)
            F.batch_norm({}, None, None, f32(4), f32(4), training=True)
        """)
    ),
    *cases(f"""
        F.layer_norm(bf16(3, 8), (8,), f32(8), f32(8))
        F.layer_norm(f32(8), [8], eps=0.1)
        F.rms_norm(bf16(3, 8), (8,), eps=0.1)
        F.dropout(f32(2, 3), 0.5, training=False)
        F.dropout(f32(2, 3, order=(1, 0)), 1.0)
        F.conv2d(f32(2, 3, 5, 5), f32(4, 3, 3, 3, order=NHWC))
        F.conv2d(f32(3, 5, 5), f32(4, 3, 1, 1))
        F.conv1d(f32(2, 3, 9, order=(0, 2, 1)), f32(3, 1, 4), padding=3, groups=3)
        F.conv2d(f32(2, 3, 5, 5), f32(4, 3, 3, 2), padding='same', dilation=(1, 2))
        F.conv1d(f32(2, 3, 5), f32(4, 3, 2), padding='valid')
        F.conv1d(f32(2, 4, 5), f32(3, 4, 2, order=(0, 2, 1)))
        F.conv3d(f32(1, 2, 4, 4, 4), f32(2, 2, 2, 3, 1))
        aten.convolution(f32(2, 4, 3, 3), f32(4, 3, 2, 3), f32(6), [2], [1], [1], True, [1, 0], 2)
        F.max_pool2d(f32(2, 7, 6), (2, 3))
        F.max_pool2d(f32(1, 2, 5, 6), 2, 2, 1, ceil_mode=True)
        F.max_pool2d(f32(1, 2, 8, 8), 2, 3, dilation=2, ceil_mode=True)
        F.scaled_dot_product_attention({HEADS}, {KEYS})
        F.scaled_dot_product_attention({HEADS}, {KEYS}, is_causal=True, scale=0.1)
        F.scaled_dot_product_attention({HEADS}, {KEYS}, b8(2, 1, 3, 5))
        F.scaled_dot_product_attention({HEADS}, {KEYS}, f32(3, 5))
        F.scaled_dot_product_attention({HEADS}, {KEYS}, b8(4, 3, 5))
        F.scaled_dot_product_attention({HEADS}, f32(2, 2, 5, 8), f32(2, 2, 5, 8), enable_gqa=True)
        F.scaled_dot_product_attention({HEADS}, f32(2, 4, 5, 8), f32(2, 4, 5, 6))
        F.scaled_dot_product_attention(f32(3, 8), f32(5, 8), f32(5, 8))
        F.embedding(i64(2, 3, order=(1, 0), low=0), f32(3, 4, order=(1, 0)))
        F.embedding(i32(9, low=0), f32(3, 4), padding_idx=-1)
        F.embedding(i64(low=0), f32(3, 4), padding_idx=1)
    """),
]

# What writes, and what autograd calls.
INTERNALS = [
    *(
        layer.format(x, statistics=STATISTICS, all=ALL)
        for x in IMAGES
        for layer in cases("""
            F.batch_norm({0}, {statistics}, training=True, momentum=0.3)
            F.batch_norm({0}, {statistics}, f32(4), f32(4))
            aten.native_layer_norm({0}, [6], f32(6), None, 0.1)
            aten.max_pool2d_with_indices({0}, [3, 2], [2, 2], [1, 0])
            aten.native_layer_norm_backward({0}, {0}, [7, 6], f32(2, 4, 1, 1), f32(2, 4, 1, 1), f32(7, 6), f32(7, 6), {all})
            aten.native_batch_norm_backward({0}, {0}, f32(4), None, None, {statistics}, True, 0.1, {all})
            aten.native_batch_norm_backward({0}, {0}, None, {statistics}, None, None, False, 0.1, [True, False, False])
            aten.convolution_backward(f32(2, 6, 4, 3), {0}, f32(6, 2, 3, 3), [6], [2, 2], [1, 1], [1, 1], False, [0, 0], 2, {all})
            aten.max_pool2d_with_indices_backward(f32(2, 4, 3, 3), {0}, [2, 2], [2, 2], [0, 0], [1, 1], False, i64(2, 4, 3, 3, low=0, high=42))
        """)
    ),
    *cases(f"""
        aten.native_layer_norm(bf16(3, 8), [8], None, None, 0.1)
        aten.native_layer_norm(bf16(3, 8), [8], f32(8), f32(8), 0.1)
        aten.native_layer_norm_backward(f32(3, 8), f32(3, 8), [8], f32(3, 1), f32(3, 1), None, None, [True, False, False])
        aten.native_batch_norm(bf16(6, 4), f32(4), f32(4), {STATISTICS}, True, 0.1, 0.1)
        aten._native_batch_norm_legit(f32(6, 4), None, None, {STATISTICS}, True, 0.1, 0.1)
        aten._native_batch_norm_legit.no_stats(f32(6, 4), None, None, True, 0.1, 0.1)
        aten._native_batch_norm_legit_no_training(f32(6, 4), None, None, {STATISTICS}, 0.1, 0.1)
        aten._native_batch_norm_legit_functional(f32(6, 4), None, None, {STATISTICS}, True, 0.1, 0.1)
        aten.native_dropout(f32(2, 3, order=(1, 0)), 0.5, False)
        F.dropout(f32(2, 3), 1.0, inplace=True)
        prims._low_memory_max_pool_with_offsets(f32(1, 2, 7, 6), [3, 3], [2, 2], [1, 1], [1, 1], False)
        prims._low_memory_max_pool_offsets_to_indices(i8(1, 2, 3, 2, low=0, high=9), [3, 3], [7, 6], [2, 2], [0, 0], [1, 1])
        aten._scaled_dot_product_flash_attention_for_cpu({HEADS}, {KEYS}, attn_mask=f32(3, 5))
        aten._scaled_dot_product_flash_attention_for_cpu(bf16(2, 4, 3, 8), bf16(2, 2, 5, 8), bf16(2, 2, 5, 8))
        aten._scaled_dot_product_flash_attention_for_cpu_backward({HEADS}, {HEADS}, {KEYS}, {HEADS}, f32(2, 4, 3, order=(0, 2, 1), low=5, high=9), 0.0, True)
        aten._scaled_dot_product_flash_attention_for_cpu_backward({HEADS}, {HEADS}, f32(2, 2, 5, 8), f32(2, 2, 5, 8), {HEADS}, f32(2, 4, 3, order=(0, 2, 1), low=5, high=9), 0.0, False)
        aten.embedding_dense_backward(f32(2, 5, 4), i64(2, 5, low=0), 4, 1, True)
    """),
]


@pytest.mark.parametrize("source", LAYERS + INTERNALS)
def test_matches_eager(source):
    expect_types(source)
    expect_symbolic_types(source)
    expect_values(source)
    expect_lowering(source)


@pytest.mark.parametrize("source", LAYERS)
def test_keeps_gradients(source):
    expect_types(source, requires_grad=True)
    expect_lowering(source, requires_grad=True)


@pytest.mark.parametrize(
    "source",
    cases(f"""
        F.conv2d(f32(2, 3, 5, 5), f32(4, 3, 3, 3), f32(4))
        F.layer_norm(bf16(3, 8), (8,), f32(8), f32(8))
        F.scaled_dot_product_attention({HEADS}, {KEYS})
    """),
)
def test_under_autocast(source):
    expect_types(source, autocast=True)
    expect_lowering(source, requires_grad=True, autocast=True)


@pytest.mark.parametrize(
    "source",
    [
        *(f"F.dropout({x}, 0.25)" for x in [*IMAGES, "f32(4, 5, broadcast=0)"]),
        *(f"aten.native_dropout({x}, 0.25, None)" for x in IMAGES),
        *(f"F.avg_pool2d({x}, 3, 2, 1, ceil_mode=True)" for x in IMAGES),
        *cases(f"""
            F.scaled_dot_product_attention({HEADS}, {KEYS}, dropout_p=0.5)
            F.embedding(i64(9, low=0), f32(3, 4), max_norm=1.0)
            F.embedding_bag(i64(2, 3, low=0), f32(3, 4), mode='sum', per_sample_weights=f32(2, 3))
            F.embedding_bag(i64(5, low=0), f32(3, 4), i64(3, values=[0, 2, 5]), padding_idx=-1)
            F.embedding_bag(i64(5, low=0), f32(3, 4), i64(3, values=[0, 2, 5]), include_last_offset=True)
        """),
    ],
)
def test_without_the_evaluator(source):
    expect_types(source)
    expect_lowering(source)


def test_instance_norm_keeps_its_hidden_write():
    expect_lowering(f"(F.instance_norm(f32(2, 4, 5), {STATISTICS}), f32(3).exp())[1]")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("torch.dropout(f32(3), 1.5, True)", "rate must be from 0 to 1"),
        ("F.layer_norm(f32(3, 8), (4,))", r"does not end in \[4\]"),
        ("F.layer_norm(f32(3, 8), (8,), f32(1))", r"'weight' must be \[8\]"),
        ("F.batch_norm(f32(3, 4), None, None)", "needs running statistics"),
        ("F.batch_norm(f32(3, 4), f32(3), f32(3))", r"'running_mean' must be \[4\]"),
        ("F.conv2d(f32(1, 3, 5, 5), f32(4, 2, 3, 3))", "2 channels, not 3"),
        ("F.conv2d(f32(1, 3, 2, 2), f32(4, 3, 3, 3))", "does not fit"),
        ("F.conv2d(f32(1, 3, 5, 5), f32(4, 3, 3, 3), stride=0)", "must be positive"),
        ("F.conv2d(f32(1, 3, 5, 5), f32(4, 1, 3, 3), groups=3)", "cannot form 3 groups"),
        ("F.max_pool2d(f32(1, 3, 5, 5), 2, padding=2)", "over half"),
        ("F.embedding(f32(3), f32(3, 4))", "must be int64 or int32"),
        (f"F.scaled_dot_product_attention(f32(2, 4, 3, 7), {KEYS})", "7 and 8 differ"),
    ],
)
def test_refuses(source, cause):
    expect_refusal(source, cause)


@pytest.mark.parametrize("shared", [(), (0,), (1,), (1, 2)])
@pytest.mark.parametrize(
    "source",
    cases("""
        F.layer_norm(f32(2, 3, 8), (8,), f32(8), f32(8))
        F.layer_norm(f32(3, 8), (3, 8), f32(3, 8))
        F.layer_norm(f32(3, 8), (8,), bias=f32(8))
        F.layer_norm(bf16(3, 8), (8,), bf16(8), bf16(8))
        F.layer_norm(bf16(3, 8), (8,), f32(8), f32(8))
    """),
)
def test_batches_layer_norms(source, shared):
    expect_batching(source, shared=shared, requires_grad=source.count("bf16") == 0)


def test_batched_dropouts_of_one_tensor_draw_separate_masks():
    case = Case("F.dropout(f32(256, low=1), 0.5)", copies=5, shared=(0,))
    module, document = case.optimize()
    (stacked,), (x,) = case.run(module)
    assert (
        sum(
            "dropout" in node.get("target", "")
            for node in document["nodes"]
            if node["op"] == "call_function"
        )
        == 1
    )
    assert ((stacked == 0) | (stacked == 2 * x)).all()
    assert len((stacked != 0).unique(dim=0)) == 5
