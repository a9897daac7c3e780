"""Lays parameters end to end in one block of memory, and finds those that lie so.

Each gets a storage of its own that points into the block. So whatever saves, copies or shares one
parameter sees that one alone, and nothing but we can reach the block, to move or free it.
"""

import collections
import gc
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from graphopt._torch import has_storage, storage_id, storage_use_count
from graphopt._types import is_dense

_BLOCK = "_graphopt_block"

_version = operator.attrgetter("_version")


def addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def are_the_same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def users_of(storage: UntypedStorage) -> int:
    """Counts its tensors, and its Python object."""
    return storage_use_count(storage._cdata)


def versions(tensors: Iterable[Tensor]) -> int:
    """A number that grows with every write that autograd knows of."""
    return sum(map(_version, tensors))


def is_plain_parameter(value: Any) -> bool:
    is_dense_parameter = type(value) is Parameter and is_dense(value)
    return is_dense_parameter and not (value.is_meta or value.is_inference())


def is_in_block(tensor: Tensor) -> bool:
    return is_plain_parameter(tensor) and block_of(tensor) is not None


def block_of(tensor: Tensor) -> UntypedStorage | None:
    block: UntypedStorage | None = getattr(tensor.untyped_storage(), _BLOCK, None)
    # `share_memory_` keeps the storage, and gives it other memory.
    is_inside = block is not None and 0 <= tensor.data_ptr() - block.data_ptr() < block.nbytes()
    return block if is_inside else None


def follows(first: Tensor, second: Tensor) -> bool:
    """Whether the second starts where the first ends, in one block."""
    block = block_of(first)
    return (
        block is not None
        and block is block_of(second)
        and first.data_ptr() + first.nbytes == second.data_ptr()
        and first.dtype == second.dtype
        and first.is_contiguous()
        and second.is_contiguous()
    )


def as_one(members: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """One tensor over the members' memory. Raises LookupError unless they lie end to end."""
    first, block = members[0], block_of(members[0])
    if block is None or not all(itertools.starmap(follows, itertools.pairwise(members))):
        raise LookupError("they lie apart")
    offset = (first.data_ptr() - block.data_ptr()) // first.element_size()
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    with torch.inference_mode(False):
        return first.new_empty(0).set_(block, offset, shape, strides)


def seen_by_others(tensors: Sequence[Tensor]) -> set[int]:
    """The ids of those whose memory something else may see: a view, NumPy, DLPack or a process.

    A view that only autograd holds does not count, since its backward wants the old values.
    """
    seen = {id(tensor) for tensor in tensors if is_lent(tensor)}
    if viewed := list(filter(has_views, tensors)):
        everything = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
        users = collections.Counter(map(storage_id, filter(has_storage, everything)))
        has_hidden_objects = gc.get_freeze_count() > 0
        seen |= {id(t) for t in viewed if has_hidden_objects or users[storage_id(t)] > 1}
    return seen


def has_views(tensor: Tensor) -> bool:
    return users_of(tensor.untyped_storage()) > 2


def is_lent(tensor: Tensor) -> bool:
    """Whether its memory belongs to another library or process too."""
    storage = tensor.untyped_storage()
    is_foreign = not storage.resizable() and block_of(tensor) is None
    # DLPack holds a frozen tensor itself, and refuses any other.
    is_exported = not tensor.requires_grad and tensor._use_count() > 1
    return is_foreign or is_exported or (tensor.is_cpu and storage.is_shared())


def move_together(members: Sequence[Tensor]) -> None:
    """Every step leaves each member whole, so an interrupt does no harm."""
    with torch.inference_mode(False), torch.no_grad():
        block = torch.cat([member.flatten() for member in members]).untyped_storage()
        start = 0
        for member in members:
            storage = block[start : start + member.nbytes]
            setattr(storage, _BLOCK, block)
            member.data = member.new_empty(0).set_(storage, 0, member.shape, member.stride())
            start += member.nbytes
