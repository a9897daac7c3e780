"""The rest of the op table, in the forms that models use. Operands stay where results are tame."""

from typing import Any

import torch

from generator.builder import Builder, UnfitError, Value
from generator.program import F, Size

_ANYWHERE: list[tuple[Any, ...]] = [
    *((F + name,) for name in ("elu", "selu", "celu", "mish", "hardswish", "hardsigmoid")),
    *((F + name,) for name in ("relu6", "hardtanh", "logsigmoid", "softshrink", "glu")),
    *((name,) for name in (".erf", "torch.erfc", ".cos", ".atan", "torch.asinh", ".square")),
    *((name,) for name in (".sigmoid_", ".tanh_", ".neg_", ".abs_", f"{F}elu_", ".zero_")),
    ("operator.pow", 2),
    (".clamp_min", 0),
    (".clamp_max", 0.5),
    (".clamp_", -1, 1),
    ("torch.rsub", 1),
    ("operator.truediv", 2),
    (".div_", 4),
    ("torch.zeros_like",),
    ("torch.full_like", 0.5),
]
_NEAR_ONE = (".exp", ".exp2", ".expm1", ".log", ".log2", ".log1p", ".sqrt", ".rsqrt", ".reciprocal")


def _near_one(b: Builder, x: Value) -> Any:
    return b.call("operator.add", b.call(".sigmoid", x), 0.5)


def _like(b: Builder, x: Value) -> Value:
    return b.operand(b.choose([x.shape, x.shape, x.shape[-1:]]), x.dtype)


def _indices(b: Builder, shape: list[Size], bound: int) -> Value:
    if bound == 0:
        raise UnfitError
    return b.add_input(shape, torch.int64, bound=bound, role="buffer")


def activation(b: Builder, x: Value) -> Any:
    if b.chance(0.3):
        return b.call(b.choose(_NEAR_ONE), _near_one(b, x))
    if b.chance(0.1):
        return b.call(f"{F}gelu", x, approximate="tanh")
    target, *rest = b.choose(_ANYWHERE)
    return b.call(target, x, *rest)


def formula(b: Builder, x: Value) -> Any:
    y = _like(b, x)
    match b.choose(["plain", "plain", "positive", "lerp", "addcmul", "addcdiv", "compare"]):
        case "plain":
            return b.call(b.choose(["torch.maximum", "torch.minimum", "torch.logaddexp"]), x, y)
        case "positive":
            return b.call(b.choose(["operator.truediv", ".div", "torch.atan2"]), x, _near_one(b, y))
        case "lerp":
            return b.call("torch.lerp", x, y, 0.25 if b.chance(0.5) else _like(b, x))
        case "addcmul":
            return b.call("torch.addcmul", x, y, _like(b, x), value=b.choose([1, 0.5]))
        case "addcdiv":
            return b.call("torch.addcdiv", y, x, _near_one(b, y), value=b.choose([1, 0.5]))
    mask = b.call(b.choose([".lt", ".ge"]), y, 0.2)
    return b.call("operator.mul", x, b.call("operator.invert", mask) if b.chance(0.3) else mask)


def statistic(b: Builder, x: Value) -> Any:
    axis, keeps = b.axis(x.rank), b.chance(0.5)
    match b.choose(["plain", "variance", "norm", "normalize", "extreme", "order"]):
        case "plain":
            return b.call(b.choose([".logsumexp", ".amin", ".prod"]), x, axis, keepdim=keeps)
        case "variance":
            settings = {"correction": b.choose([0, 1]), "keepdim": keeps}
            if b.chance(0.5):
                return b.call(".var", x, axis, **settings)
            return b.call("operator.add", *b.call("torch.var_mean", x, axis, **settings))
        case "norm":
            order = b.choose([1, 2, 2, 3])
            return b.call("torch.linalg.vector_norm", _near_one(b, x), order, axis, keepdim=keeps)
        case "normalize":
            return b.call(f"{F}normalize", x, dim=axis, eps=0.1)
        case "extreme":
            return _without_indices(b, b.call(b.choose([".max", ".min"]), x, axis, keeps))
    return _without_indices(b, b.call("torch.sort", x, dim=axis, descending=keeps, stable=True))


def _without_indices(b: Builder, results: list[Value]) -> Value:
    """Rounding may break a tie either way."""
    b.unread.pop(results[1].name)
    b.values.remove(results[1])
    return results[0]


def indexing(b: Builder, x: Value) -> Any:
    axis = b.choose(range(x.rank))
    length, count = x.length(axis), b.choose([1, 2, 3])
    shape = [*x.shape[:axis], count, *x.shape[axis + 1 :]]
    before = [slice(None)] * axis
    match b.choose(["gather", "select", "subscript", "scatter", "add", "fill", "slice"]):
        case "gather":
            return b.call(".gather", x, axis, _indices(b, shape, length))
        case "select":
            return b.call(".index_select", x, axis, _indices(b, [count], length))
        case "subscript":
            return b.call("operator.getitem", x, (*before, _indices(b, [count], length)))
        case "scatter":
            target = b.choose([".scatter_add", ".scatter_add_"])
            return b.call(target, x, axis, _indices(b, shape, length), b.add_input(shape, x.dtype))
        case "add":
            places = _indices(b, [count], length)
            return b.call(".index_add", x, axis, places, b.operand(shape, x.dtype))
        case "fill":
            target = b.choose([".index_fill", ".index_fill_"])
            return b.call(target, x, axis, _indices(b, [count], length), 0.5)
    return b.call("torch.slice_scatter", x, b.operand(shape, x.dtype), axis, 0, count)


