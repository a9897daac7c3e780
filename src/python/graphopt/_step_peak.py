"""Adds up the peak of a step that has graph breaks, from autograd's record of its forward."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphopt._torch import storage_id
from graphopt._types import is_dense

Node = Any  # Of autograd.


@dataclass(frozen=True)
class Needs:
    """What one graph takes by the planner's count, in bytes."""

    peak: float
    saved: float


@dataclass(frozen=True)
class GraphCall:
    planned: Needs
    unplanned: Needs
    given: frozenset[int]  # The storages of its weights and of the step's inputs.


def ancestors(last: Node) -> list[Node]:
    """In the order in which the backward runs them, and with the weights' nodes first."""
    seen, waiting = {last}, [last]
    while waiting:
        found = {node for node, _ in waiting.pop().next_functions if node is not None} - seen
        seen |= found
        waiting += found
    return sorted(seen, key=lambda node: -node._sequence_nr())


def peaks_of_step(nodes: list[Node], calls: dict[Node, GraphCall]) -> tuple[float, float]:
    """With and without the plans, of the graphs and the eager ops up to the last graph."""
    given = {storage_id(node.variable) for node in nodes if _is_leaf(node)}
    given = given.union(*(call.given for call in calls.values()))
    nodes = [node for node in nodes if not hasattr(node, "variable")]

    last_holders = {
        storage_id(tensor): (node, tensor.untyped_storage().nbytes())
        for node in nodes
        for tensor in _saved_tensors(node)
        if storage_id(tensor) not in given
    }
    held = dict.fromkeys(nodes, 0)
    for node, size in last_holders.values():
        held[node] += size

    live: float = sum(held.values())
    spared = sum(call.unplanned.saved - call.planned.saved for call in calls.values())
    gradients: set[tuple[Node, int]] = set()
    peak = unplanned_peak = 0.0
    for node in nodes:
        inputs = [(node, index) for index in range(len(node._input_metadata))]
        outputs = {edge for edge in node.next_functions if edge[0] is not None}
        live -= sum(_bytes(edge) for edge in inputs if edge in gradients)
        if call := calls.get(node):
            spared -= call.unplanned.saved - call.planned.saved
            others = live - min(call.planned.saved, held[node])
            now, unplanned = others + call.planned.peak, others + call.unplanned.peak
        else:
            now = unplanned = live + sum(map(_bytes, [*inputs, *outputs]))
        peak, unplanned_peak = max(peak, now), max(unplanned_peak, unplanned + spared)
        live += sum(map(_bytes, outputs - gradients)) - held[node]
        gradients |= outputs
    return peak, max(peak, unplanned_peak)


def _is_leaf(node: Node) -> bool:
    return hasattr(node, "variable") and is_dense(node.variable)


def _bytes(edge: tuple[Node, int]) -> int:
    gradient = edge[0]._input_metadata[edge[1]]
    return int(torch.Size(gradient.shape).numel() * gradient.dtype.itemsize)


def _saved_tensors(node: Node) -> Iterator[Tensor]:
    """Unpacking would set off a checkpoint's recomputation, so this looks at what is stored."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                tensor = each and each.data
                if isinstance(tensor, Tensor) and is_dense(tensor) and not _is_weight(tensor):
                    yield tensor


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)
