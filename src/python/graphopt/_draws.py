"""Keeps the several graphs that Dynamo makes of one module drawing the same dropout masks."""

import collections
import functools
import operator
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from graphopt._example_values import example_value
from graphopt._locations import frames_of, users_line
from graphopt._size_guards import size_constraints
from graphopt._torch import FakeTensor, current_graph_task_id, is_forward_ad_enabled


class ReplayError(RuntimeError):
    """Leaving the graph as it was would be no less wrong."""


def guard_sizes(nodes: Mapping[str, Node], bounds: Mapping[str, int]) -> None:
    """Holds a dynamic graph to the sizes for which a static one would batch the same dropouts."""
    for name, bound in bounds.items():
        bool(example_value(nodes[name]).numel() <= bound)  # Asking adds the guard.


def ends_in_break(module: GraphModule) -> bool:
    reason = getattr(module, "compile_subgraph_reason", None)
    return bool(reason and reason.graph_break)


class Draws:
    """The dropouts of one of Dynamo's graphs, by the user's lines.

    Reentrant checkpointing drops the marks of `mark_dynamic` before it recomputes, and a graph
    break may come in one grad mode only. So each graph is compared with the earlier ones.
    """

    _earlier: ClassVar[dict[bool, dict[tuple[str, ...], "Draws"]]] = {False: {}, True: {}}

    def __init__(self, module: GraphModule) -> None:
        self._lines = tuple(users_line(node) for node in module.graph.nodes if _is_dropout(node))
        self._ends_in_break = ends_in_break(module)
        self._is_batched = False
        alike = (graphs.get(self._lines) for graphs in self._earlier.values() if self._lines)
        # Where the user has stated a range, no guard may be added.
        self.takes_any_size: bool = _has_stated_ranges(module) or any(
            each and each.takes_any_size for each in alike
        )

    def record(self, is_batched: bool) -> None:
        """Raises if checkpointing pairs this graph with one that draws otherwise."""
        self._is_batched, grad = is_batched, torch.is_grad_enabled()
        others = self._earlier[not grad]
        for other in () if self._lines in others else others.values():
            shared = set(self._lines).intersection(other._lines)
            if shared and (is_batched or other._is_batched) and self._is_paired_with(other):
                raise ReplayError(
                    f"checkpointing would draw other dropout masks at {min(shared)} than its "
                    "forward did, since the graph breaks in one grad mode only; remove that break, "
                    "pass use_reentrant=False, or set the option batch_dropout to False"
                )
        self._earlier[grad][self._lines] = self

    def _is_paired_with(self, other: "Draws") -> bool:
        """A recomputation's forward has been compiled, but a forward's recomputation may not be."""
        if torch.is_grad_enabled():
            return current_graph_task_id() != -1 and self._lines not in self._earlier[True]
        is_in_function = not is_forward_ad_enabled() and not torch.is_inference_mode_enabled()
        return is_in_function and self._ends_in_break != other._ends_in_break

    @classmethod
    def forget(cls) -> None:
        for graphs in cls._earlier.values():
            graphs.clear()


def _is_dropout(node: Node) -> bool:
    return getattr(node.target, "__name__", "").partition(".")[0] in ("dropout", "dropout_")


def _has_stated_ranges(module: GraphModule) -> bool:
    """Whether `mark_dynamic` was given bounds, within which any guard on a size is an error."""
    values = map(example_value, module.graph.find_nodes(op="placeholder"))
    mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
    inputs = size_constraints(mode.shape_env if mode else None)
    return any(isinstance(each, StrictMinMaxConstraint) for axes in inputs for each in axes)


def forward_of_function(node: Node) -> GraphModule | None:
    """For a call of an `autograd.Function`."""
    if node.target is not torch.ops.higher_order.autograd_function_apply:
        return None
    forward: Any = node.args[0]
    module: GraphModule = operator.attrgetter(forward.target)(node.graph.owning_module)
    return module


class FunctionForwards:
    """Only its stack trace shows that a node was inlined from an `autograd.Function`."""

    def __init__(self) -> None:
        self._answers: dict[str | None, bool] = {}

    @functools.cached_property
    def _codes_by_file(self) -> dict[str, list[CodeType]]:
        codes = collections.defaultdict(list)
        for function in _functions():
            if code := getattr(function.forward, "__code__", None):
                codes[code.co_filename].append(code)
        return codes

    def hold(self, node: Node) -> bool:
        trace = node.meta.get("stack_trace")
        if trace not in self._answers:
            self._answers[trace] = any(
                line == own
                for file, line in frames_of(node)
                for code in self._codes_by_file[file]
                for _, _, own in code.co_lines()
            )
        return self._answers[trace]


def _functions(base: Any = torch.autograd.Function) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _functions(subclass)
