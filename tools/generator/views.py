"""Calls that move no data or only copy it, in the many ways that people spell them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from generator.builder import Builder, UnfitError, Value


def _index(axis: int, rank: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % rank), item)


def transposed(b: Builder, x: Value) -> Any:
    if b.chance(0.4) and x.rank < 5:
        return b.call(".permute", x, *b.choose([*itertools.permutations(range(x.rank))][1:]))
    return b.call(b.choose([".transpose", "torch.movedim"]), x, b.axis(x.rank), b.axis(x.rank))


def reshaped(b: Builder, x: Value) -> Any:
    axis = b.axis(x.rank + 1)
    match b.choose(["unsqueeze", "squeeze", "flatten", "split axis", "split axis", "same"]):
        case "unsqueeze":
            return b.call(".unsqueeze", x, axis)
        case "squeeze":
            return b.call(".squeeze", x, *[b.axis(x.rank)] * b.chance(0.7))
        case "flatten":
            start = b.choose(range(x.rank))
            return b.call("torch.flatten", x, start, b.choose(range(start, x.rank)))
        case "split axis":
            sizes, axis = b.sizes(x), b.choose(range(x.rank))
            sizes[axis : axis + 1] = b.choose([(2, -1), (-1, 2), (3, -1), (-1, 1)])
            return b.call(b.choose([".view", ".reshape"]), x, sizes)
    return b.call(b.choose([".view", ".reshape", ".expand"]), x, b.sizes(x))


def cut(b: Builder, x: Value) -> Any:
    axis = b.axis(x.rank)
    start = b.choose(range(x.length(axis)))
    stop = b.choose(range(start, x.length(axis) + 2))
    match b.choose(["select", "index", "narrow", "slice", "slice"]):
        case "select":
            return b.call(".select", x, axis, start - x.length(axis) * b.chance(0.3))
        case "index":
            return b.call("operator.getitem", x, _index(axis, x.rank, start))
        case "narrow":
            return b.call(".narrow", x, axis, start, stop - start)
    span = slice(start, stop + 1, b.weighted({None: 4, 2: 1}))
    return b.call("operator.getitem", x, _index(axis, x.rank, span))


def expanded(b: Builder, x: Value) -> Any:
    axis = b.choose(range(x.rank + 1))
    sizes = [*[-1] * axis, b.choose([1, 2, 3]), *[-1] * (x.rank - axis)]
    return b.call(".expand", b.call(".unsqueeze", x, axis), sizes)


def copied(b: Builder, x: Value) -> Any:
    target = b.choose([".clone", ".contiguous", ".detach", ".detach", ".to"])
    return b.call(target, x, *[x.dtype] * (target == ".to"))


def cast(b: Builder, x: Value) -> Any:
    return b.call(".to", x, b.weighted({torch.float32: 3, torch.float64: 2, torch.bfloat16: 1}))


def any_view(b: Builder, x: Value) -> Any:
    return b.weighted({transposed: 3, reshaped: 4, cut: 3, expanded: 1, copied: 2})(b, x)


def pieces(b: Builder, x: Value, axis: int) -> Any:
    length = x.length(axis)
    step = b.choose([size for size in range(1, length) if length <= 6 * size][:3])
    starts = range(0, length, step)
    match b.choose(["split", "chunk", "sizes", "tensor_split", "unbind", "selects", "slices"]):
        case "split":
            return b.call(b.choose(["torch.split", ".split"]), x, step, dim=axis)
        case "chunk":
            return b.call(".chunk", x, len(starts), axis)
        case "sizes":
            bounds = sorted([0, length, *(b.choose(range(length + 1)) for _ in starts[1:])])
            return b.call("torch.split", x, [j - i for i, j in itertools.pairwise(bounds)], axis)
        case "tensor_split":
            return b.call("torch.tensor_split", x, len(starts), axis)
        case "unbind" if length <= 8:
            return b.call(".unbind", x, axis)
        case "selects" if length <= 8:
            return [b.call("operator.getitem", x, _index(axis, x.rank, i)) for i in range(length)]
    spans = (slice(start, start + step) for start in starts)
    return [b.call("operator.getitem", x, _index(axis, x.rank, span)) for span in spans]


def joined(b: Builder, parts: Sequence[Value], likely_axis: int) -> Any:
    if not parts:
        raise UnfitError
    stacks = len({part.shape for part in parts}) == 1 and b.chance(0.45)
    axis = likely_axis if b.chance(0.7) else b.axis(parts[0].rank + stacks)
    if stacks:
        return b.call("torch.stack", list(parts), axis)
    if b.chance(0.1):
        parts = [b.call(".unsqueeze", part, axis) for part in parts]
    target, keyword = b.choose([("torch.cat", "dim"), ("torch.concat", "axis")])
    return b.call(target, list(parts), **{keyword: axis})


def disordered(b: Builder, parts: Sequence[Value]) -> list[Value]:
    """Mostly as they were; else with one left out, repeated, moved or foreign."""
    result, place = list(parts), b.choose(range(len(parts)))
    match b.weighted({"same": 14, "drop": 2, "repeat": 1, "move": 2, "reverse": 1, "foreign": 2}):
        case "drop" if len(result) > 1:
            del result[place]
        case "repeat":
            result.insert(place, b.choose(parts))
        case "move":
            result.append(result.pop(place))
        case "reverse":
            result.reverse()
        case "foreign":
            result.insert(place, b.operand(parts[place].shape, parts[place].dtype))
    return result
