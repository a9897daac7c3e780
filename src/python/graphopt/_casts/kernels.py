"""Hands tensors to the core's kernels, by their addresses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graphopt import _core
from graphopt._casts.recipe import WIDE_DTYPES, Recipe
from graphopt._thread_pool import parallel_for_address
from graphopt._torch import data_address

# Contiguous data and scales, and how they were made.
Stored = tuple[Tensor, Tensor, Recipe]

# Smaller results mostly get recycled memory, which has no faults to save.
_HUGE_BYTES = 4 << 20

instruction_set = 0  # Indexes `_core.instruction_sets()`. Only tests and benchmarks change it.


def allocate(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The faults of small pages would take several times as long as the cast."""
    result = like.new_empty(shape, dtype=dtype)
    if result.nbytes >= _HUGE_BYTES and result.is_cpu:
        _core.advise_huge_pages(result.data_ptr(), result.nbytes)
    return result


def as_matrix(tensor: Tensor) -> Tensor:
    """A copy only if no one stride steps through all its rows."""
    *leading, columns = tensor.shape
    return tensor if len(leading) == 1 else tensor.reshape(math.prod(leading), columns)


def read_address(tensor: Tensor, /) -> int:
    """`data_ptr` counts as a write: it copies a lazy clone, and outdates folded weights."""
    start: int = data_address(tensor)
    return start + int(tensor.storage_offset()) * tensor.element_size()


def run(x: Tensor, stored: Sequence[Stored], writes_wide: bool) -> bool:
    """Returns False, having done nothing, if the device has no kernels."""
    if not x.is_cpu and not x.is_cuda:
        return False
    if x.is_contiguous():  # Even a view would take as long as a small cast.
        *leading, columns = x.shape
        rows, row_stride, column_stride = math.prod(leading), columns, 1
    else:
        x = as_matrix(x)
        (rows, columns), (row_stride, column_stride) = x.shape, x.stride()
    dtype = WIDE_DTYPES.index(x.dtype)
    if writes_wide:
        address, locate = x.data_ptr(), read_address
    else:
        address, locate = read_address(x), Tensor.data_ptr
    wide = address, dtype, rows, columns, row_stride, column_stride
    sides = [(locate(data), locate(scales), recipe.fields) for data, scales, recipe in stored[::-1]]
    if x.is_cpu:
        pool = parallel_for_address(), torch.get_num_threads()
        _core.cast_on_cpu(wide, sides, writes_wide, *pool, instruction_set)
        return True
    with torch.cuda.device(x.device):
        return _core.cast_on_gpu(wide, sides, writes_wide, torch.cuda.current_stream().cuda_stream)
