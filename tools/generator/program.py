"""A generated program, which runs in eager PyTorch and can be written as a graph file."""

import contextlib
import functools
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from graphopt._arguments import constant_name, encode_argument

# The sizes at which a symbolic program is generated. No static axis is as long as either.
ROWS = (11, 13)
F = "torch.nn.functional."
ROOTS = {"torch": torch, "operator": operator, "aten": torch.ops.aten}


@dataclass(frozen=True)
class Rows:
    """A multiple of the program's one symbol."""

    factor: int = 1


Size = int | Rows


@dataclass(frozen=True)
class Name:
    text: str


@dataclass(frozen=True)
class Mode:
    grad: bool = True
    autocast: bool = False

    def enter(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if not self.grad:
            stack.enter_context(torch.no_grad())
        if self.autocast:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
        return stack


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[Size, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    role: str = "input"
    layout: str = "dense"  # Or "reversed", "gapped" or "expanded".
    bound: int = 0  # Of an integer, which is never negative. A float with one is positive.
    scale: float = 1
    same_as: str | None = None  # The input whose very memory this is.

    def strides(self, rows: Any) -> list[Any]:
        """Given a symbol for `rows`, these are expressions."""
        strides: list[Any] = [0] * len(self.shape)
        axes = range(len(self.shape))
        step: Any = 2 if self.layout == "gapped" else 1
        for axis in axes if self.layout == "reversed" else reversed(axes):
            if self.layout != "expanded" or axis > 0:
                strides[axis], step = step, step * _length(self.shape[axis] or 1, rows)
        return strides

    def make(self, rows: int) -> Tensor:
        shape = [_length(size, rows) for size in self.shape]
        strides = self.strides(max(rows, 1))
        count = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        if not self.dtype.is_floating_point:
            data = torch.randint(self.bound or 2, (count,))
        else:
            data = torch.rand(count) + 0.5 if self.bound else torch.randn(count) * self.scale
        tensor = data.to(self.dtype).as_strided(shape, strides).detach()
        return tensor.requires_grad_(self.requires_grad)


def _length(size: Size, rows: Any) -> Any:
    return size.factor * rows if isinstance(size, Rows) else size


@dataclass(frozen=True)
class _Product:
    """Spells a product of sizes."""

    factor: int = 1
    degree: int = 1

    def __mul__(self, other: "int | _Product") -> "_Product":
        other = other if isinstance(other, _Product) else _Product(other, 0)
        return _Product(self.factor * other.factor, self.degree + other.degree)

    __rmul__ = __mul__

    def __str__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + ["n"] * self.degree)


@dataclass(frozen=True)
class Statement:
    name: str
    target: str  # With a leading dot, a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    mode: Mode

    def run(self, values: Mapping[str, Any]) -> Any:
        def look_up(leaf: Any) -> Any:
            return values[leaf.text] if isinstance(leaf, Name) else leaf

        args, kwargs = map_aggregate((self.args, self.kwargs), look_up)
        with self.mode.enter():
            if self.target.startswith("."):
                return getattr(args[0], self.target[1:])(*args[1:], **kwargs)
            return _function(self.target)(*args, **kwargs)


@functools.cache
def _function(target: str) -> Callable[..., Any]:
    root, _, path = target.partition(".")
    return operator.attrgetter(path)(ROOTS[root])


@dataclass
class Program:
    inputs: list[Input] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    min_rows: int | None = None  # None without a symbol.
    has_halves: bool = False  # Whether any value has only 16 bits.
    has_untracked_views: bool = False  # Under no_grad, one requires a gradient but passes none on.

    def make_inputs(self, rows: int) -> tuple[Tensor, ...]:
        made: dict[str, Tensor] = {}
        for each in self.inputs:
            made[each.name] = made[each.same_as] if each.same_as else each.make(rows)
        return tuple(made.values())

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        values = dict(zip((each.name for each in self.inputs), inputs, strict=True))
        for statement in self.statements:
            values[statement.name] = statement.run(values)
        return [values[name] for name in self.outputs]

    def to_json(self) -> str:
        shared = {each.same_as for each in self.inputs}
        nodes = [_placeholder(each, each.name in shared) for each in self.inputs]
        nodes += map(_call, self.statements)
        nodes.append({"name": "out", "op": "output", "args": [_encode([*map(Name, self.outputs)])]})
        document: dict[str, Any] = {"version": 1, "nodes": nodes}
        if self.min_rows is not None:
            document["symbols"] = {"n": {"min": self.min_rows, "example": ROWS[0]}}
        return json.dumps(document)


def _placeholder(given: Input, is_shared: bool) -> dict[str, Any]:
    def spell(size: Any) -> int | str:
        return size if isinstance(size, int) else str(size)

    written = {
        "dtype": constant_name(given.dtype),
        "shape": [spell(_length(size, _Product())) for size in given.shape],
        "requires_grad": given.requires_grad,
    }
    if given.layout != "dense":
        written["strides"] = [*map(spell, given.strides(_Product()))]
    node = {"name": given.name, "op": "placeholder", "role": given.role, "type": written}
    group = given.name if is_shared else given.same_as
    return node | ({"alias_group": group} if group else {})


def _call(statement: Statement) -> dict[str, Any]:
    node = {
        "name": statement.name,
        "op": "call_method" if statement.target.startswith(".") else "call_function",
        "target": statement.target.removeprefix("."),
        "args": _encode(list(statement.args)),
        "kwargs": {key: _encode(value) for key, value in statement.kwargs.items()},
    }
    mode: dict[str, Any] = {} if statement.mode.grad else {"grad": False}
    mode |= {"autocast": "bfloat16"} if statement.mode.autocast else {}
    return node | ({"mode": mode} if mode else {})


def _encode(argument: Any) -> Any:
    return encode_argument(argument, lambda name: {"node": name.text})


def elements(shape: Sequence[Size]) -> int:
    return math.prod(_length(size, ROWS[1]) for size in shape)
