"""Traces one call of a model, and learns how to build its result from the graph's outputs."""

import copy
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from graphopt._dynamo import Input, Trace, mark, run_dynamo, to_trace
from graphopt._example_values import example_value
from graphopt._module.arguments import Call
from graphopt._module.reads import Places, has_global_hooks, has_hooks

# From the graph's outputs and the call's tensors.
Assemble = Callable[[Sequence[Tensor], Sequence[Tensor]], Any]


@dataclass(frozen=True)
class Capture:
    trace: Trace
    positions: list[int]  # Of the graph's last inputs among the call's tensors.
    places: Places
    assemble: Assemble
    returned: set[int]  # The ids of the model's own tensors that are part of the result.


def own_forward(model: Module) -> Callable[..., Any]:
    """One set on the instance would be a wrapper around ours."""
    return types.MethodType(type(model).forward, model)


def capture_call(model: Module, call: Call, *, dynamic: bool = False) -> Capture:
    """Raises ValueError unless the graph does all that the call does."""
    if has_global_hooks():
        raise ValueError("a hook is registered for all modules")
    call = call.with_stand_ins()
    tensors, forward = call.tensors(), own_forward(model)
    scope = {"model": forward, "args": call.args, "kwargs": call.kwargs, "tensors": tensors}
    settings = {"side_effect_replay_policy": "error", "use_numpy_random_stream": True}
    with torch._dynamo.config.patch(settings):
        captured, names = run_dynamo(_call_after_mark, tuple(scope.values()), dynamic=dynamic)
    assert captured.backend_input is not None, "the mark alone makes a graph"

    places = Places(model)
    guards = captured.graph_capture_output.output_graph.guards
    places.add_sources((guard.originating_source for guard in guards), {"L": scope, "G": names})
    for path, module in model.named_modules():
        if path and id(module) in places.modules and has_hooks(module):
            raise ValueError(f"'{path}' has hooks")

    outputs = _output_stand_ins(captured.backend_input.graph_module.graph)
    replay = captured.forward_callable(compiled_fn=lambda *_: outputs, extra_globals=names)
    result = replay(*scope.values())
    assemble, returned = _assembler(result, outputs, tensors, places.objects)

    first: dict[int, int] = {}
    for position, tensor in enumerate(tensors):
        first.setdefault(id(tensor), position)
    marked = [Input(tensors[i], f"input{i}", "input") for i in first.values()]
    trace = to_trace(captured.backend_input, model, marked)
    return Capture(trace, list(first.values()), places, assemble, returned)


def _call_after_mark(model: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    mark(*tensors)
    return model(*args, **kwargs)


def _output_stand_ins(graph: torch.fx.Graph) -> list[Tensor]:
    outputs: Any = graph.output_node().args[0]
    for node in outputs:
        if not isinstance(example_value(node), Tensor):
            raise ValueError(f"it returns '{node.name}', which is computed and is no tensor")
    return [torch.empty(0) for _ in outputs]


class _Memo(dict[int, Any]):
    """Tells `deepcopy` what not to copy, and notes what it met."""

    def __init__(self, kept: dict[int, Any]) -> None:
        super().__init__(kept)
        self.met: set[int] = set()

    def get(self, key: int, default: Any = None) -> Any:
        self.met.add(key)
        return super().get(key, default)


def _assembler(
    result: Any, outputs: list[Tensor], tensors: list[Tensor], existing: dict[int, Any]
) -> tuple[Assemble, set[int]]:
    memo = _Memo(existing | {id(tensor): tensor for tensor in (*outputs, *tensors)})
    copy.deepcopy(result, memo)
    if not memo.met.issuperset(map(id, outputs)):
        raise ValueError("it keeps a tensor in a hook, a closure or elsewhere outside its result")
    kept = {key: existing[key] for key in memo.met if key in existing}
    returned = {key for key, value in kept.items() if isinstance(value, Tensor)}

    def are_outputs(values: Any) -> bool:
        return len(values) == len(outputs) and all(map(operator.is_, values, outputs))

    kind = type(result)
    if are_outputs([result]):
        return lambda values, _: values[0], returned
    if kind in (tuple, list) and are_outputs(result):
        return lambda values, _: kind(values), returned
    if kind is dict and are_outputs(result.values()):
        return lambda values, _: dict(zip(result, values, strict=True)), returned
    ids = list(map(id, (*outputs, *tensors)))
    alive = (outputs, tensors)  # So that no other object takes one of those ids.

    def assemble(values: Sequence[Tensor], arguments: Sequence[Tensor], _: Any = alive) -> Any:
        return copy.deepcopy(result, kept | dict(zip(ids, (*values, *arguments), strict=True)))

    return assemble, returned
