"""Each operator that PyTorch tags as Core ATen has its types, its values and its gradients."""

# ruff: noqa: E501  (a case is one line)

import pytest
import torch
from harness import (
    Case,
    cases,
    evaluate_beside_eager,
    expect_derivative,
    expect_types,
    expect_values,
)

from core_aten import core_operators

CORE = {str(op).removeprefix("aten."): op for op in core_operators()}
# The evaluator has no complex numbers, and only data say how long the result of nonzero is.
INCOMPLETE = {"_fft_c2r.default", "_fft_r2c.default", "nonzero.default"}

X = "f32(2, 3, low=0.2, high=0.8)"
IMAGE, VOLUME, VECTOR = "f32(2, 4, 5, 4)", "f32(2, 2, 4, 5, 4)", "f32(4)"
FROZEN, INDEX = "f32(4, low=1).detach()", "i64(2, 3, low=0)"
WINDOW = "[2, 1], [1, 0], [1, 1], False, [0, 0], 2"

# The arguments of the operators that those below do not suit.
ARGUMENTS = dict(
    line.split(maxsplit=1)
    for line in cases(f"""
        _adaptive_avg_pool2d.default {IMAGE}, [3, 2]
        _adaptive_avg_pool2d_backward.default f32(2, 4, 3, 2), {IMAGE}
        _adaptive_avg_pool3d.default {VOLUME}, [3, 2, 5]
        _cdist_forward.default f32(2, 3, 4), f32(5, 4), 2.0, None
        _embedding_bag.default f32(3, 4), i64(5, low=0), i64(3, values=[0, 2, 2]), False, 2
        _local_scalar_dense.default f32(1)
        _native_batch_norm_legit.default {IMAGE}, {VECTOR}, {VECTOR}, {FROZEN}.clone(), {FROZEN}.clone(), True, 0.1, 1e-5
        _native_batch_norm_legit.no_stats {IMAGE}, {VECTOR}, {VECTOR}, True, 0.1, 1e-5
        _native_batch_norm_legit_no_training.default {IMAGE}, {VECTOR}, {VECTOR}, {FROZEN}, {FROZEN}, 0.1, 1e-5
        acosh.default f32(2, 3, low=1.5)
        adaptive_avg_pool1d.default f32(2, 3, 7), [3]
        addmm.default {VECTOR}, {X}, f32(3, 4)
        arange.start_step 1, 9, 2
        as_strided.default f32(3, 4, order=(1, 0)), [2, 5], [3, 2]
        atan2.out {X}.detach(), {X}.detach(), out={X}.detach().clone()
        avg_pool1d.default f32(2, 3, 7), [3], [2], [1]
        avg_pool2d.default {IMAGE}, [3, 2], [2, 2], [1, 0], True, False
        avg_pool2d_backward.default f32(2, 4, 3, 2), {IMAGE}, [3, 2], [2, 2], [1, 0], True, False, None
        avg_pool3d.default {VOLUME}, [2, 3, 2], [1, 2, 2], [1, 1, 0], False, True, 5
        bmm.default f32(2, 2, 3), f32(2, 3, 4)
        cat.default [{X}, {X}], 1
        clamp.Tensor {X}, f32(3)
        clamp.default {X}, 0.5
        col2im.default f32(2, 8, 12), [5, 4], [2, 2], [1, 2], [1, 1], [2, 1]
        constant_pad_nd.default {X}, [2, -1, 1, 0], 1.5
        convolution.default {IMAGE}, f32(6, 2, 3, 2), f32(6), {WINDOW}
        convolution_backward.default f32(2, 6, 3, 3), {IMAGE}, f32(6, 2, 3, 2), [6], {WINDOW}, [True, True, True]
        diagonal.default f32(3, 2, 4), 1, 2, 0
        embedding.default f32(3, 4), {INDEX}
        embedding_dense_backward.default f32(2, 3, 4), {INDEX}, 3, 1, False
        empty_strided.default [2, 3], [1, 2]
        grid_sampler_2d.default {IMAGE}, f32(2, 3, 3, 2, low=-1.5, high=1.5), 0, 0, False
        index.Tensor {X}, [None, {INDEX}]
        index_put.default {X}, [i64(1, values=[1])], f32(3)
        index_select.default {X}, 1, i64(4, low=0)
        masked_scatter.default {X}, b8(3), f32(7)
        max_pool2d_with_indices.default {IMAGE}, [2, 2]
        max_pool2d_with_indices_backward.default f32(1, 1, 2), f32(1, 2, 4), [2, 2], [2, 2], [0, 0], [1, 1], False, i64(1, 1, 2, values=[5, 2])
        max_pool3d_with_indices.default {VOLUME}, [2, 3, 2], [1, 2, 2], [1, 1, 0]
        mm.default {X}, f32(3, 4)
        native_dropout.default {X}, 0.0, True
        native_group_norm.default {IMAGE}, {VECTOR}, {VECTOR}, 2, 4, 20, 2, 1e-5
        native_group_norm_backward.default {IMAGE}, {IMAGE}, f32(2, 2), f32(2, 2), {VECTOR}, 2, 4, 20, 2, [True, True, True]
        native_layer_norm.default {IMAGE}, [4], {VECTOR}, {VECTOR}, 1e-5
        native_layer_norm_backward.default f32(3, 4), *(lambda x: (x, [4], x.detach().mean(1, True), (x.detach().var(1, False, True) + 0.5).rsqrt()))(f32(3, 4)), {VECTOR}, {FROZEN}, [True, True, True]
        permute.default {X}, [1, 0]
        randperm.default 5
        reflection_pad1d.default {X}, [2, 1]
        reflection_pad2d.default {IMAGE}, [2, 1, 0, 3]
        reflection_pad3d.default {VOLUME}, [2, 1, 0, 3, 1, -1]
        repeat.default {X}, [2, 1, 2]
        replication_pad2d.default {IMAGE}, [5, 1, 0, 3]
        replication_pad3d.default {VOLUME}, [5, 1, 0, 3, 1, -1]
        resize_.default {X}.detach().clone(), [2, 2]
        scatter.src {X}, 1, i64(2, 1, low=0), f32(2, 1)
        scatter_reduce.two {X}, 1, {INDEX}, {X}, "mean"
        select.int {X}, 1, 2
        select_scatter.default {X}, f32(2), 1, 2
        split_with_sizes.default {X}, [1, 2], 1
        sym_storage_offset.default {X}[1]
        upsample_bilinear2d.vec {IMAGE}, None, False, [1.5, 2.0]
        upsample_nearest2d.vec {IMAGE}, [7, 3], None
        where.self b8(3), {X}, {X}
    """)
)
BY_NAME = {"dim": "1", "dims": "1", "index": INDEX, "size": "[2, 3]", "rounding_mode": "'floor'"}
BY_TYPE = {"Tensor": X, "number": "2", "int": "2", "bool": "False"}


