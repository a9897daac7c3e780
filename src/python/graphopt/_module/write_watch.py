"""Notices writes to tensors, even through `.data` or a fused optimizer, which bump no version.

A storage that is marked copy-on-write loses the mark when anything asks for its memory in order
to write. With no second owner, nothing is ever copied.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

_C: Any = torch._C

# Someone else may mark a storage again after a write, so the marks are numbered.
_marks = 0
_marked_at: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()
_loans: "weakref.WeakKeyDictionary[torch.UntypedStorage, list[StorageWeakRef]]" = (
    weakref.WeakKeyDictionary()
)


def lend(whole: torch.UntypedStorage, part: torch.UntypedStorage) -> None:
    """A write to `part`, a slice of `whole`, leaves the mark on `whole` as it is."""
    _loans.setdefault(whole, []).append(StorageWeakRef(part))
    if _loans[whole][0].expired():
        _is_lent(whole)  # This drops the dead ones.


def _is_lent(storage: torch.UntypedStorage) -> bool:
    loans = _loans.get(storage, [])
    loans[:] = (loan for loan in loans if not loan.expired())
    return bool(loans)


def can_watch(tensor: Tensor) -> bool:
    """False for memory that PyTorch does not own: NumPy's, a file's, or other processes' too."""
    global _marks
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    if not tensor.untyped_storage().resizable():  # A NumPy array may have been given its address.
        return False
    if not _C._is_cow_tensor(tensor):
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return False
        _marks += 1
        _marked_at[tensor.untyped_storage()] = _marks
    return bool(_C._is_cow_tensor(tensor))


class WriteWatch:
    """`read` must keep their memory, and `copied`, which are among them, their contents too."""

    def __init__(self, read: Sequence[Tensor], copied: Sequence[Tensor]) -> None:
        self._read, self._copied = read, copied
        self._is_sound = all(can_watch(t) and not _is_lent(t.untyped_storage()) for t in copied)
        self._marks = _marks
        self._addresses = list(map(_C._data_address, read))
        self._alive = [tensor.untyped_storage() for tensor in read]  # No address gets reused.

    def is_quiet(self) -> bool:
        if self._marks != _marks:
            marks = (_marked_at.get(tensor.untyped_storage(), 0) for tensor in self._copied)
            self._is_sound &= all(mark <= self._marks for mark in marks)
            self._marks = _marks
        return (
            self._is_sound
            and all(map(_C._is_cow_tensor, self._copied))
            and list(map(_C._data_address, self._read)) == self._addresses
        )
