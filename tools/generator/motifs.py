"""The shapes of program that the passes look for, each often a little off."""

from collections.abc import Sequence
from typing import Any

import torch

from generator import layers, rare_layers, views
from generator.builder import Builder, Value
from generator.program import F, Program, Rows, Size

# More choices than any layer makes.
_SCRIPT_LENGTH = 64


def _fresh(b: Builder) -> Value:
    return b.add_input(b.any_shape(), b.dtype)


def _subject(b: Builder) -> Value:
    return _fresh(b) if b.chance(0.2) else b.any_value()


def _apply_to_each(b: Builder, layer: layers.Layer, members: Sequence[Value]) -> list[Value]:
    script = [b.random.random() for _ in range(_SCRIPT_LENGTH)]
    odd = b.choose(range(len(members))) if b.chance(0.35) else None
    results = list(members)
    for position, member in enumerate(members):
        own = list(script)
        if position == odd:
            for place in b.random.sample(range(12), 3):  # The extremes are the rare choices.
                own[place] = b.choose([0.001, 0.999, b.random.random()])
        with b.following(own), b.attempt():
            results[position] = layer(b, member)
        if b.chance(0.03):
            with b.attempt():
                b.choose([hazard, single])(b)
    return results


def _members(b: Builder) -> tuple[list[Value], int]:
    x, count = _subject(b), b.choose([2, 2, 3, 3, 4, 5])
    match b.weighted({"shared": 3, "pieces": 5, "inputs": 2, "alike": 1}):
        case "shared":
            return [x] * count, -1
        case "inputs":
            return [b.add_input(x.shape, x.dtype) for _ in range(count)], -1
        case "alike":
            return [value for value in b.values if value.shape == x.shape][-count:], 0
    axis = b.axis(x.rank)
    return views.disordered(b, views.pieces(b, x, axis)), axis


def _fill_buffer(b: Builder, parts: Sequence[Value]) -> None:
    axis, sizes = b.choose(range(parts[0].rank + 1)), b.sizes(parts[0])
    sizes.insert(axis, len(parts) + b.chance(0.1))
    buffer = b.call(".new_zeros", parts[0], sizes)
    for position, part in enumerate(parts):
        index = (*[slice(None)] * axis, 0 if b.chance(0.03) else position)
        b.call("operator.setitem", buffer, index, part)
    b.unread[buffer.name] = buffer


def _add_up(b: Builder, parts: Sequence[Value]) -> None:
    total: Any = b.choose([0, None, None])
    for part in parts:
        is_own = isinstance(total, Value) and total not in parts
        target = "operator.iadd" if is_own and b.chance(0.2) else "operator.add"
        total = part if total is None else b.call(target, total, part)


def family(b: Builder) -> None:
    members, axis = _members(b)
    for _ in range(b.choose([1, 1, 2, 2, 3, 4])):
        members = _apply_to_each(b, b.weighted(layers.LAYERS), members)
        if b.chance(0.1):
            members = views.disordered(b, members)
    match b.weighted({"join": 12, "sum": 3, "buffer": 2, "pairs": 1, "apart": 2}):
        case "join":
            views.joined(b, views.disordered(b, members), axis)
        case "sum":
            _add_up(b, members * b.choose([1, 1, 2]))
        case "buffer":
            _fill_buffer(b, members)
        case "pairs":
            views.joined(b, [b.call(".mul", x, b.choose(members)) for x in members], axis)


def maze(b: Builder) -> None:
    x = _subject(b)
    for _ in range(b.choose([1, 1, 2, 3])):
        parts = views.pieces(b, x, axis := b.axis(x.rank))
        if b.chance(0.3):
            parts = _apply_to_each(b, b.choose([views.any_view, layers.unary]), parts)
        if b.chance(0.25):
            place = b.choose(range(len(parts)))
            parts[place : place + 1] = views.pieces(b, parts[place], axis)
        if b.chance(0.25):
            parts[:2] = [views.joined(b, parts[:2], axis)]
        x = views.joined(b, views.disordered(b, parts), axis)
        for _ in range(b.choose([0, 0, 1, 2])):
            x = b.weighted({views.any_view: 4, layers.unary: 1})(b, x)


def partly_read_join(b: Builder) -> None:
    """Through the join, an operand whose piece nothing reads still gets a gradient of zeros."""
    shape = b.any_shape()
    parts = [b.add_input(shape, b.dtype, requires_grad=b.chance(0.8)) for _ in range(3)]
    for piece in b.call(".unbind", b.call("torch.stack", parts)):
        if b.chance(0.6):
            layers.unary(b, piece)
        else:
            b.unread.pop(piece.name)


def hazard(b: Builder) -> None:
    """A write, perhaps through views, to something that others may have read or will read."""
    x = b.any_value()
    for _ in range(b.choose([0, 0, 1, 2])):
        x = views.any_view(b, x)
    written = layers.write(b, x)
    if b.chance(0.7):
        b.unread.pop(written.name)


def single(b: Builder) -> None:
    x = b.any_value()
    for _ in range(b.choose([1, 2, 3])):
        x = b.weighted(layers.LAYERS)(b, x)


def echo(b: Builder) -> None:
    """An earlier call again, which may or may not give the same."""
    earlier = b.choose(b.program.statements[-12:])
    if earlier.target != "operator.getitem":
        b.call(earlier.target, *earlier.args, **earlier.kwargs)


def before_and_after(b: Builder) -> None:
    """Two equal calls, with a write between them to their operand or to a view of it."""
    x = b.any_value()
    function = b.choose(["torch.sin", "torch.neg", ".sum"])
    before = b.call(function, x)
    layers.write(b, b.call(".unsqueeze", x, 0) if b.chance(0.4) else x)
    b.call("operator.sub", b.call(function, x), before)


