"""Keeps a memory budget through batches of several sizes.

A second size, such as an epoch's short last batch, makes Dynamo compile a symbolic graph that then
serves all. So it is planned for the largest sizes that its function has had, and a guard sends a
still larger batch to be planned anew.
"""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.fx import GraphModule

from graphopt._draws import has_stated_ranges
from graphopt._example_values import example_value
from graphopt._options import Options

_Shapes = dict[str, tuple[int, ...]]  # By input.

# How far beyond a batch to plan, each time that one outgrows the guard. It rises steeply, since
# after eight compilations Dynamo would run the function eagerly.
_HEADROOM = (1, 2, 8, 1024)


@dataclass(frozen=True)
class _History:
    largest: _Shapes = field(default_factory=dict)  # Of one call.
    bounds: _Shapes = field(default_factory=dict)  # What the latest graph serves.
    growths: int = 0

    def after(self, shapes: _Shapes) -> "_History":
        factor = _HEADROOM[min(self.growths, len(_HEADROOM) - 1)]
        bounds = {
            name: tuple(
                factor * size if size > bound else bound
                for size, bound in zip(shape, self.bounds.get(name, shape), strict=True)
            )
            for name, shape in shapes.items()
        }
        has_grown = bool(self.bounds) and bounds != self.bounds
        # A long batch and a wide one need not fit together, so one call's sizes stand for all.
        return _History(max(shapes, self.largest, key=_elements), bounds, self.growths + has_grown)


class BatchSizes:
    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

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
        history = self._histories.get(key, _History()).after(shapes)
        if history.largest != shapes:
            options = options.after_larger_batch()
        examples = _by_symbol(tensors, history.largest)
        options = replace(options, example_sizes=examples)
        # A share grows with the batch, and the other budgets take the least plan anyway.
        if options.budget_kind == "bytes" and not options.is_part_of_step:
            largest = _limit_sizes(tensors, history.bounds, has_stated_ranges(module))
            options = replace(options, largest_sizes={} if largest == examples else largest)
        yield options
        self._histories[key] = history

    def forget(self) -> None:
        self._histories.clear()


def _symbolic_sizes(
    tensors: Mapping[str, Tensor], shapes: _Shapes
) -> Iterator[tuple[torch.SymInt, int]]:
    for name, x in tensors.items():
        for size, number in zip(x.shape, shapes[name], strict=True):
            if isinstance(size, torch.SymInt) and _hint(size):
                yield size, number


def _by_symbol(tensors: Mapping[str, Tensor], shapes: _Shapes) -> dict[str, int]:
    return {str(size): number for size, number in _symbolic_sizes(tensors, shapes)}


def _limit_sizes(tensors: Mapping[str, Tensor], bounds: _Shapes, is_stated: bool) -> dict[str, int]:
    """Returns the largest that the graph serves. A range that the user states takes no guard."""
    largest = {}
    for size, bound in _symbolic_sizes(tensors, bounds):
        if is_stated:
            stated = size.node.shape_env.bound_sympy(size.node.expr).upper
            largest[str(size)] = int(min(stated, _HEADROOM[-1] * bound))
        else:
            largest[str(size)] = max(bound, 3)  # Symbols start at 2, and one value is no symbol.
            bool(size <= largest[str(size)])  # Asking adds the guard.
    return largest


def _hint(size: int | torch.SymInt) -> int:
    """Zero for a size that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def _elements(shapes: _Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
