"""Runs a captured graph as a forward/backward pair that keeps to a memory budget."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from graphopt._allocator import return_freed_tensors
from graphopt._aot import trace_training
from graphopt._dynamo import trace_as_it_is
from graphopt._example_values import has_backward
from graphopt._export import export_pair
from graphopt._graph_breaks import checking_the_sum, note_plan
from graphopt._logs import run_logged
from graphopt._module.graph import before_backward
from graphopt._options import BudgetError, Options
from graphopt._partition import losses_in_parts, must_save_options
from graphopt._torch import BackendInput
from graphopt._training import TrainingModule


def needs_plan(traced: BackendInput, options: Options) -> bool:
    return options.has_memory_budget and has_backward(traced.graph_module)


class PlannedGraph:
    """Takes and returns what Dynamo's graph does. Raises ValueError if it cannot stand for it."""

    is_changed = True
    batches_dropouts = False

    def __init__(self, traced: BackendInput, model: Module, options: Options) -> None:
        trace = trace_as_it_is(traced, model)
        pair = trace_training(trace, losses_in_parts())
        export = export_pair(pair, trace.inputs, trace.module_paths)
        self._constants = tuple(export.inputs[: len(export.inputs) - len(trace.inputs)])
        pairs = [("batch_dropout", "false"), *must_save_options(pair.forward), *options.pairs]
        try:
            document = options.plugins.read(json.dumps(export.document), is_traced=True)
            run = run_logged(document, pairs, options.plugins)
        except ValueError as error:
            raise BudgetError(str(error)) from None
        options.save_artifacts(run)
        return_freed_tensors()
        self.summary = run.summary().rstrip()
        note_plan(options, run)
        module = TrainingModule(json.loads(run.graph(False)), export.supplied)
        self._forward = checking_the_sum(options, module.forward)

    def __call__(self, *inputs: Any) -> Sequence[Tensor]:
        results = self._forward(*self._constants, *inputs)
        before_backward(results, _refuse_second_derivative)
        return results

    def sync(self) -> None:
        """It keeps nothing that could go stale."""


def _refuse_second_derivative(_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True needs what a memory_budget frees; optimize without a budget for it"
        )
