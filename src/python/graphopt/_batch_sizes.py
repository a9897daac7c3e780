"""Keeps a memory budget through batches of several sizes, such as an epoch's short last one.

That batch makes Dynamo compile a symbolic graph, which from then on serves the full ones too. So
it is planned for the largest sizes that its function has had, and not for those at hand.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from graphopt._example_values import example_value
from graphopt._inputs import source_of
from graphopt._options import Options


class BatchSizes:
    def __init__(self) -> None:
        self._largest: dict[Hashable, list[Sequence[int]]] = {}

    def note(
        self, function: Hashable, options: Options, module: GraphModule, inputs: Sequence[Any]
    ) -> Options:
        """Takes a graph as Dynamo gives it to a backend, and returns the options for its plan."""
        placeholders = module.graph.find_nodes(op="placeholder")
        given = zip(placeholders, inputs, strict=True)
        tensors = {node: x for node, x in given if isinstance(x, Tensor)}
        # Models of one class share their function.
        outline = (
            (source_of(node).name, x.shape if isinstance(x, torch.nn.Parameter) else x.ndim)
            for node, x in tensors.items()
        )
        key = function, options.settings["memory_budget"], frozenset(outline)
        ordered = sorted(tensors, key=lambda node: source_of(node).name)
        shapes = [tensors[node].shape for node in ordered]
        earlier = self._largest.get(key, shapes)
        # A long batch and a wide one need not fit together, so one call's sizes stand for all.
        is_smaller = _elements(shapes) < _elements(earlier)
        self._largest[key] = largest = earlier if is_smaller else shapes
        examples = {
            str(size): number
            for node, shape in zip(ordered, largest, strict=True)
            for size, number in zip(example_value(node).shape, shape, strict=True)
            if isinstance(size, torch.SymInt)
        }
        options = options.after_larger_batch() if is_smaller else options
        return replace(options, example_sizes=examples)

    def forget(self) -> None:
        self._largest.clear()


def _elements(shapes: list[Sequence[int]]) -> int:
    return sum(torch.Size(shape).numel() for shape in shapes)
