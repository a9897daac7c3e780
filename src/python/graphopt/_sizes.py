"""Turns the format's size expressions into FX nodes that compute them from the placeholders."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    # For guards.
    ast.Div: operator.truediv,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": torch.sym_min, "max": torch.sym_max}
_ROUNDINGS = {name: getattr(math, name) for name in ("trunc", "floor", "ceil")}  # For guards.
# As the core reads one: whatever is not ASCII counts as a letter.
_WORD = re.compile(r"[A-Za-z_\x80-\U0010ffff][\w\x80-\U0010ffff]*")


def _word(name: str) -> str:
    return bytes.fromhex(name[1:]).decode()


class SizeBuilder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._dimensions: dict[str, tuple[Node, int]] = {}
        self._built: dict[str, Node | int] = {}

    def bind(self, placeholder: Node, written_type: Any) -> None:
        """Notes the symbols whose values a placeholder gives."""
        match written_type:
            case {"scalar": "int", "value": str(symbol)}:
                self._built.setdefault(symbol, placeholder)
            case {"shape": shape}:
                for axis, size in enumerate(shape):
                    self._dimensions.setdefault(size, (placeholder, axis))

    def build(self, size: str | int) -> Node | int:
        if isinstance(size, int):
            return size
        if size not in self._built:
            self._built[size] = self._read(size) if size in self._dimensions else self._parse(size)
        return self._built[size]

    def compute(self, size: str) -> Node | int:
        """From its symbols, even if an axis has this very size."""
        return self.build(size) if _WORD.fullmatch(size) else self._parse(size)

    def _read(self, size: str) -> Node:
        return self._graph.call_function(torch.ops.aten.sym_size.int, self._dimensions[size])

    def _parse(self, size: str) -> Node | int:
        if _WORD.fullmatch(size):
            raise ValueError(f"no placeholder gives the size '{size}'")
        try:
            # In hexadecimal, any symbol is a name to Python. The tree is walked, never run.
            source = _WORD.sub(lambda word: "_" + word[0].encode().hex(), size.strip())
            return self._walk(ast.parse(source, mode="eval").body)
        except (RecursionError, SyntaxError, ValueError) as error:
            raise ValueError(f"cannot compute the size '{size}': {error}") from error

    def _walk(self, tree: ast.expr) -> Node | int:
        call = self._graph.call_function
        match tree:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return self.build(_word(name))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return call(operator.neg, (self._walk(operand),))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return call(_OPERATORS[type(op)], (self._walk(left), self._walk(right)))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return call(_OPERATORS[type(op)], (self._walk(left), self._walk(right)))
            case ast.Call(func=ast.Name(id=name), args=[a, b]) if _word(name) in _FUNCTIONS:
                return call(_FUNCTIONS[_word(name)], (self._walk(a), self._walk(b)))
            case ast.Call(func=ast.Name(id=name), args=[a]) if _word(name) in _ROUNDINGS:
                return call(_ROUNDINGS[_word(name)], (self._walk(a),))
        raise ValueError("it is more than integer arithmetic")
