"""Parameters that lie end to end, as do their gradients, and whose optimizer state can too."""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._module.packing.memory import addresses, as_one, follows, is_in_block, versions

State = dict[Any, dict[str, Any]]

# The state that is one number for a whole parameter.
_COUNTERS = ("step", "mu_product", "eta", "mu")

_gradient = operator.attrgetter("grad")


class Run:
    """Makes each member's state a view of the run's. Raises LookupError if they cannot share."""

    def __init__(self, members: list[Tensor], state: State) -> None:
        sizes = [member.numel() for member in members]
        entries = [state.get(member, {}) for member in members]
        if any(entry.keys() != entries[0].keys() for entry in entries):
            raise LookupError("their state differs")
        joined = {key: _join(key, members, [e[key] for e in entries]) for key in entries[0]}
        for key, whole in joined.items():
            parts = whole.unbind() if key in _COUNTERS else whole.split(sizes)
            for entry, part in zip(entries, parts, strict=True):
                entry[key] = part.view(entry[key].shape)

        self.members, self.whole = members, as_one(members, [sum(sizes)])
        # An optimizer that takes no more steps must not keep the weights' old memory.
        self._watch = weakref.ref(members[0].untyped_storage(), self._release)
        self._counters = {key: joined[key] for key in _COUNTERS if key in joined}
        self.state = joined | {key: each[0].clone() for key, each in self._counters.items()}
        self._offsets = [0, *itertools.accumulate(member.nbytes for member in members[:-1])]
        self._addresses, self._versions = self._locate(state), versions(self._counters.values())

    def _release(self, _: object) -> None:
        self._addresses, self.whole = [], torch.empty(0)

    def is_intact(self, state: State) -> bool:
        with contextlib.suppress(TypeError, RuntimeError):  # Some of the state is no dense tensor.
            is_in_place = self._locate(state) == self._addresses
            return is_in_place and versions(self._counters.values()) == self._versions
        return False

    def begin(self, state: State) -> bool:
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
            or not self.is_intact(state)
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
        self._versions = versions(self._counters.values())

    def _locate(self, state: State) -> list[int]:
        entries = map(state.get, self.members) if self.state else ()
        tensors = itertools.chain.from_iterable(map(dict.values, entries))  # type: ignore[arg-type]
        return addresses(itertools.chain(self.members, tensors))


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
    intact = {tuple(map(id, run.members)): run for run in known if run.is_intact(state)}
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