def rearrangement(b: Builder, x: Value) -> Any:
    if 0 in x.shape:
        raise UnfitError  # PyTorch then skips some of its checks.
    axis, amount = b.axis(x.rank), b.choose([1, 2, 2, -1])
    calls: list[tuple[Any, ...]] = [
        (".flip", x, [axis]),
        (".roll", x, amount, axis),
        (".repeat", x, [*[1] * (x.rank - 1), amount]),
        (".repeat_interleave", x, amount, axis),
        (b.choose([".tril", ".triu"]), x, amount - 1),
        (".diagonal", x, amount - 1, -2, -1),
        ("torch.diag_embed", x),
        (".unfold", x, -1, 2, amount),
        (".unflatten", x, -1, (amount, -1)),
        ("torch.diff", x, 1, -1),
        (b.choose(["torch.hstack", "torch.vstack"]), [x, x]),
        (b.choose([".view_as", ".reshape_as", ".expand_as", ".type_as"]), x, x),
        (f"{F}pad", x, (amount, b.choose([0, 1])), "constant", b.choose([0.0, 0.5])),
        (f"{F}pad", x, (abs(amount), 1), b.choose(["reflect", "replicate", "circular"])),
        (b.choose([f"{F}pixel_shuffle", f"{F}pixel_unshuffle"]), x, 2),
    ]
    return b.call(*b.choose(calls))


def image(b: Builder, x: Value) -> Any:
    if x.rank not in (3, 4) or 0 in x.shape:
        raise UnfitError
    axes, size = x.rank - 2, b.choose([1, 2, 2, 3])
    match b.choose(["pool", "pool", "adaptive", "resize", "transposed", "instance"]):
        case "pool":
            target = f"{F}{b.choose(['max', 'avg'])}_pool{axes}d"
            padding = b.choose([0, size // 2])
            return b.call(target, x, size, b.choose([1, 2]), padding, ceil_mode=b.chance(0.3))
        case "adaptive":
            return b.call(f"{F}adaptive_{b.choose(['max', 'avg', 'avg'])}_pool{axes}d", x, size)
        case "resize":
            mode = b.choose(["nearest", "nearest-exact", ["linear", "bilinear"][axes - 1]])
            wanted = {"size": size} if b.chance(0.5) else {"scale_factor": b.choose([2, 1.5])}
            return b.call(f"{F}interpolate", x, mode=mode, **wanted)
        case "transposed":
            weight = b.operand([x.length(1), 2, *[size] * axes], x.dtype, scale=0.5)
            bias = b.operand([2], x.dtype) if b.chance(0.5) else None
            return b.call(f"{F}conv_transpose{axes}d", x, weight, bias, b.choose([1, 2]))
    return b.call(f"{F}instance_norm", x, eps=0.1)


def loss(b: Builder, x: Value) -> Any:
    settings: dict[str, Any] = {"reduction": b.choose(["mean", "mean", "sum", "none"])}
    kind = b.choose(["labels", "labels", "labels", "soft", "distance", "binary", "divergence"])
    if kind == "distance":
        target = b.choose(["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"])
        return b.call(F + target, x, b.operand(x.shape, x.dtype), **settings)
    if kind == "labels":
        classes = x.length(1)
        labels = _indices(b, [x.shape[0], *x.shape[2:]], classes)
        if b.chance(0.3):
            traits = {"bound": 1, "requires_grad": False, "layout": "dense"}
            settings["weight"] = b.add_input([classes], x.dtype, **traits)
        settings["ignore_index"] = b.choose([-100, -100, 0])
        if b.chance(0.2):
            return b.call(f"{F}nll_loss", b.call(".log_softmax", x, 1), labels, **settings)
        smoothing = b.choose([0.0, 0.0, 0.1])
        return b.call(f"{F}cross_entropy", x, labels, label_smoothing=smoothing, **settings)
    targets = b.call(".sigmoid", b.operand(x.shape, x.dtype))
    names = {"soft": "cross_entropy", "binary": "binary_cross_entropy_with_logits"}
    return b.call(F + names.get(kind, "kl_div"), x, targets, **settings)


def cell(b: Builder, x: Value) -> Any:
    if x.rank != 2:
        raise UnfitError
    width, inner = b.choose([2, 3]), x.length(1)
    state = b.operand([x.shape[0], width], x.dtype)
    gates = b.choose([1, 3, 4, 0])
    if gates == 0:
        return b.call(f"{F}bilinear", x, state, b.operand([2, inner, width], x.dtype, scale=0.5))
    shapes = [[gates * width, inner], [gates * width, width], [gates * width], [gates * width]]
    weights = [b.operand(shape, x.dtype, scale=0.5) for shape in shapes]
    if gates == 4:
        return b.call("torch.lstm_cell", x, [state, state], *weights)[0]
    return b.call("torch.gru_cell" if gates == 3 else "torch.rnn_tanh_cell", x, state, *weights)


_LAYERS = {
    activation: 5,
    formula: 3,
    statistic: 3,
    indexing: 3,
    rearrangement: 4,
    image: 3,
    loss: 2,
    cell: 1,
}


def any_layer(b: Builder, x: Value) -> Any:
    return b.weighted(_LAYERS)(b, x)
