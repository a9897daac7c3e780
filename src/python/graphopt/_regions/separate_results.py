"""Lets one node of autograd's graph serve results that get separate backwards, as task heads do.

A backward through that node reaches all of its operands, and hands `None` to those that only other
results depend on. `fuse_tiles` sees to it that these are parameters, to which nothing happens then.
"""

import operator
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from graphopt._regions.region import Flags, Training
from graphopt._torch import keeps_current_graph, top_saved_tensors_hooks

_version, _is_leaf, _hooks = map(operator.attrgetter, ("_version", "is_leaf", "_backward_hooks"))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def can_share_a_node(parameters: Sequence[Tensor]) -> bool:
    """Hooks would see those `None`s, DDP's among them, and would miss what the node keeps."""
    if is_distributed() or top_saved_tensors_hooks(False) is not None:
        return False
    return all(map(_is_leaf, parameters)) and not any(map(_hooks, parameters))


class SharedSaves:
    """What `save_for_backward` would be, if it kept apart what each result needs."""

    def __init__(
        self, training: Training, snapshot: Tensor, saved: list[Tensor], results: list[Tensor]
    ) -> None:
        self._training, self._snapshot, self._saved = training, snapshot, saved
        # A result itself would keep its node alive for ever.
        self._watched = [*saved, *map(Tensor.detach, results)]
        self._versions = list(map(_version, self._watched))
        self._is_pending = list(training.takes_gradient)

    def take(self, is_given: Flags) -> tuple[Tensor, list[Tensor]]:
        """The snapshot and the saved operands, for a backward from these results."""
        if not all(compress(self._is_pending, is_given)):
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Pass retain_graph=True to the first backward."
            )
        if (versions := list(map(_version, self._watched))) != self._versions:
            self._check_unwritten(is_given, versions)
        taken = self._snapshot, self._saved
        if not keeps_current_graph():
            self._is_pending = list(map(operator.gt, self._is_pending, is_given))
            if not any(self._is_pending):
                del self._snapshot, self._saved, self._watched
        return taken

    def _check_unwritten(self, is_given: Flags, versions: list[int]) -> None:
        training = self._training
        adjoint = training.adjoint(is_given).compiled
        is_needed = [
            *compress(adjoint.is_saved, training.is_saved),
            *compress(adjoint.is_result_saved, training.is_result_saved),
        ]
        rows = zip(self._watched, versions, self._versions, strict=True)
        for tensor, version, expected in compress(rows, is_needed):
            if version != expected:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                    f"{version}; expected version {expected} instead"
                )
