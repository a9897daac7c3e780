"""Parameters that lie end to end, as do their gradients, and whose optimizer state can too."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._module.packing.memory import (
    addresses,
    are_the_same,
    as_one,
    follows,
    is_in_block,
    users_of,
    versions,
)

State = dict[Any, dict[str, Any]]

# The state that is one number for a whole parameter.
_COUNTERS = ("step", "mu_product", "eta", "mu")

_gradient = operator.attrgetter("grad")


class Run:
    """Makes each member's state a view of the run's. Raises LookupError if they cannot share."""

    def __init__(self, members: list[Tensor], state: State) -> None:
        self._entries = [state.get(member, {}) for member in members]
        joined = _share_state(members, self._entries)
        self._views = list(_values(self._entries))
        self._storages = [whole.untyped_storage() for whole in joined.values()]
        self._counters = {key: joined[key] for key in _COUNTERS if key in joined}
        self.state = joined | {key: each[0].clone() for key, each in self._counters.items()}

        self.members, self.whole = members, as_one(members, [sum(map(Tensor.numel, members))])
        # An optimizer that takes no more steps must not keep the weights' old memory.
        self._watch = weakref.ref(members[0].untyped_storage(), self._release)
        self._addresses = addresses(members)
        self._offsets = [address - self._addresses[0] for address in self._addresses]
        self._marks = self._read_marks()

    def _release(self, _: object) -> None:
        self._addresses, self.whole = [], torch.empty(0)

    def _read_marks(self) -> list[int]:
        """These change if a counter is written, or a view of the state gets other `.data`."""
        return [versions(self._counters.values()), *map(users_of, self._storages)]

    def is_intact(self) -> bool:
        return (
            addresses(self.members) == self._addresses
            and are_the_same(list(_values(self._entries)), self._views)
            and self._read_marks() == self._marks
        )

    def belongs_to(self, state: State) -> bool:
        return not self.state or are_the_same(list(map(state.get, self.members)), self._entries)

    def begin(self) -> bool:
        """Gives `whole` its gradient, if this step can take it for the members."""
        gradients = list(map(_gradient, self.members))
        try:
            starts = addresses(gradients)
            gradient = gradients[0].as_strided(self.whole.shape, (1,))
        except (TypeError, RuntimeError):  # One is None or sparse, or the first stands alone.
            return False
        if (
            starts != list(map(starts[0].__add__, self._offsets))
            or not all(map(Tensor.is_contiguous, gradients))
            or gradient.dtype != self.whole.dtype
            or not self.is_intact()
        ):
            return False
        self.whole.grad, self._version = gradient, self.whole._version
        return True

    def finish(self) -> None:
        self.whole.grad = None
        if self.whole._version != self._version:
            torch.autograd.graph.increment_version(self.members)
        for key, each in self._counters.items():
            each.copy_(self.state[key])
        self._marks[0] = versions(self._counters.values())


def _values(entries: list[dict[str, Any]]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(dict.values, entries))


def _share_state(members: list[Tensor], entries: list[dict[str, Any]]) -> dict[str, Tensor]:
    if any(entry.keys() != entries[0].keys() for entry in entries):
        raise LookupError("their state differs")
    joined = {key: _join(key, members, [entry[key] for entry in entries]) for key in entries[0]}
    sizes = [member.numel() for member in members]
    for key, whole in joined.items():
        parts = whole.unbind() if key in _COUNTERS else whole.split(sizes)
        for entry, part in zip(entries, parts, strict=True):
            entry[key] = part.view(entry[key].shape)
    return joined


def _join(key: str, members: list[Tensor], values: list[Any]) -> Tensor:
    for member, value in zip(members, values, strict=True):
        if (
            type(value) is not Tensor
            or value.shape != (() if key in _COUNTERS else member.shape)
            or (value.dtype, value.device) != (values[0].dtype, values[0].device)
            or (value.is_cpu and value.is_shared())
        ):
            raise LookupError(f"'{key}' is not as PyTorch makes it")
    whole = torch.cat([value.flatten() for value in values])
    if key in _COUNTERS and len(set(whole.tolist())) > 1:
        raise LookupError("they have taken different numbers of steps")
    return whole


def find_runs(parameters: Sequence[Tensor], state: State, known: Sequence[Run]) -> list[Run]:
    if len(set(map(id, parameters))) < len(parameters):  # One is stepped twice.
        return []
    stretches: list[list[Tensor]] = []
    for parameter in sorted(filter(_may_join, parameters), key=Tensor.data_ptr):
        if stretches and _continues(stretches[-1][-1], parameter):
            stretches[-1].append(parameter)
        else:
            stretches.append([parameter])
    current = (run for run in known if run.belongs_to(state) and run.is_intact())
    intact = {tuple(map(id, run.members)): run for run in current}
    runs = []
    for members in (stretch for stretch in stretches if len(stretch) > 1):
        with contextlib.suppress(LookupError):
            runs.append(intact.get(tuple(map(id, members))) or Run(members, state))
    return runs


def _may_join(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return type(gradient) is Tensor and not gradient.is_sparse and is_in_block(parameter)


def _continues(first: Tensor, second: Tensor) -> bool:
    a, b = _gradient(first), _gradient(second)
    is_beside = (
        a.untyped_storage() is b.untyped_storage() and a.data_ptr() + a.nbytes == b.data_ptr()
    )
    return is_beside and follows(first, second)
