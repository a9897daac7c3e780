"""Keeps a memory budget through batches of several sizes, such as an epoch's short last one.

That batch makes Dynamo compile a symbolic graph, which from then on serves the full ones too. So
it is planned for the largest sizes that its function has had, and not for those at hand.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from graphopt._example_values import example_value
from graphopt._options import Options

_Shapes = dict[str, tuple[int, ...]]  # By input.


class BatchSizes:
    def __init__(self) -> None:
        self._largest: dict[Hashable, _Shapes] = {}

    @contextlib.contextmanager
    def planning(
        self, function: Hashable, options: Options, module: GraphModule
    ) -> Iterator[Options]:
        """Gives the options for one of Dynamo's graphs. Its sizes count unless it is refused."""
        values = {n.name: example_value(n) for n in module.graph.find_nodes(op="placeholder")}
        tensors = {name: x for name, x in values.items() if isinstance(x, Tensor)}
        shapes = {name: tuple(map(_hint, x.shape)) for name, x in tensors.items()}
        # Models of one class share their function.
        outline = frozenset(
            (name, shapes[name] if isinstance(x, torch.nn.Parameter) else x.ndim)
            for name, x in tensors.items()
        )
        key = function, options.settings["memory_budget"], outline
        # A long batch and a wide one need not fit together, so one call's sizes stand for all.
        if _elements(shapes) < _elements(self._largest.get(key, {})):
            shapes, options = self._largest[key], options.after_larger_batch()
        examples = {
            str(size): number
            for name, x in tensors.items()
            for size, number in zip(x.shape, shapes[name], strict=True)
            if isinstance(size, torch.SymInt)
        }
        yield replace(options, example_sizes=examples)
        self._largest[key] = shapes

    def forget(self) -> None:
        self._largest.clear()


def _hint(size: int | torch.SymInt) -> int:
    """Zero for a size that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _elements(shapes: _Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
