"""Lets one node of autograd's graph serve results that get separate backwards, as task heads do.

A backward through that node reaches all of its operands, and hands `None` to those that only other
results depend on. `fuse_tiles` sees to it that these are parameters, to which nothing happens then.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from graphopt._regions.region import Flags, Training
from graphopt._torch import keeps_current_graph, top_saved_tensors_hooks

_version, _is_leaf = operator.attrgetter("_version"), operator.attrgetter("is_leaf")
_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def can_share_a_node(parameters: Sequence[Tensor]) -> bool:
    """Hooks would see those `None`s, DDP's among them, and would miss what the node keeps."""
    if is_distributed() or top_saved_tensors_hooks(False) is not None:
        return False
    return all(map(_is_leaf, parameters)) and not any(map(any, map(_hooks, parameters)))


def hide_from_hooks(accumulators: Sequence[Any]) -> None:
    """For this backward, keeps the hooks of some `AccumulateGrad` nodes from seeing a `None`."""
    for node in accumulators:
        if any(_hooks(node.variable)):
            raise RuntimeError(
                "a parameter got a hook after the forward, and this backward has no gradient for "
                "it; add the hook first, or set the option fuse_tiles.across_results to False"
            )
        for register in (node.register_prehook, node.register_hook):
            with register(print) as handle:  # Only a handle leads to a node's hooks.
                hooks = handle.hooks_dict_ref()
            if hooks:
                _skip_without_gradient(hooks)


def _skip_without_gradient(hooks: dict[int, Callable[..., Any]]) -> None:
    def call(hook: Callable[..., Any], *gradients: Any) -> Any:
        return None if gradients[-1][0] is None else hook(*gradients)

    originals = dict(hooks)
    hooks.update({key: functools.partial(call, hook) for key, hook in originals.items()})
    torch.autograd.Variable._execution_engine.queue_callback(
        lambda: hooks.update({key: originals[key] for key in originals.keys() & hooks})
    )


class SharedSaves:
    """What `save_for_backward` would be, if it kept apart what each result needs."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._pending = set(_positions(training.takes_gradient))

    def keep(self, snapshot: Tensor, saved: list[Tensor]) -> None:
        self._kept = [snapshot, *saved]

    def separate(self, joint_results: Sequence[Tensor]) -> list[Tensor]:
        """Gives each result a small node of its own. So its hooks see only its own backward, and
        nothing is kept for it once no backward can start from it."""
        results = list(joint_results)
        for i in _positions(self._training.takes_gradient):
            results[i] = results[i].clone()  # A write in place would replace a view's node.
            node: Any = results[i].grad_fn
            node.metadata["graphopt"] = _Claim(self, i)
        # A result itself would keep its node alive for ever.
        detached = map(Tensor.detach, compress(results, self._training.is_result_saved))
        self._watched = [*self._kept[1:], *detached]
        self._versions = list(map(_version, self._watched))
        return results

    def take(self, is_given: Flags) -> list[Tensor]:
        """The snapshot and the saved operands, for a backward from these results."""
        if not self._pending.issuperset(given := _positions(is_given)):
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have "
                "been freed. Pass retain_graph=True to the first backward."
            )
        if (versions := list(map(_version, self._watched))) != self._versions:
            self._check_unwritten(is_given, versions)
        taken = self._kept
        if not keeps_current_graph():
            self.release(*given)
        return taken

    def release(self, *results: int) -> None:
        self._pending.difference_update(results)
        if not self._pending:
            self._kept, self._watched = [], []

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


class _Claim:
    """Lives as long as one result's node."""

    def __init__(self, saves: SharedSaves, result: int) -> None:
        self._saves, self._result = saves, result

    def __del__(self) -> None:
        self._saves.release(self._result)


def _positions(flags: Sequence[bool]) -> list[int]:
    return list(compress(range(len(flags)), flags))