def argument_for(op, parameter):
    value = BY_NAME.get(parameter.name) or BY_TYPE[str(parameter.type)]
    if value == X and "bitwise" in str(op):
        value = "i64(2, 3)"
    if "List" in str(parameter.type) and not value.startswith("["):
        value = f"[{value}]"
    return f"{parameter.name}={value}" if parameter.kwarg_only else value


def call_of(name):
    op = CORE[name]
    required = [each for each in op._schema.arguments if not each.has_default_value()]
    arguments = ARGUMENTS.get(name) or ", ".join(argument_for(op, each) for each in required)
    call = f"call(aten.{name}, {arguments})"
    # The other results have shapes that differ from kernel to kernel.
    return f"{call}[0]" if name == "_embedding_bag.default" else call


def has_gradient(source):
    try:
        results, _ = Case(source).run(requires_grad=True)
        tracked = [y for y in results if torch.is_tensor(y) and y.requires_grad]
        sum(y.sum() for y in tracked).backward()
    except (RuntimeError, AttributeError):
        return False
    return True


def test_at_least_98_percent_are_complete():
    assert CORE.keys() >= INCOMPLETE
    assert len(INCOMPLETE) <= 0.02 * len(CORE)


@pytest.mark.parametrize("name", sorted(CORE.keys() - INCOMPLETE))
def test_operator(name):
    torch.manual_seed(0)
    source = call_of(name)
    if name.startswith(("empty", "rand")):  # No values are the right ones, but there must be some.
        expect_types(source)
        return expect_values(f"{source}.nan_to_num() * 0")
    expect_types(source)
    expect_values(source)
    if has_gradient(source):
        expect_derivative(source)


def test_most_operators_have_gradients_to_compare():
    assert sum(has_gradient(call_of(name)) for name in CORE.keys() - INCOMPLETE) > 125


def test_nonzero_is_evaluated():
    assert evaluate_beside_eager(Case("i64(3, 4, low=-1, high=2).nonzero()")) == []
