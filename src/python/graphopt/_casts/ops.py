"""Registers the casts as `torch.ops.graphopt`. src/ops/entries/fp8.cc repeats two of the schemas.

They go straight to the dispatcher, since `custom_op`'s wrappers take longer than a small cast.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._casts import formulas, kernels
from graphopt._casts.recipe import (
    Recipe,
    check_out,
    check_source,
    check_wide_dtype,
    parse_recipes,
    recipe_of,
)

_HOW = 'str scaling="row", bool floor=False, bool swizzled=False, bool keeps_infinity=False'
_HOW_BACK = 'str scaling="row", bool swizzled=False, bool keeps_infinity=False'

_library = torch.library.Library("graphopt", "DEF")


def _op(schema: str) -> Callable[[Callable[..., Any]], None]:
    """The function's first argument says whether the tensors hold data."""

    def register(function: Callable[..., Any]) -> None:
        name = _library.define(schema)
        _library.impl(name, functools.partial(function, True), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # No gradient passes.
        fake = functools.partial(function, False)
        torch.library.register_fake(f"graphopt::{name}", fake, lib=_library)

    return register


@_op(f"quantize(Tensor x, str format, {_HOW}) -> (Tensor, Tensor)")
def _quantize(
    is_real: bool,
    x: Tensor,
    format: str,
    scaling: str = "row",
    floor: bool = False,
    swizzled: bool = False,
    keeps_infinity: bool = False,
) -> tuple[Tensor, ...]:
    if scaling == "both":
        raise ValueError("scaling='both' has four results, so its op is quantize_both")
    return _quantized(is_real, x, parse_recipes(format, scaling, floor, swizzled, keeps_infinity))


@_op(
    "quantize_both(Tensor x, str format, bool floor=False, bool swizzled=False) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def _quantize_both(
    is_real: bool, x: Tensor, format: str, floor: bool = False, swizzled: bool = False
) -> tuple[Tensor, ...]:
    return _quantized(is_real, x, parse_recipes(format, "both", floor, swizzled, False))


@_op(
    "quantize_into(Tensor x, Tensor(a!)[] out, str format, str scaling, bool floor, bool swizzled) "
    "-> ()"
)
def _quantize_into(
    is_real: bool,
    x: Tensor,
    out: list[Tensor],
    format: str,
    scaling: str,
    floor: bool,
    swizzled: bool,
) -> None:
    check_source(x)
    recipes = parse_recipes(format, scaling, floor, swizzled, False)
    types = [each for recipe in recipes for each in recipe.types(x.shape)]
    if len(out) != len(types):
        raise ValueError(f"out must hold {len(types)} tensors, got {len(out)}")
    for index, (tensor, (shape, dtype)) in enumerate(zip(out, types, strict=True)):
        check_out(f"out[{index}]", tensor, shape, dtype, x.device)
    if is_real:
        dense = [t if t.is_contiguous() else t.new_empty(t.shape) for t in out]
        _check_apart(dense, [x])
        _fill_stored(x, dense, recipes)
        _deliver(dense, out)


@_op(f"dequantize(Tensor data, Tensor scales, ScalarType dtype, {_HOW_BACK}) -> Tensor")
def _dequantize(
    is_real: bool,
    data: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    scaling: str = "row",
    swizzled: bool = False,
    keeps_infinity: bool = False,
) -> Tensor:
    check_wide_dtype("dtype", dtype)
    recipe = recipe_of(data, scales, scaling, swizzled, keeps_infinity)
    if not is_real:
        return data.new_empty(data.shape, dtype=dtype)
    result = kernels.allocate(data, data.shape, dtype)
    _fill_wide(result, data, scales, recipe)
    return result


@_op(
    "dequantize_into(Tensor data, Tensor scales, Tensor(a!) out, str scaling, bool swizzled) -> ()"
)
def _dequantize_into(
    is_real: bool, data: Tensor, scales: Tensor, out: Tensor, scaling: str, swizzled: bool
) -> None:
    check_wide_dtype("out", out.dtype)
    recipe = recipe_of(data, scales, scaling, swizzled, False)
    check_out("out", out, data.shape, out.dtype, data.device)
    if is_real:
        dense = out if out.is_contiguous() or out.dim() <= 2 else out.new_empty(out.shape)
        _check_apart([dense], [data, scales])
        _fill_wide(dense, data, scales, recipe)
        _deliver([dense], [out])


def _quantized(is_real: bool, x: Tensor, recipes: Sequence[Recipe]) -> tuple[Tensor, ...]:
    check_source(x)
    types = [each for recipe in recipes for each in recipe.types(x.shape)]
    if not is_real:
        return tuple(x.new_empty(shape, dtype=dtype) for shape, dtype in types)
    results = tuple(kernels.allocate(x, shape, dtype) for shape, dtype in types)
    _fill_stored(x, results, recipes)
    return results


def _fill_stored(x: Tensor, results: Sequence[Tensor], recipes: Sequence[Recipe]) -> None:
    stored = list(zip(results[::2], results[1::2], recipes, strict=True))
    if kernels.run(x, stored, writes_wide=False):
        return
    matrix = kernels.as_matrix(x.detach())
    for *targets, recipe in stored:
        for target, values in zip(targets, formulas.quantize(matrix, recipe), strict=True):
            target.copy_(values.reshape(target.shape))


def _fill_wide(result: Tensor, data: Tensor, scales: Tensor, recipe: Recipe) -> None:
    if kernels.run(result, [(data.contiguous(), scales.contiguous(), recipe)], writes_wide=True):
        return
    values = formulas.dequantize(
        kernels.as_matrix(data.detach()), scales.detach(), recipe, result.dtype
    )
    result.copy_(values.reshape(result.shape))


def _deliver(results: Sequence[Tensor], out: Sequence[Tensor]) -> None:
    for result, target in zip(results, out, strict=True):
        if result is not target:
            target.copy_(result)
    torch.autograd.graph.increment_version(out)  # The kernels' writes are not PyTorch's.


def _check_apart(written: Sequence[Tensor], read: Sequence[Tensor]) -> None:
    for pair in (*itertools.combinations(written, 2), *itertools.product(written, read)):
        a, b = map(_addresses, pair)
        if a and b and a.start < b.stop and b.start < a.stop:
            raise ValueError("out overlaps another argument in memory")


def _addresses(tensor: Tensor) -> range:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = kernels.read_address(tensor)
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)
