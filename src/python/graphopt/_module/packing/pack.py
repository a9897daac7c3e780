"""Hands a graph its packed parameters as one tensor, and each of them its own gradient."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._module.packing.memory import addresses, are_the_same, as_one, versions


class Pack:
    """Raises LookupError unless the members lie end to end."""

    def __init__(self, members: Sequence[Tensor], shape: Sequence[int]) -> None:
        self.members, self.shape, self._whole = members, shape, as_one(members, shape)
        self._addresses, self._first = addresses(members), members[0]._cdata
        self._connected: Tensor | None = None
        # A graph that is no longer called must not keep the weights' old memory.
        self._watch = weakref.ref(members[0].untyped_storage(), self._release)

    def _release(self, _: object) -> None:
        self._addresses, self._whole, self._connected = [], torch.empty(0), None

    def is_made_of(self, members: Sequence[Tensor]) -> bool:
        return (
            are_the_same(members, self.members)
            and addresses(members) == self._addresses
            and members[0]._cdata == self._first  # `swap_tensors` changes nothing else.
        )

    def read(self) -> Tensor:
        if not (torch.is_grad_enabled() and self.members[0].requires_grad):
            return self._whole
        if self._connected is not None:
            return self._connected
        connected: Tensor = _Connect.apply([self._whole], *self.members)
        # The node saves nothing, so every step can use it. But on an accelerator it would tie the
        # members' gradients to one stream, and a CUDA graph is captured on another.
        if connected.is_cpu:
            self._connected = connected
        return connected


class _Connect(torch.autograd.Function):
    """What `stack` or `cat` is to autograd, for a result that exists already."""

    @staticmethod
    def forward(ctx: Any, whole: list[Tensor], *members: Tensor) -> Tensor:
        shapes = [member.shape for member in members]
        is_stack = len(set(shapes)) == 1
        ctx.heights = None if is_stack else [shape[0] for shape in shapes]
        ctx.shape = (len(shapes), *shapes[0]) if is_stack else (-1, *shapes[0][1:])
        ctx.set_materialize_grads(False)
        ctx.count = len(members)
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * (1 + ctx.count)
        # Autograd adopts these views as they are, and may have given `gradient` to others too.
        own = gradient.clone(memory_format=torch.contiguous_format).view(ctx.shape)
        return None, *(own.split_with_sizes(ctx.heights) if ctx.heights else own.unbind())


def pass_on_writes(packs: Sequence[Pack], wholes: Sequence[Tensor]) -> Callable[[object], None]:
    """Returns a hook after which autograd raises if it saved a pack, and a member was written."""
    before = [(pack.members, versions(pack.members)) for pack in packs]

    def hook(_: object) -> None:
        for whole, (members, count) in zip(wholes, before, strict=True):
            if versions(members) != count:
                torch.autograd.graph.increment_version(whole)

    return hook
