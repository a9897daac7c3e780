"""Writes the types of PyTorch's fake values, and collects the symbols in them."""

import functools
from typing import Any, cast

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, is_nested_int

from graphopt._arguments import constant_name, has_name
from graphopt._torch import (
    FakeTensor,
    FloorDiv,
    Max,
    Min,
    Mod,
    PythonMod,
    is_functorch_wrapped_tensor,
    is_traceable_wrapper_subclass,
)

# PyTorch writes "no bound" as an infinity, or as a number near the limit of int64.
_NO_BOUND = 2**62


class TypeWriter:
    def __init__(self) -> None:
        self._symbols: dict[str, dict[str, int]] = {}
        self.shape_env: ShapeEnv | None = None

    def symbols(self) -> dict[str, dict[str, int]]:
        return dict(sorted(self._symbols.items()))

    def write(self, value: Any, requires_grad: bool | None = None) -> Any:
        """`requires_grad`: True states it even if it is false, and False leaves it out."""
        if isinstance(value, torch.Tensor):
            return self._tensor(value, requires_grad) if is_dense(value) else "unknown"
        # The format's lists of results are flat, so a nested one is unknown as a whole.
        if isinstance(value, tuple | list) and not any(isinstance(v, tuple | list) for v in value):
            return [self.write(item, requires_grad) for item in value]
        match value:
            case None:
                return "none"
            case bool() | torch.SymBool():
                return {"scalar": "bool"}
            case float() | torch.SymFloat():
                return {"scalar": "float"}
            case torch.SymInt() if is_nested_int(value):
                return "unknown"
            case torch.SymInt() if not _is_bounded_below(value):
                return {"scalar": "int"}  # The format would take its symbols to be non-negative.
            case int() | torch.SymInt():
                return {"scalar": "int", "value": self._size(value)}
        return "unknown"

    def _tensor(self, tensor: torch.Tensor, requires_grad: bool | None) -> dict[str, Any]:
        shape: list[Any] = [*tensor.shape]
        strides: list[Any] = [*tensor.stride()]
        if tensor._has_symbolic_sizes_strides:
            shape, strides = [*map(self._size, shape)], [*map(self._size, strides)]
        written: dict[str, Any] = {
            "dtype": constant_name(tensor.dtype),
            "shape": shape,
            "strides": strides,
        }
        if device := _name_unless_cpu(tensor.device):
            written["device"] = device
        if tensor.requires_grad if requires_grad is None else requires_grad:
            written["requires_grad"] = tensor.requires_grad
        return written

    def _size(self, size: int | torch.SymInt) -> int | str:
        if not isinstance(size, torch.SymInt):
            return size
        expression = size.node.expr
        if expression.is_Integer:
            return int(expression)
        for symbol in expression.free_symbols:
            if symbol.name not in self._symbols:
                self.shape_env = _shape_env(size)
                self._symbols[symbol.name] = _describe(symbol, self.shape_env)
        return _spell(expression)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a dtype, a shape and strides say all there is to say about the tensor."""
    return (
        tensor.layout is torch.strided
        and has_name(tensor.dtype)
        and not (tensor.is_nested or tensor.is_quantized)
        and not is_functorch_wrapped_tensor(tensor)
        and (type(tensor) is FakeTensor or not is_traceable_wrapper_subclass(tensor))
    )


@functools.cache
def _name_unless_cpu(device: torch.device) -> str | None:
    return None if device.type == "cpu" else str(device)


def _shape_env(size: torch.SymInt) -> ShapeEnv:
    return cast(ShapeEnv, size.node.shape_env)


def _is_bounded_below(size: torch.SymInt) -> bool:
    ranges = _shape_env(size).var_to_range
    return all(ranges[symbol].lower > -_NO_BOUND for symbol in size.node.expr.free_symbols)


def _describe(symbol: sympy.Symbol, shape_env: ShapeEnv) -> dict[str, int]:
    bounds = shape_env.var_to_range[symbol]
    facts = {
        "min": bounds.lower,
        "max": bounds.upper,
        "example": shape_env.backed_var_to_val.get(symbol, _NO_BOUND),
    }
    return {key: int(value) for key, value in facts.items() if -_NO_BOUND < value < _NO_BOUND}


def _spell(expression: sympy.Expr) -> str:
    def operand(part: sympy.Expr) -> str:
        bare = part.is_Symbol or (part.is_Integer and part >= 0)
        return _spell(part) if bare else f"({_spell(part)})"

    parts = expression.args
    if expression.is_Symbol or expression.is_Integer:
        return str(expression)
    if expression.is_Add and _has_integer_terms(expression):
        return " + ".join(map(_spell, expression.as_ordered_terms()))
    if expression.is_Mul and _has_integer_terms(expression):
        return "*".join(map(operand, expression.as_ordered_factors()))
    if expression.is_Pow and parts[1].is_Integer and parts[1] > 0:
        return f"{operand(parts[0])}**{parts[1]}"
    if isinstance(expression, FloorDiv):
        return "//".join(map(operand, parts))
    if isinstance(expression, Mod | PythonMod | sympy.Mod):
        return "%".join(map(operand, parts))
    if isinstance(expression, Min | Max | sympy.Min | sympy.Max):
        *rest, text = map(_spell, parts)
        for other in reversed(rest):
            text = f"{type(expression).__name__.lower()}({other}, {text})"
        return text
    return f"{type(expression).__name__}({', '.join(map(str, parts))})"


def _has_integer_terms(expression: sympy.Expr) -> bool:
    """False for `n/2`, which stays opaque: the format's arithmetic is on integers."""
    coefficients = expression.as_coefficients_dict().values()
    return all(sympy.sympify(coefficient).is_Integer for coefficient in coefficients)
