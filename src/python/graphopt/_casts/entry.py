"""The public functions. docs/casts.md defines every bit of their results."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

import graphopt._casts.ops  # noqa: F401  (registers them)


def quantize(
    x: Tensor,
    format: Literal["e4m3fn", "e5m2", "mxfp8_e4m3", "mxfp8_e5m2"],
    *,
    scaling: Literal["row", "tensor", "column", "both"] = "row",
    floor: bool = False,
    swizzled: bool = False,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Returns FP8 data in the shape of `x`, and its scales. No gradient passes.

    Args:
        x: bfloat16, float16 or float32. Its rows lie along the last axis.
        scaling: `e4m3fn` and `e5m2` have a float for each `row`, or one for the `tensor`. MXFP8 has
            a power of two for each 32 elements of a `row` or of a `column`. `both` returns the data
            and the scales by rows, and then those by columns.
        floor: Rounds MXFP8 scales down, which may clip the largest elements.
        swizzled: Lays MXFP8 scales out as tensor cores read them.
        out: Tensors to write the results to.
    """
    _check_tensors(x=x)
    if not isinstance(format, str):
        raise TypeError(f"format must be a string such as 'mxfp8_e4m3', got {format!r}")
    if out is not None:
        if not isinstance(out, tuple | list):
            raise TypeError(f"out must be a tuple of tensors, got {type(out).__name__}")
        _check_tensors(**{f"out[{index}]": tensor for index, tensor in enumerate(out)})
        _check_writable(out)
        torch.ops.graphopt.quantize_into(x, list(out), format, scaling, floor, swizzled)
        return tuple(out)
    if scaling == "both":
        return torch.ops.graphopt.quantize_both(x, format, floor, swizzled)
    return torch.ops.graphopt.quantize(x, format, scaling, floor, swizzled)


def dequantize(
    data: Tensor,
    scales: Tensor,
    dtype: torch.dtype | None = None,
    *,
    scaling: Literal["row", "tensor", "column"] = "row",
    swizzled: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the numbers that the results of `quantize` stand for.

    Args:
        dtype: bfloat16, float16 or float32. The default is that of `out`, or else float32.
        scaling: As it was given to `quantize`, and so is `swizzled`.
    """
    _check_tensors(data=data, scales=scales)
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    if out is None:
        return torch.ops.graphopt.dequantize(
            data, scales, dtype or torch.float32, scaling, swizzled
        )
    _check_tensors(out=out)
    _check_writable([out])
    if dtype not in (None, out.dtype):
        raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")
    torch.ops.graphopt.dequantize_into(data, scales, out, scaling, swizzled)
    return out


def _check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise ValueError(f"{name} must be a dense tensor, not a sparse or nested one")


def _check_writable(out: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in out):
        raise ValueError("out requires a gradient, and a cast has none")