def wide_cat(b: Builder) -> None:
    rows = Rows() if b.is_symbolic else 3
    parts = [b.add_input([rows, b.choose([16, 32, 40])], b.dtype) for _ in range(b.choose([2, 3]))]
    x = b.call("torch.cat", parts, b.choose([1, -1]))
    width = b.choose([1, 2, 16])
    weight = b.operand([width, x.length(1)], b.dtype, scale=0.1)
    b.call(f"{F}linear", x, weight, b.operand([width], b.dtype) if b.chance(0.5) else None)


def normed_towers(b: Builder) -> None:
    """Groups of batch norms, whose running statistics can be written back together."""
    for width in (2, 3, 4):
        for _ in range(2):
            x = b.add_input([4, width], b.dtype)
            traits = {"role": "buffer", "requires_grad": False, "layout": "dense", "bound": 1}
            statistics = [b.add_input([width], b.dtype, **traits) for _ in range(2)]
            b.call(".tanh", b.call(f"{F}batch_norm", x, *statistics, training=True))


def frozen_linear(b: Builder) -> None:
    """Sizes that an FP8 product takes, or nearly."""
    inner, width = b.choose([16, 32, 24]), b.choose([16, 16, 8])
    x = b.add_input([*b.any_shape()[:2], inner], b.dtype, requires_grad=False)
    weight, bias = (
        b.operand(shape, b.dtype, scale=0.2, requires_grad=b.chance(0.1))
        for shape in ([width, inner], [width])
    )
    b.call(f"{F}linear", x, weight, bias if b.chance(0.5) else None)


def normed_layer(b: Builder) -> None:
    x = b.add_input([*b.any_shape()[:1], 4], b.dtype)
    frozen = {"role": "buffer", "requires_grad": False, "layout": "dense", "bound": 1}
    weight, mean, variance = (b.add_input(s, b.dtype, **frozen) for s in ([3, 4], [3], [3]))
    hidden = b.call(f"{F}linear", x, weight)
    b.call(f"{F}batch_norm", hidden, mean, b.call(".exp", variance), eps=0.1)


def batched_product(b: Builder) -> None:
    """Large enough for its layout to matter, and often with a single column."""
    count, inner, width = b.choose([1, 2]), b.choose([64, 128]), b.choose([1, 1, 2])
    rows = Rows() if b.is_symbolic and b.chance(0.3) else 16
    x = b.add_input([count, rows, inner], b.dtype, requires_grad=b.chance(0.2))
    weight = b.operand([count, width, inner], b.dtype, scale=0.1, requires_grad=b.chance(0.2))
    factors = x, b.call(".transpose", weight, 1, 2)
    if b.chance(0.5):
        b.call("torch.bmm", *factors)
    else:
        shapes: list[list[Size]] = [[count, 1, width], [width], [rows, width]]
        b.call("torch.baddbmm", b.operand(b.choose(shapes), b.dtype, requires_grad=False), *factors)


def network(b: Builder) -> None:
    """Wide layers, which a region runs in tiles and a budget in chunks, often with their loss."""
    rows = [Rows() if b.is_symbolic else b.choose([8, 12]), *[2] * b.chance(0.25)]
    x = b.add_input([*rows, 4], b.dtype)
    between = [layers.unary, layers.binary, layers.masked, layers.layer_norm, layers.dropout]
    between += [rare_layers.activation, rare_layers.formula, rare_layers.statistic]
    for _ in range(b.choose([1, 2, 3])):
        width, earlier = b.choose([4, 16, 24]), x
        weight = b.operand([width, x.length(-1)], x.dtype, scale=0.25)
        x = b.call(f"{F}linear", x, weight, b.operand([width], x.dtype) if b.chance(0.6) else None)
        for _ in range(b.choose([0, 1, 1, 2])):
            with b.attempt():
                x = b.choose(between)(b, x)
        if earlier.shape == x.shape and b.chance(0.5):
            x = b.call("operator.add", x, earlier)
    if b.chance(0.6):
        rare_layers.loss(b, b.call("torch.flatten", x, 0, -2) if b.chance(0.8) else x)


def oddity(b: Builder) -> None:
    x = b.any_value()
    match b.choose(["same input", "legacy empty", "constant", "unknown op"]):
        case "same input":
            b.repeat_input()
        case "legacy empty":
            b.call("torch.cat", [x, b.add_input([0], x.dtype), x], b.axis(x.rank))
        case "constant":
            made = b.call(b.choose(["torch.ones", "torch.zeros"]), b.sizes(x), dtype=x.dtype)
            b.call("operator.add", x, made)
        case "unknown op" if not b.draws:  # The evaluator cannot run it.
            b.call("torch.special.i0e", x)


_MOTIFS = {
    family: 40,
    maze: 18,
    partly_read_join: 2,
    hazard: 12,
    single: 14,
    echo: 6,
    before_and_after: 3,
    wide_cat: 2,
    normed_towers: 2,
    frozen_linear: 2,
    normed_layer: 1,
    batched_product: 2,
    network: 8,
    oddity: 6,
}


def generate(seed: int, for_evaluator: bool) -> Program:
    torch.default_generator.manual_seed(seed)
    b = Builder(seed, draws=for_evaluator)
    b.add_input([Rows() if b.is_symbolic else 3, b.choose([4, 6])], b.dtype)
    length = b.choose([8, 15, 25, 40])
    while len(b.program.statements) < length:
        with b.attempt():
            b.weighted(_MOTIFS)(b)
    outputs = [value for value in b.unread.values() if b.chance(0.85)]
    outputs += [b.choose(b.values) for _ in range(b.choose([0, 0, 1, 2]))]
    b.program.outputs = [value.name for value in outputs or b.values[-1:]]
    return b.program
