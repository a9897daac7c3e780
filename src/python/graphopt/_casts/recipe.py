"""What the arguments of a cast mean, and the types of the tensors that it stores."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

BLOCK = 32

# Each is in the order of an enumeration of graphopt/cast_types.h.
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DATA_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALINGS = (("tensor", False), ("row", False), ("row", True), ("column", True))

_FORMATS = {
    "e4m3fn": (torch.float8_e4m3fn, torch.float32),
    "e5m2": (torch.float8_e5m2, torch.float32),
    "mxfp8_e4m3": (torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp8_e5m2": (torch.float8_e5m2, torch.float8_e8m0fnu),
}
_FORMAT_NAMES = {dtypes: name for name, dtypes in _FORMATS.items()}


@dataclass(frozen=True)
class Recipe:
    data_dtype: torch.dtype
    scale_dtype: torch.dtype
    scaling: str
    floor: bool
    swizzled: bool
    keeps_infinity: bool

    @property
    def has_blocks(self) -> bool:
        return self.scale_dtype != torch.float32

    @functools.cached_property
    def fields(self) -> tuple[int, int, bool, bool, bool]:
        """As the core takes it."""
        format = _DATA_DTYPES.index(self.data_dtype)
        scaling = _SCALINGS.index((self.scaling, self.has_blocks))
        return format, scaling, self.floor, self.swizzled, self.keeps_infinity

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *leading, columns = shape
        if not self.has_blocks:
            return (*leading, 1) if self.scaling == "row" else ()
        rows = math.prod(leading)
        lines, length = (rows, columns) if self.scaling == "row" else (columns, rows)
        blocks = _ceil_div(length, BLOCK)
        if self.swizzled:
            return (_ceil_div(lines, 128) * _ceil_div(blocks, 4) * 512,)
        return (*leading, blocks) if self.scaling == "row" else (blocks, columns)

    def types(self, shape: Sequence[int]) -> list[tuple[Sequence[int], torch.dtype]]:
        """Of the data and the scales."""
        return [(shape, self.data_dtype), (self.scale_shape(shape), self.scale_dtype)]


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@functools.cache
def parse_recipes(
    format: str, scaling: str, floor: bool, swizzled: bool, keeps_infinity: bool
) -> tuple[Recipe, ...]:
    """Two for `both`, and otherwise one."""
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
    has_blocks = format.startswith("mx")
    choices = ("row", "column", "both") if has_blocks else ("row", "tensor")
    if scaling not in choices:
        raise ValueError(
            f"scaling of {format} must be one of {', '.join(choices)}, got {scaling!r}"
        )
    if not has_blocks and (floor or swizzled):
        raise ValueError(f"only MXFP8 scales can be floored or swizzled, not those of {format}")
    scalings = ("row", "column") if scaling == "both" else (scaling,)
    return tuple(Recipe(*_FORMATS[format], s, floor, swizzled, keeps_infinity) for s in scalings)


def recipe_of(
    data: Tensor, scales: Tensor, scaling: str, swizzled: bool, keeps_infinity: bool
) -> Recipe:
    """Checks that the two can have come from one cast."""
    format = _FORMAT_NAMES.get((data.dtype, scales.dtype))
    if format is None:
        raise ValueError(
            "data must be float8_e4m3fn or float8_e5m2, and scales float32 or float8_e8m0fnu; "
            f"got {data.dtype} and {scales.dtype}"
        )
    if scaling == "both":
        raise ValueError("scaling must name one direction, row or column, to dequantize")
    (recipe,) = parse_recipes(format, scaling, False, swizzled, keeps_infinity)
    _check_has_axis("data", data)
    if scales.shape != (shape := recipe.scale_shape(data.shape)) or scales.device != data.device:
        raise ValueError(
            f"with scaling={scaling!r} and swizzled={swizzled}, the scales of {describe(data)} "
            f"must have the shape {list(shape)} and the same device, got {describe(scales)}"
        )
    return recipe


def check_wide_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in WIDE_DTYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, got {dtype}")


def check_source(x: Tensor) -> None:
    check_wide_dtype("x", x.dtype)
    _check_has_axis("x", x)


def _check_has_axis(name: str, tensor: Tensor) -> None:
    if tensor.dim() == 0:
        raise ValueError(f"{name} must have at least one axis")


def check_out(
    name: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: Any
) -> None:
    if out.shape != tuple(shape) or out.dtype != dtype or out.device != device:
        raise ValueError(f"{name} must be {dtype}{list(shape)} on {device}, got {describe(out)}")


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
