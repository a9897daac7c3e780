"""The arithmetic of src/kernels/scalar.h in PyTorch's ops, for a device that has no kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphopt._casts.recipe import BLOCK, Recipe


def quantize(matrix: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The results have the right elements in row-major order, but not yet their shapes."""
    largest_code, infinity = _limits(recipe)
    groups = _grouped(matrix.float(), recipe)
    magnitudes = groups.nan_to_num(0, 0, 0).abs()
    largest = F.pad(magnitudes, (0, 1)).amax(-1, keepdim=True)  # An empty row has one too.
    limit = largest.new_full((), largest_code)  # A GPU would not divide by a number exactly.
    if recipe.has_blocks:
        carry = 0 if recipe.floor else 0x7FFFFF - (limit.view(torch.int32) & 0x7FFFFF)
        exponents = (largest.view(torch.int32) + carry >> 23) - int(math.log2(largest_code))
        scales = exponents.clamp_min(0).to(torch.uint8).view(recipe.scale_dtype)
    else:
        scales = (largest / limit).clamp_min(torch.finfo(torch.float32).tiny)
    magnitudes = (groups.abs() / scales.float()).clamp_max(largest_code)
    values = magnitudes.masked_fill(groups.isinf(), infinity).copysign(groups)
    data = _ungrouped(values, matrix, recipe).to(recipe.data_dtype)
    if not recipe.has_blocks:
        return data, scales
    plain = scales.squeeze(-1).view(torch.uint8)
    arranged = _swizzled(plain) if recipe.swizzled else _lines(plain, recipe)
    return data, arranged.view(recipe.scale_dtype)


def dequantize(matrix: Tensor, scales: Tensor, recipe: Recipe, dtype: torch.dtype) -> Tensor:
    codes = _grouped(matrix.float(), recipe)
    lines, blocks, _ = codes.shape
    if recipe.swizzled:
        scales = _unswizzled(scales.view(torch.uint8), lines, blocks).view(recipe.scale_dtype)
    elif recipe.scaling == "column":
        scales = scales.T
    product = codes * scales.float().reshape(lines, blocks, 1)
    is_infinite = (codes.abs() == _limits(recipe)[1]) & ~product.isnan()
    magnitudes = product.abs().clamp_max(torch.finfo(dtype).max).masked_fill(is_infinite, math.inf)
    return _ungrouped(magnitudes.copysign(product), matrix, recipe).to(dtype)


def _limits(recipe: Recipe) -> tuple[float, float]:
    """The largest finite magnitude that is stored, and what is stored for an infinity."""
    if recipe.data_dtype == torch.float8_e5m2:
        return 57344, math.inf
    return (416, 448) if recipe.keeps_infinity else (448, math.nan)


def _lines(matrix: Tensor, recipe: Recipe) -> Tensor:
    return matrix.T if recipe.scaling == "column" else matrix


def _grouped(matrix: Tensor, recipe: Recipe) -> Tensor:
    """[lines, scales of a line, elements of a scale]"""
    if not recipe.has_blocks:
        return (matrix if recipe.scaling == "row" else matrix.flatten()[None])[:, None]
    lines = _lines(matrix, recipe)
    padded = F.pad(lines, (0, -lines.size(1) % BLOCK))
    return padded.reshape(len(lines), padded.size(1) // BLOCK, BLOCK)


def _ungrouped(groups: Tensor, like: Tensor, recipe: Recipe) -> Tensor:
    if not recipe.has_blocks:
        return groups.reshape(like.shape)
    return _lines(groups.flatten(1)[:, : _lines(like, recipe).size(1)], recipe)


def _swizzled(plain: Tensor) -> Tensor:
    padded = F.pad(plain, (0, -plain.size(1) % 4, 0, -plain.size(0) % 128))
    return padded.reshape(len(padded) // 128, 4, 32, padded.size(1) // 4, 4).transpose(1, 3)


def _unswizzled(scales: Tensor, lines: int, blocks: int) -> Tensor:
    down, across = -(-lines // 128), -(-blocks // 4)
    tiles = scales.reshape(down, across, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(128 * down, 4 * across)[:lines, :blocks]
