"""Tells calls apart by everything in their arguments that a graph depends on."""

import copy
import enum
import types
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt._example_values import like_in_autograd
from graphopt._module.packs import Slice

_CONSTANTS = frozenset({int, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter, Slice})
_BY_IDENTITY = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)


def flatten(value: Any, tensors: list[Tensor]) -> Hashable:
    """Appends the tensors in `value`, and returns a key for all the rest of it."""
    kind: Any = type(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return 0
    if kind in _CONSTANTS or isinstance(value, _BY_IDENTITY):
        return kind, value
    if isinstance(value, float | complex):
        return kind, repr(value)  # NaN equals itself here, and -0.0 is not 0.0.
    if isinstance(value, tuple | list):
        parts = [flatten(item, tensors) for item in value]
    elif isinstance(value, dict):
        parts = [(flatten(key, tensors), flatten(item, tensors)) for key, item in value.items()]
    elif isinstance(value, torch.nn.Module) or not _is_only_attributes(kind):
        raise ValueError(f"an argument holds a {kind.__name__}, which cannot be compared")
    else:
        parts = []
    if kind not in (tuple, list, dict) and hasattr(value, "__dict__"):
        parts.append(flatten(vars(value), tensors))
    return kind, *parts


def _is_only_attributes(kind: type) -> bool:
    return kind is types.SimpleNamespace or (
        kind.__dictoffset__ != 0 and kind.__basicsize__ <= Call.__basicsize__
    )


def describe(tensor: Tensor) -> Hashable:
    if type(tensor) not in _PLAIN_TENSORS or tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError("an argument holds a tensor that is sparse, nested or of a subclass")
    return tensor.dtype, tensor.device, tensor.requires_grad, tensor.shape, tensor.stride()


def repeats(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Where each tensor first occurs, or nothing if they are all different."""
    ids = list(map(id, tensors))
    return tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else ()


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        tensors: list[Tensor] = []
        flatten((self.args, self.kwargs), tensors)
        return tensors

    def with_stand_ins(self) -> "Call":
        """A trace must not depend on which tensors these were: one might be a weight as well."""
        return copy.deepcopy(self, {id(tensor): _stand_in(tensor) for tensor in self.tensors()})


def _stand_in(tensor: Tensor) -> Tensor:
    shape, strides = (list(map(_example, sizes)) for sizes in (tensor.shape, tensor.stride()))
    fresh = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return like_in_autograd(fresh, tensor)


def _example(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)
