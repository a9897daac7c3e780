"""Writes down what PyTorch assumed of a trace's sizes beyond their ranges, such as a branch."""

import contextlib
import functools
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from unittest import mock

import sympy
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from graphopt._torch import FakeTensor, dynamo_utils

_SIGNS = {
    **{"Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "Mod": "%", "PythonMod": "%"},
    **{"FloorDiv": "//", "CleanDiv": "//", "IntTrueDiv": "/", "FloatTrueDiv": "/"},
    **{"And": "&", "Or": "|"},
}
_FUNCTIONS = {"ToFloat": "", "TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil"}
_RESHAPES = ("reshape", "reshape_as", "flatten")


@contextlib.contextmanager
def leaving_reshapes_unguarded() -> Iterator[None]:
    """Whether a reshape can be a view depends on the sizes, but the call decides that anew."""
    run_node = dynamo_utils.run_node

    def run(tracer: Any, node: Node, args: Any, *rest: Any) -> Any:
        is_reshape = getattr(node.target, "__name__", node.target) in _RESHAPES
        source = args[0] if is_reshape and args else None
        if not isinstance(source, FakeTensor) or source.is_contiguous():
            return run_node(tracer, node, args, *rest)
        with source.fake_mode.shape_env.suppress_guards():  # type: ignore[union-attr]
            return run_node(tracer, node, args, *rest)

    with mock.patch.object(dynamo_utils, "run_node", run):
        yield


def size_constraints(shape_env: ShapeEnv | None) -> list[list[Any]]:
    """What `mark_dynamic` demands of each input's axes. Dynamo checks these very lists."""
    inputs = (shape_env and shape_env.tracked_fakes) or ()
    return [getattr(each.symbolic_context, "constraint_sizes", None) or [] for each in inputs]


def spell_guards(shape_env: ShapeEnv) -> list[str]:
    """One that has no spelling holds its symbols to their examples."""
    guards = set()
    for guard in shape_env.guards:
        condition = shape_env.simplify(guard.expr)
        try:
            guards |= {_spell(condition)[1:-1]} if condition.free_symbols else set()
        except KeyError:
            guards |= {f"{s} == {shape_env.backed_var_to_val[s]}" for s in condition.free_symbols}
    return sorted(guards)


def _spell(expression: sympy.Expr) -> str:
    if expression.is_Symbol or (expression.is_Integer and expression >= 0):
        return str(expression)
    if expression.is_Number:
        return f"({Fraction(str(expression))})"
    name, parts = type(expression).__name__, list(map(_spell, expression.args))
    if name in ("Min", "Max"):
        return functools.reduce(lambda a, b: f"{name.lower()}({a}, {b})", parts)
    if name == "Not":
        return f"({parts[0]} == 0)"
    if name in _FUNCTIONS:
        return f"{_FUNCTIONS[name]}({parts[0]})"
    sign = expression.rel_op if expression.is_Relational else _SIGNS[name]
    return f"({f' {sign} '.join(parts)})"
