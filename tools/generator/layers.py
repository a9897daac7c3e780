"""One step of one sibling: the calls that models are made of."""

from collections.abc import Callable
from typing import Any

import torch

from generator import rare_layers, views
from generator.builder import Builder, UnfitError, Value
from generator.program import F, Size

Layer = Callable[[Builder, Value], Any]

_UNARY: list[tuple[Any, ...]] = [
    *((target,) for target in ("torch.relu", ".relu", "torch.tanh", ".sigmoid", "torch.sin")),
    *((target,) for target in ("operator.neg", ".abs", f"{F}gelu", f"{F}silu", f"{F}softplus")),
    (f"{F}leaky_relu", 0.1),
    (f"{F}leaky_relu", 0.3),
    (".clamp", -0.5, 0.75),
    ("torch.nan_to_num",),
]


def _weight(b: Builder, x: Value, *shape: Size, chance: float = 1) -> Value | None:
    return b.operand(shape, x.dtype, scale=0.5) if b.chance(chance) else None


def _width(b: Builder) -> int:
    return b.weighted({1: 2, 2: 3, 3: 2, 4: 4})


def linear(b: Builder, x: Value) -> Any:
    width = _width(b)
    weight = _weight(b, x, width, x.length(-1))
    return b.call(f"{F}linear", x, weight, _weight(b, x, width, chance=0.7))


def product(b: Builder, x: Value) -> Any:
    inner, width, batch = x.length(-1), _width(b), x.shape[:-2]
    factors = {"beta": b.choose([1, 1, 0, 0.5]), "alpha": b.choose([1, 1, 2])}
    match b.choose(["matmul", "batched", "added", "vector", "left", "einsum"]):
        case "batched":
            target = {2: "torch.mm", 3: "torch.bmm"}.get(x.rank, "torch.matmul")
            return b.call(target, x, _weight(b, x, *batch, inner, width))
        case "added":
            bias, target = _weight(b, x, width), "torch.baddbmm" if batch else "torch.addmm"
            return b.call(target, bias, x, _weight(b, x, *batch, inner, width), **factors)
        case "vector":
            return b.call(".matmul", x, _weight(b, x, inner))
        case "left":
            return b.call("torch.matmul", _weight(b, x, width, x.length(-2)), x)
        case "einsum":
            equation = b.choose(["...i,ij->...j", "...i,ij->j...", "...i,ij->...ij"])
            return b.call("torch.einsum", equation, x, _weight(b, x, inner, width))
    return b.call("operator.matmul", x, _weight(b, x, inner, width))


def unary(b: Builder, x: Value) -> Any:
    target, *rest = b.choose(_UNARY)
    return b.call(target, x, *rest)


def broadcastable(b: Builder, x: Value) -> Any:
    kind = b.weighted({"number": 3, "same": 4, "row": 3, "ones": 2, "0-d": 1, "larger": 1})
    dtype = b.choose([x.dtype] * 12 + [torch.float64, torch.float32, torch.int64])
    shapes: dict[str, tuple[Size, ...]] = {
        "same": x.shape,
        "row": x.shape[-1:],
        "ones": tuple(1 if b.chance(0.5) else size for size in x.shape),
        "0-d": (),
        "larger": (2, *x.shape),
    }
    return b.operand(shapes[kind], dtype) if kind in shapes else b.choose([0, 1, 2, 0.5, -1.0, 1.0])


def binary(b: Builder, x: Value) -> Any:
    target = b.choose(["operator.add", "operator.mul", "operator.sub", "torch.add", ".mul"])
    operands = [x, broadcastable(b, x)]
    if b.chance(0.2) and target.startswith("operator"):
        operands.reverse()
    return b.call(
        target, *operands, **({"alpha": b.choose([1, 2])} if target == "torch.add" else {})
    )


def masked(b: Builder, x: Value) -> Any:
    shape = x.shape[b.choose(range(x.rank + 1)) :]
    mask = b.operand(shape, torch.bool) if b.chance(0.7) else b.call("operator.gt", x, 0.1)
    if b.chance(0.5):
        return b.call(".masked_fill", x, mask, b.choose([0, -1.5]))
    return b.call("torch.where", mask, x, broadcastable(b, x))


def reduction(b: Builder, x: Value) -> Any:
    axis = b.axis(x.rank)
    target = b.choose([".sum", ".sum", ".mean", ".amax", ".softmax", ".log_softmax", ".cumsum"])
    if target.endswith(("softmax", "cumsum")):
        return b.call(target, x, axis)
    return b.call(target, x, b.choose([axis, axis, [0, -1]]), keepdim=b.chance(0.3))


def mixture(b: Builder, x: Value) -> Any:
    axis = b.choose(range(x.rank))
    lone = b.choose([other for other in range(x.rank) if other != axis])
    gate = _weight(b, x, *(1 if i == lone else size for i, size in enumerate(x.shape)))
    return b.call(".sum", b.call("operator.mul", gate, x), axis)


