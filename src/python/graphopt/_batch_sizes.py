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
from torch import SymInt, Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from graphopt._example_values import example_value, leaves
from graphopt._options import Options
from graphopt._size_guards import size_constraints
from graphopt._torch import dynamo_config

_Axis = tuple[str, int]  # Of an input.

# Once batches have outgrown two plans, the next is for this much more, if that fits.
_HEADROOMS = (2, 1.25)
# Inductor fails on an empty chunk, which a size below this may give in a plan for a larger one.
_FILLS_ALL_CHUNKS = 64


@dataclass(frozen=True)
class _History:
    largest: Mapping[_Axis, int] = field(default_factory=dict)
    has_grown: bool = False


class BatchSizes:
    def __init__(self) -> None:
        self._histories: dict[Hashable, _History] = {}

    @contextlib.contextmanager
    def planning(
        self, function: Hashable, options: Options, module: GraphModule, generates_code: bool
    ) -> Iterator[Options]:
        """Gives the options for one of Dynamo's graphs. Its sizes count unless it is refused."""
        key = function, options.settings["memory_budget"], _outline(module)
        history, sizes = self._histories.get(key, _History()), _input_sizes(module)
        hints = {axis: _hint(size) for axis, size in sizes.items()}
        largest = {axis: max(hint, history.largest.get(axis, 0)) for axis, hint in hints.items()}
        grown = {axis for axis, hint in hints.items() if hint > history.largest.get(axis, hint)}
        symbols = {axis: str(size) for axis, size in sizes.items() if _is_symbol(size)}

        # A share grows with the batch, and the other budgets take the least plan anyway.
        is_bounded = options.budget_kind == "bytes" and not options.is_part_of_step
        choices = [
            largest | {axis: math.ceil(factor * hints[axis]) for axis in grown}
            for factor in (_HEADROOMS if is_bounded and history.has_grown else ())
        ]
        choices += [largest, hints] if is_bounded else [largest]
        short = {
            axis: hints[axis]
            for axis in symbols
            if generates_code and hints[axis] < min(choices[0][axis], _FILLS_ALL_CHUNKS)
        }
        by_symbol = (
            tuple((symbol, (choice | short)[axis]) for axis, symbol in symbols.items())
            for choice in choices
        )
        guarded = sorted({symbols[axis] for axis in (symbols if is_bounded else short)})
        options = options if largest == hints else options.after_larger_batch()
        yield replace(
            options, planned_sizes=[*map(dict, dict.fromkeys(by_symbol))], guarded_symbols=guarded
        )

        self._histories[key] = _History(
            {**history.largest, **largest}, history.has_grown or bool(grown)
        )
        if guarded:  # Past its limit, Dynamo would run the function eagerly and without a budget.
            dynamo_config.recompile_limit += 1
        _allow_guards(sizes)

    def forget(self) -> None:
        self._histories.clear()


def guard_planned_sizes(forward: GraphModule, bounds: Mapping[str, int]) -> None:
    for size in _input_sizes(forward).values():
        if str(size) in bounds:
            bool(size <= bounds[str(size)])  # Asking adds the guard.


def _outline(module: GraphModule) -> Hashable:
    """Models of one class share their function."""
    return frozenset(
        (node.name, tuple(map(_hint, x.shape)) if isinstance(x, torch.nn.Parameter) else x.ndim)
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(x := example_value(node), Tensor)
    )


def _input_sizes(module: GraphModule) -> dict[_Axis, int | SymInt]:
    """Those of the tensors, and the integers that only later tensors have in their shapes."""
    inputs = {node.name: example_value(node) for node in module.graph.find_nodes(op="placeholder")}
    sizes: dict[_Axis, int | SymInt] = {
        (name, axis): size
        for name, x in inputs.items()
        if isinstance(x, Tensor)
        for axis, size in enumerate(x.shape)
    }
    values = leaves([*map(example_value, module.graph.nodes)])
    used = free_symbols([size for x in values if isinstance(x, Tensor) for size in x.shape])
    others = set(map(str, used)) - set(map(str, sizes.values()))
    return sizes | {
        (name, 0): x for name, x in inputs.items() if isinstance(x, SymInt) and str(x) in others
    }


def _allow_guards(sizes: Mapping[_Axis, int | SymInt]) -> None:
    """Within a range from `mark_dynamic`, a guard is an error. Compiling again is less harm."""
    symbolic = (size for size in sizes.values() if isinstance(size, SymInt))
    shape_env = next((size.node.shape_env for size in symbolic), None)
    for axes in size_constraints(shape_env):
        axes[:] = [None] * len(axes)


def _is_symbol(size: int | SymInt) -> bool:
    return isinstance(size, SymInt) and size.node.expr.is_Symbol and bool(_hint(size))


def _hint(size: int | SymInt) -> int:
    """Zero for a size that depends on data."""
    return int(size.node.hint or 0) if isinstance(size, SymInt) else size
