"""Traces one call with Dynamo, which also supplies the guards and the code around the graph."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, TransformerEncoder

from graphopt._compat import guard_methods
from graphopt._dynamo import run_dynamo
from graphopt._example_values import example_value
from graphopt._module.model_tree import ModelTree, Parameters
from graphopt._options import BudgetError
from graphopt._torch import (
    BackendInput,
    CheckFunctionManager,
    FakeTensor,
    GuardBuilder,
    dynamo_config,
    dynamo_timed,
    get_metrics_context,
    sources,
    tree_leaves,
)

# By default Dynamo trades these guards for speed, and then misses a new hook, for example.
_ALL_GUARDS = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "assume_dunder_attributes_remain_unchanged": False,
}
_SETTINGS = {**_ALL_GUARDS, "use_numpy_random_stream": True, "record_runtime_overhead": False}

DYNAMO_LOCK = threading.RLock()  # Its state is global.

_LEAF_TYPES = frozenset({Tensor, type(None), bool, int, float, str})

# The first four arguments of `run_eagerly`, by name.
Call = dict[str, Any]


def run_eagerly(
    model: Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: Parameters = (),
) -> Any:
    """Only the code that Dynamo makes of this reads `parameters`."""
    return forward(model, *args, **kwargs)


class Capture:
    """Raises ValueError unless the call is one graph."""

    def __init__(self, call: Call, *, dynamic: bool) -> None:
        arguments, self.tree = (*call.values(), ()), ModelTree(call["model"])
        supplying = self.tree.supplying_parameters(run_eagerly.__code__)
        with DYNAMO_LOCK, as_reason(), dynamo_config.patch(_SETTINGS), supplying:
            self._output, self._globals = run_dynamo(run_eagerly, arguments, dynamic=dynamic)
        if self._output.backend_input is None:
            raise ValueError("it calls no op")
        self.traced: BackendInput = self._output.backend_input
        del self._globals[self.traced.backend_id]  # Dynamo's graph holds the example inputs.
        # Dynamo traced in another one than it hands over.
        values = map(example_value, self.traced.graph_module.graph.find_nodes(op="placeholder"))
        traced_in = {value.fake_mode for value in values if isinstance(value, FakeTensor)}
        self._fake_modes = {self.traced.fake_mode, *traced_in}
        self._model: Module = call["model"]
        self._check_is_faithful()

    def _check_is_faithful(self) -> None:
        """Refuses what `torch.compile` takes, and then runs otherwise than eager PyTorch does."""
        output = self._output.graph_capture_output
        if "setstate" in output.bytecode.co_names:
            raise ValueError("it draws from Python's `random` in a way that a trace would freeze")
        if TransformerEncoder.forward.__code__ in output.traced_code and any(
            map(_zeroes_padding, self._model.modules())
        ):
            raise ValueError("in inference, nn.TransformerEncoder zeroes padding only when eager")

    def around(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        """Stands for `run_eagerly`. It fetches the graph's inputs, calls it, repeats the Python
        side effects and builds the result."""
        return self._output.forward_callable(compiled_fn=graph, extra_globals=self._globals)

    def build_guards(self) -> Callable[[Call], Parameters | None]:
        """They give the `parameters` of a call that passes. They include what the optimizer has
        asked of the symbolic sizes by now."""
        output = self._output.graph_capture_output
        output.output_graph.guards.inner -= set(filter(_is_redundant, output.output_graph.guards))
        read_model = self.tree.take_guards(output.output_graph)
        for source in output.output_graph.guard_on_key_order:
            output.output_graph.guards.inner.add(source.make_guard(_keep_order))
        with dynamo_config.patch(_SETTINGS), get_metrics_context(), dynamo_timed("guards"):
            guards = _Guards(output.output_graph)
        # Dynamo would take the two for separate objects, and miss a write to the one in the other.
        kinds = self.tree.types | {each for each in guards.compared if isinstance(each, type)}
        if any(hasattr(k, "_graphopt_runner") and type(self._model) in k.__bases__ for k in kinds):
            raise ValueError("it reaches the optimized module itself, as through a bound method")
        # `swap_tensors` refuses a parameter that has weak references.
        self.traced.tensor_to_context.clear()
        for mode in self._fake_modes:
            mode.fake_tensor_converter.meta_converter.describer.lookup_tensor.clear()
        holds = guard_methods(guards.check, kinds, set(output.traced_code))
        return lambda call: read_model(call["model"]) if holds(call) else None


class _Guards(CheckFunctionManager):
    """Keeps alive what it compares by address. Dynamo would drop its own cache entry instead."""

    def __init__(self, output_graph: Any) -> None:
        self.compared: list[object] = []
        super().__init__(run_eagerly.__code__, output_graph)

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.compared.append(obj)
        return id(obj)

    def check(self, call: Call) -> bool:
        return self.guard_manager.root.check(call)


def _zeroes_padding(module: Module) -> bool:
    return (
        isinstance(module, TransformerEncoder)
        and module.use_nested_tensor
        and not module.layers[0].training
        and not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
    )


def _is_redundant(guard: Any) -> bool:
    """A hook that takes keywords is among the other hooks too."""
    is_on_hooks = guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
    return is_on_hooks and guard.name.endswith("_with_kwargs")


def _keep_order(builder: Any, guard: Any) -> None:
    """Dynamo checks the order in which keys were added, and so misses `move_to_end`."""
    if isinstance(value := builder.get(guard), collections.OrderedDict) and len(value) > 1:
        # The dict itself takes no guard of ours, so its method does.
        method, order = sources.AttrSource(guard.originating_source, "keys"), list(value.keys())
        builder.get_guard_manager_from_source(method).add_lambda_guard(
            lambda keys: list(keys()) == order, [f"order of {guard.name}"], None
        )


def tensors_of(call: Call) -> list[Tensor]:
    leaves = [*call["args"], *call["kwargs"].values()]
    if not _LEAF_TYPES.issuperset(map(type, leaves)):  # That takes ten times as long.
        leaves = tree_leaves(leaves)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


@contextlib.contextmanager
def as_reason() -> Iterator[None]:
    """Words a failure as a short ValueError. Dynamo raises many kinds, at length."""
    try:
        yield
    except BudgetError:
        raise
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        places = [line for line in lines if line.startswith('File "') and "/torch/" not in line]
        raise ValueError(lines[0] + (f" ({places[-1]})" if places else "")) from error