def layer_norm(b: Builder, x: Value) -> Any:
    shape = [x.length(axis) for axis in range(-b.choose([1, 1, 1, 2]), 0)]
    weight, eps = _weight(b, x, *shape, chance=0.8), b.choose([0.1, 0.1, 0.5])
    if b.chance(0.25):
        return b.call(f"{F}rms_norm", x, shape, weight, eps)
    return b.call(f"{F}layer_norm", x, shape, weight, _weight(b, x, *shape, chance=0.8), eps)


def per_channel(b: Builder, x: Value) -> Any:
    channels, kind = x.length(1), b.choose(["batch", "batch", "group", "prelu"])
    if kind == "prelu":
        return b.call(f"{F}prelu", x, _weight(b, x, b.choose([1, channels])))
    affine = [_weight(b, x, channels, chance=0.85) for _ in range(2)]
    if kind == "group":
        return b.call(f"{F}group_norm", x, b.choose([1, 2]), *affine, 0.1)
    if not x.dtype.is_floating_point:
        raise UnfitError  # PyTorch refuses it too, unless it is empty.
    if any(each and not each.example.is_contiguous() for each in affine):
        raise UnfitError  # PyTorch's backward reads such a weight out of bounds.
    traits = {"role": "buffer", "requires_grad": False, "layout": "dense", "bound": 1}
    statistics = [b.operand([channels], x.dtype, **traits) for _ in range(2)]
    b.values += statistics * b.chance(0.1)
    settings = {"training": b.chance(0.5), "momentum": b.choose([0.1, 0.5]), "eps": 0.1}
    return b.call(f"{F}batch_norm", x, *statistics, *affine, **settings)


def convolution(b: Builder, x: Value) -> Any:
    if x.rank not in (3, 4) or 0 in x.shape:
        raise UnfitError
    groups, kernel = b.weighted({1: 4, 2: 1}), [b.choose([1, 2, 3])] * (x.rank - 2)
    weight = _weight(b, x, (width := groups * _width(b)), x.length(1) // groups, *kernel)
    settings = {"stride": b.choose([1, 1, 2]), "padding": b.choose([0, 1]), "groups": groups}
    return b.call(f"{F}conv{x.rank - 2}d", x, weight, _weight(b, x, width, chance=0.7), **settings)


def attention(b: Builder, x: Value) -> Any:
    keys, values = (_weight(b, x, *x.shape) if b.chance(0.7) else x for _ in range(2))
    settings = {"is_causal": b.chance(0.4), "scale": b.choose([None, None, 0.5])}
    return b.call(f"{F}scaled_dot_product_attention", x, keys, values, **settings)


def embedding(b: Builder, x: Value) -> Any:
    height, width = b.choose([3, 3, 5]), x.length(-1)
    table = b.operand([height, width], x.dtype, role="parameter")
    if x.rank == 2 and b.chance(0.4):
        ids = b.add_input([x.shape[0], 2], torch.int64, bound=height, role="buffer")
        found = b.call(f"{F}embedding_bag", ids, table, mode=b.choose(["sum", "mean", "max"]))
    else:
        ids = b.add_input(x.shape[:-1], torch.int64, bound=height, role="buffer")
        found = b.call(f"{F}embedding", ids, table, b.choose([None, None, 0, 1]))
    return found if b.chance(0.7) else b.call("operator.add", x, found)


def dropout(b: Builder, x: Value) -> Any:
    rate, trains = b.choose([0.0, 0.25, 0.25, 0.5]), b.chance(0.8)
    # Two runs in PyTorch share their masks only where all is dropped.
    return b.call(f"{F}dropout", x, rate if b.draws or not trains else float(rate > 0), trains)


def write(b: Builder, x: Value) -> Any:
    target = b.choose([".relu_", ".add_", ".mul_", "operator.iadd", ".copy_", ".fill_", "flag"])
    if target == "flag":
        return b.call(f"{F}relu", x, inplace=True)
    if target in (".relu_", ".fill_"):
        return b.call(target, x, *[0.5] * (target == ".fill_"))
    other = broadcastable(b, x)
    if isinstance(other, Value) and other is not x and other.shares_memory(x):
        raise UnfitError  # PyTorch leaves the result open.
    return b.call(target, x, other)


def _counted(b: Builder, x: Value) -> Any:
    """A step counter beside the work, as batch norm has."""
    b.call(".add_", b.add_input([], torch.int64, role="buffer"), b.choose([1, 1, 2]))
    return x


LAYERS: dict[Layer, int] = {
    linear: 14,
    product: 7,
    unary: 10,
    binary: 10,
    masked: 3,
    reduction: 5,
    mixture: 2,
    layer_norm: 4,
    per_channel: 4,
    convolution: 4,
    attention: 2,
    embedding: 3,
    dropout: 3,
    write: 5,
    _counted: 1,
    views.any_view: 12,
    views.cast: 2,
    rare_layers.any_layer: 24,
}
