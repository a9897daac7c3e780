"""Decides which of a model's parameters may be packed together, and when they may move."""

import collections
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage
from torch.nn import Module

from graphopt._module.packing.memory import (
    block_of,
    is_in_block,
    is_plain_parameter,
    move_together,
    seen_by_others,
)
from graphopt._module.packing.optimizers import step_packs_at_once
from graphopt._module.packing.pack import Pack
from graphopt._module.packing.selectors import Groups

_layouts: "weakref.WeakSet[Layout]" = weakref.WeakSet()


class Kind(NamedTuple):
    group: Hashable
    block: int | None  # The address of the one that it must stay in, or None if it may move.


class Layout:
    """A parameter may move when a graph first meets its memory, or when its block loses a member.

    At any other time a thread may be reading it, or a CUDA graph may hold its address.
    """

    def __init__(self, model: Module, groups: Groups) -> None:
        self.groups, self._model = groups, model
        self._met: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        # Another model's blocks may hold parameters that this one lacks.
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._held: set[str] = set()
        _layouts.add(self)

    def classify(self, inputs: Sequence[Any]) -> dict[int, Kind]:
        """By id, those that a pack may hold."""
        named = [(n, p) for n, p in self._model.named_parameters() if is_plain_parameter(p)]
        filled: collections.Counter[UntypedStorage | None] = collections.Counter()
        for _, parameter in named:
            filled[block_of(parameter)] += parameter.nbytes
        others = {block for layout in _layouts if layout is not self for block in layout._made}

        def is_loose(parameter: Tensor) -> bool:
            if (block := block_of(parameter)) is None:
                return parameter.untyped_storage() not in self._met
            return block not in others and filled[block] < block.nbytes()

        given = set(map(id, inputs))
        named = [(n, p) for n, p in named if id(p) in given and self.groups.get(n, ()) is not None]
        held = seen_by_others([parameter for _, parameter in named if is_loose(parameter)])
        kinds = {}
        for name, parameter in named:
            group = self.groups.get(name, ())
            if is_loose(parameter) and id(parameter) not in held:
                kinds[id(parameter)] = Kind(group, None)
                self._held.discard(name)
            elif (block := block_of(parameter)) is not None:
                kinds[id(parameter)] = Kind(group, block.data_ptr())
            elif id(parameter) in held:
                self._held.add(name)
        return kinds

    def pack(self, members: Sequence[Tensor], shape: Sequence[int], kinds: dict[int, Kind]) -> Pack:
        """Raises LookupError if they lie apart, and must stay so."""
        step_packs_at_once()
        try:
            return Pack(members, shape)
        except LookupError:
            kind, *others = {kinds.get(id(member)) for member in members}
            if others or kind is None or kind.block is not None:
                raise
        move_together(members)
        self._made.add(block_of(members[0]))  # type: ignore[arg-type]
        return Pack(members, shape)

    def meet(self, inputs: Sequence[Any]) -> None:
        self._met.update(each.untyped_storage() for each in inputs if is_plain_parameter(each))

    def describe(self) -> str:
        parameters = list(self._model.parameters())
        blocks = [block_of(parameter) for parameter in parameters if is_in_block(parameter)]
        text = f"packed: {len(blocks)} of {len(parameters)} parameters, in {len(set(blocks))} packs"
        if self._held:
            text += (
                f"\n  {len(self._held)} could not move, such as '{min(self._held)}': its memory is "
                "shared, as with a state_dict, a view, a file or NumPy"
            )
        return text
