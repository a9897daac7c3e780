"""Keeps the several graphs that Dynamo makes of one module drawing the same dropout masks."""

import collections
import functools
import operator
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from graphopt._example_values import example_value
from graphopt._locations import frames_of
from graphopt._torch import FakeTensor


def guard_sizes(nodes: Mapping[str, Node], bounds: Mapping[str, int]) -> None:
    """Holds a dynamic graph to the sizes for which a static one would batch the same dropouts."""
    for name, bound in bounds.items():
        bool(example_value(nodes[name]).numel() <= bound)  # Asking adds the guard.


def has_stated_ranges(module: GraphModule) -> bool:
    """Whether `mark_dynamic` was given bounds, within which any guard on a size is an error."""
    values = map(example_value, module.graph.find_nodes(op="placeholder"))
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    inputs = (mode and mode.shape_env and mode.shape_env.tracked_fakes) or ()
    return any(
        isinstance(constraint, StrictMinMaxConstraint)
        for each in inputs
        for constraint in getattr(each.symbolic_context, "constraint_sizes", None) or ()
    )


def forward_of_function(node: Node) -> GraphModule | None:
    """For a call of an `autograd.Function`."""
    if node.target is not torch.ops.higher_order.autograd_function_apply:
        return None
    forward: Any = node.args[0]
    module: GraphModule = operator.attrgetter(forward.target)(node.graph.owning_module)
    return module


class FunctionForwards:
    """Only its stack trace shows that a node was inlined from an `autograd.Function`."""

    @functools.cached_property
    def _codes_by_file(self) -> dict[str, list[CodeType]]:
        codes = collections.defaultdict(list)
        for function in _functions():
            if code := getattr(function.forward, "__code__", None):
                codes[code.co_filename].append(code)
        return codes

    def hold(self, node: Node) -> bool:
        return any(
            line == own
            for file, line in frames_of(node)
            for code in self._codes_by_file[file]
            for _, _, own in code.co_lines()
        )


def _functions(base: Any = torch.autograd.Function) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _functions(subclass)
