"""Traces a model once, and runs it as a backend compiles it under any tuning table."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from graphopt import _core
from graphopt._backends import compile_eagerly, compile_with_inductor
from graphopt._capture import Inputs, as_call
from graphopt._compat import OWN_RECOMPILE_LIMIT
from graphopt._logs import listener
from graphopt._options import parse_options
from graphopt._torch import (
    TracingContext,
    dynamo_config,
    functorch_config,
    inductor_config,
    tracing,
    tree_leaves,
)
from graphopt._types import is_dense

BACKENDS: dict[str, Callable[..., Any]] = {
    "graphopt": compile_with_inductor,
    "graphopt_eager": compile_eagerly,
}
_QUIET = 6  # spdlog's `off`.


@dataclass(eq=False)
class Candidate:
    name: str
    policies: dict[str, str]
    otherwise: str
    compiled: dict[int, Callable[..., Any]] = field(default_factory=dict)  # By the graph's index.
    # Of each run of the core: its graph, its options and the graph that it gave.
    runs: list[tuple[str, list[tuple[str, str]], str]] = field(default_factory=list)
    met: dict[str, str] = field(default_factory=dict)  # The policies that were needed.

    def hear(self, graph: str, options: list[tuple[str, str]], run: _core.Run) -> None:
        self.runs.append((graph, options, run.graph(False)))
        self.met |= run.decisions()


class Bench:
    """Works on copies, so that statistics, gradients and written inputs stay as they were.

    What a function reaches through its closure or globals is not copied, so `close` restores it.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        inputs: Inputs,
        backend: str,
        options: Mapping[str, Any],
        files: _core.Files,
        training: bool,
    ) -> None:
        self._backend = BACKENDS[backend]
        self._options, self._files = options, files
        self._training = training
        self._copies: dict[int, Any] = {}
        model, (self._args, self._kwargs) = _copy(model, as_call(inputs), self._copies)
        self._borrowed: dict[torch.Tensor, torch.Tensor] = {}  # With what each held at first.
        self._graphs: list[tuple[GraphModule, Sequence[Any], TracingContext]] = []
        self._operands: list[torch.Tensor] = []
        self._candidate = Candidate("", {}, "")

        def call(*args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        call.__code__ = call.__code__.replace()  # Dynamo keeps what it compiles on the code.
        self._forward = torch.compile(
            call, backend=self._defer, dynamic=False, **OWN_RECOMPILE_LIMIT
        )

    def close(self) -> None:
        """Frees the copies, since Dynamo keeps a backend for as long as the process runs."""
        for tensor, original in reversed(self._borrowed.items()):
            if not torch.equal(tensor, original):
                tensor.data.copy_(original)
        vars(self).clear()

    def start(self, candidate: Candidate) -> None:
        """Compiles it, by running it once."""
        token = listener.set(candidate.hear)
        try:
            # A cache's hit would skip our passes, and hide their decisions.
            with (
                dynamo_config.patch(recompile_limit=1 << 10),
                inductor_config.patch(fx_graph_cache=False),
                functorch_config.patch(enable_autograd_cache=False),
            ):
                self.step(candidate)
        finally:
            listener.reset(token)

    def step(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._operands.clear()
        with torch.set_grad_enabled(self._training):
            results = self._forward(*self._args, **self._kwargs)
            if not self._training:
                return
            losses = [each.sum() for each in _differentiable(tree_leaves(results))]
            if not losses or not self._operands:
                raise ValueError("training=True, but no result of the model requires a gradient")
            torch.autograd.grad(losses, self._operands, allow_unused=True)

    def gives_the_same(self, candidate: Candidate, earlier: Candidate) -> bool:
        """Asks the core alone, which takes a hundredth of the time of compiling."""
        read = parse_options(self._options, generates_code=True).plugins.read
        table = ("tuning_table", self._table_of(candidate))
        return all(
            read(graph, is_traced=True).run([*options, table], _QUIET).graph(False) == optimized
            for graph, options, optimized in earlier.runs
        )

    def _table_of(self, candidate: Candidate) -> str:
        return self._files.table_with(candidate.policies, candidate.otherwise)

    def _defer(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """The backend for Dynamo. Each candidate compiles its own copy when it runs."""
        own = set(map(id, self._copies.values()))
        for each in inputs:
            is_borrowed = isinstance(each, torch.Tensor) and is_dense(each) and id(each) not in own
            if is_borrowed and each not in self._borrowed:
                self._borrowed[each] = each.detach().clone()
        index = len(self._graphs)
        self._graphs.append((module, inputs, TracingContext.get()))
        return lambda *operands: self._run_graph(index, operands)

    def _run_graph(self, index: int, operands: Sequence[Any]) -> Any:
        candidate = self._candidate
        if index not in candidate.compiled:
            module, inputs, context = self._graphs[index]
            options = {**self._options, "tuning_table": self._table_of(candidate)}
            with tracing(context):
                candidate.compiled[index] = self._backend(copy.deepcopy(module), inputs, options)
        if self._training:
            self._operands += (each for each in _differentiable(operands) if each.is_leaf)
        return candidate.compiled[index](*operands)


def _copy(
    model: Callable[..., Any], call: Any, memo: dict[int, Any]
) -> tuple[Callable[..., Any], Any]:
    """Copies both at once: a tensor that is passed twice must stay one, or the graph differs."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    for tensor in _differentiable(tree_leaves([call, *map(vars, modules)])):
        if not tensor.is_leaf:  # `deepcopy` refuses these.
            memo[id(tensor)] = copy.deepcopy(tensor.detach(), memo).requires_grad_()
    return copy.deepcopy((model, call), memo)


def _differentiable(values: Sequence[Any]) -> list[torch.Tensor]:
    return [each for each in values if isinstance(each, torch.Tensor) and each.requires_grad]
