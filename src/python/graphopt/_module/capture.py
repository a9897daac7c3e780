"""Traces one call with Dynamo, which also supplies the guards and the code around the graph."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.convert_frame import BackendInput
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.utils import dynamo_timed, get_metrics_context
from torch.nn import Module

from graphopt._compat import guard_methods
from graphopt._dynamo import run_dynamo

# By default Dynamo trades these guards for speed, and then misses a new hook, for example.
_ALL_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "assume_dunder_attributes_remain_unchanged": False,
}
_SETTINGS = {**_ALL_GUARDS, "use_numpy_random_stream": True, "record_runtime_overhead": False}

# The arguments of `run_eagerly`, by name.
Call = dict[str, Any]


def run_eagerly(
    model: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return forward(model, *args, **kwargs)


@dataclass(frozen=True)
class Capture:
    traced: BackendInput
    holds_for: Callable[[Call], bool]
    # Given a function for the graph, makes one for `run_eagerly`. That fetches the graph's inputs,
    # calls it, repeats the Python side effects and builds the result.
    around: Callable[[Callable[..., Any]], Callable[..., Any]]


def capture_call(call: Call, *, dynamic: bool) -> Capture:
    """Raises ValueError unless the call is one graph."""
    with as_reason(), torch._dynamo.config.patch(_SETTINGS):
        captured, names = run_dynamo(run_eagerly, tuple(call.values()), dynamic=dynamic)
        if captured.backend_input is None:
            raise ValueError("it calls no op")
        with get_metrics_context(), dynamo_timed("graphopt_guards"):
            guards = _Guards(captured.graph_capture_output.output_graph)
    traced_code = set(captured.graph_capture_output.traced_code)
    holds_for = guard_methods(guards.check, guards.compared, traced_code)
    del names[captured.backend_input.backend_id]  # Dynamo's graph holds the example inputs.

    def around(graph: Callable[..., Any]) -> Callable[..., Any]:
        return captured.forward_callable(compiled_fn=graph, extra_globals=names)

    return Capture(captured.backend_input, holds_for, around)


class _Guards(CheckFunctionManager):
    """Keeps alive what it compares by address. Dynamo would drop its own cache entry instead."""

    def __init__(self, output_graph: Any) -> None:
        self.compared: list[object] = []
        output_graph.guards.inner -= set(filter(_is_redundant, output_graph.guards))
        super().__init__(run_eagerly.__code__, output_graph)

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.compared.append(obj)
        return id(obj)

    def check(self, call: Call) -> bool:
        return self.guard_manager.root.check(call)


def _is_redundant(guard: Any) -> bool:
    """A hook that takes keywords is among the other hooks too."""
    is_on_hooks = guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    return is_on_hooks and guard.name.endswith("_with_kwargs")


def tensors_of(call: Call) -> list[Tensor]:
    leaves = torch.utils._pytree.tree_leaves((call["args"], call["kwargs"]))
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def as_reason() -> Iterator[None]:
    """Words a failure as a short ValueError. Dynamo raises many kinds, at length."""
    try:
        yield
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        places = [line for line in lines if line.startswith('File "') and "/torch/" not in line]
        raise ValueError(lines[0] + (f" ({places[-1]})" if places else "")) from error
