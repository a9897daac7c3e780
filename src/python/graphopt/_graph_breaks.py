"""Keeps a step to its memory budget when Dynamo breaks it into several graphs.

Each takes its least plan, since none can tell what the others hold. Their sum is checked once the
forward is complete, before the first backward has made a gradient.
"""

import functools
import json
import logging
import math
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from graphopt import _core
from graphopt._draws import ends_in_break
from graphopt._options import BudgetError, Options
from graphopt._step_peak import GraphCall, Needs, Node, ancestors, peaks_of_step
from graphopt._torch import dynamo_config, storage_id, tree_leaves
from graphopt._types import is_dense

_PYTORCH = Path(torch.__file__).parent

_latest = threading.local()  # The planner runs within the backend's call, on its thread.


def log_without_breaks() -> None:
    """Lets Hugging Face's one-time messages wait until the graph has run. One of them would part
    GPT-2's logits from its loss."""
    methods = (getattr(logging.Logger, name, None) for name in ("warning_once", "info_once"))
    dynamo_config.reorderable_logging_functions.update(filter(None, methods))


def noting_graph_breaks(options: Options, module: GraphModule) -> Options:
    """For a backend, while Dynamo is calling it."""
    vars(_latest).pop("run", None)
    if not options.has_memory_budget or not (ends_in_break(module) or _has_uncompiled_caller()):
        return options
    options = options.as_part_of_step()
    if torch.is_grad_enabled() and is_summed(options):
        warnings.warn(
            "graphopt: the step has a graph break, and no graph can tell what the others hold, so "
            "each takes its least memory, as with memory_budget='min'. Without the break a faster "
            "plan may fit; fullgraph=True shows its cause",
            stacklevel=1,
        )
    return options


def is_summed(options: Options) -> bool:
    """Whether the graph shares with others a budget that they could exceed."""
    return options.is_part_of_step and options.budget_kind != "least"


def check_sum(results: Any) -> None:
    """For the results of a step that ends in eager ops, which the last graph's check would miss."""
    for result in tree_leaves(results):
        if isinstance(result, Tensor) and result.grad_fn is not None:
            nodes = ancestors(result.grad_fn)
            if part := next((n.graphopt_part for n in nodes if hasattr(n, "graphopt_part")), None):
                part.check(result.grad_fn)


def note_plan(options: Options, run: _core.Run) -> None:
    if is_summed(options):
        _latest.run = run


def checking_the_sum(options: Options, compiled: Callable[..., Any]) -> Callable[..., Any]:
    """For what a backend is about to return."""
    run = vars(_latest).pop("run", None)
    figures = json.loads(run.statistics()) if run else {}
    if "peak_bytes_after" not in figures:
        return compiled
    part = _Part(str(options.settings["memory_budget"]), figures)

    @functools.wraps(compiled)
    def call(*inputs: Any) -> Any:
        results = compiled(*inputs)
        if not part.is_checked:
            part.watch(inputs, results)
        return results

    return call


class _Part:
    """One graph of a step."""

    def __init__(self, budget: str, figures: dict[str, Any]) -> None:
        self.budget, self.is_checked = budget, False
        self._bytes = figures.get("budget_bytes", 0)
        self._fraction = figures.get("budget_fraction", 0)
        self._planned, self._unplanned = [
            Needs(figures[f"peak_bytes_{when}"], figures[f"saved_bytes_{when}"])
            for when in ("after", "before")
        ]

    def watch(self, inputs: Any, results: Any) -> None:
        node = _node_of_call(inputs, results)
        if node is None:
            return
        given = (x for x in inputs if isinstance(x, Tensor) and x.grad_fn is None and is_dense(x))
        node.graphopt_part = self
        node.graphopt_call = GraphCall(
            self._planned, self._unplanned, frozenset(map(storage_id, given))
        )
        held = weakref.ref(node)  # The node holds its hook.
        node.register_prehook(lambda _: self.check(held()))

    def check(self, last: Node) -> None:
        if self.is_checked:
            return
        nodes = ancestors(last)
        parts = {node: node.graphopt_part for node in nodes if hasattr(node, "graphopt_part")}
        calls = {node: node.graphopt_call for node in parts if parts[node].budget == self.budget}
        peak, unplanned = peaks_of_step(nodes, calls)
        if peak > (self._bytes or self._fraction * unplanned):
            raise BudgetError(
                f"memory_budget {self.budget} cannot be met: the least that can is "
                f"{math.ceil(peak / 1e4) / 100}MB, or {math.ceil(100 * peak / unplanned) / 100} of "
                f"the unplanned {unplanned / 1e6:.2f}MB. That is the sum over the {len(calls)} "
                "graphs into which the step breaks. One graph may need less; fullgraph=True shows "
                "the cause of a break"
            )
        for node in calls:
            parts[node].is_checked = True


def _node_of_call(inputs: Any, results: Any) -> Node | None:
    """A result may also be a view that PyTorch takes afterwards, of an input too."""
    earlier = {x.grad_fn for x in inputs if isinstance(x, Tensor)} | {None}
    for result in results:
        node = getattr(result, "grad_fn", None)
        while node not in earlier:
            if isinstance(node, BackwardCFunction):
                return node
            node = next((each for each, _ in node.next_functions), None)  # type: ignore[union-attr]
    return None


def _has_uncompiled_caller() -> bool:
    """Whether the user's code stands between `torch.compile`'s wrapper and Dynamo's compiler.

    Dynamo inlines what a function calls, so it starts on a callee only after a break.
    """
    is_users = False
    for frame, _ in traceback.walk_stack(None):
        file = Path(frame.f_code.co_filename)
        if file == _PYTORCH / "_dynamo" / "convert_frame.py":
            is_users = False  # All so far was compiling.
        elif frame.f_code.co_name == "compile_wrapper":
            return is_users
        is_users |= not file.is_relative_to(_PYTORCH)
    return False
