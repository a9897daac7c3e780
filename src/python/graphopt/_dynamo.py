"""Traces a model with Dynamo, into a graph whose inputs and results are flat tensors."""

import logging
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from graphopt._compat import showing_modes_to_dynamo
from graphopt._example_values import example_value, restore_example_values
from graphopt._inputs import (
    Input,
    argument_inputs,
    separate_repeats,
    source_of,
    weight_input,
    weight_inputs,
    weight_paths,
)
from graphopt._signature import outline_of
from graphopt._size_guards import leaving_reshapes_unguarded
from graphopt._torch import (
    BackendInput,
    CaptureOutput,
    FakeTensorMode,
    TensorProperty,
    TorchDynamoException,
    dynamo_config,
    fullgraph_capture,
    get_metrics_context,
    shape_config,
    tree_leaves,
)

_LOG_LEVELS = ("debug", "info", "warning", "error", "exception", "critical", "log")


@dataclass(frozen=True)
class Trace:
    module: GraphModule
    inputs: list[Input]
    fake_inputs: list[Tensor]
    fake_mode: FakeTensorMode
    module_paths: dict[int, str]  # By id, which is how Dynamo keys its module stacks.
    returns: Any = None  # The outline of the model's result: see _signature.py.


def trace_model(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, dynamic: bool
) -> Trace:
    args, kwargs = separate_repeats((args, kwargs))
    messages = dynamo_config.ignore_logging_functions | _message_functions()
    settings = dynamo_config.patch(allow_rnn=True, ignore_logging_functions=messages)
    # The outermost metrics context logs the settings as JSON, and PyTorch 2.11 fails on functions.
    with get_metrics_context(), settings, leaving_reshapes_unguarded():
        captured, _ = run_dynamo(_call_between_marks, (model, args, kwargs), dynamic=dynamic)
    traced = captured.backend_input
    assert traced is not None, "the marks alone make a graph"
    graph, marked = traced.graph_module.graph, argument_inputs(model, args, kwargs)
    returns = _return_marked_results(graph)
    owner = getattr(model, "__self__", model)
    root = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()

    examples = dict(zip(graph.find_nodes(op="placeholder"), traced.example_inputs, strict=True))
    (before,) = graph.find_nodes(op="call_function", target=_mark)
    arguments = dict(zip(before.all_input_nodes, marked, strict=True))
    graph.erase_node(before)
    inputs = weight_inputs(examples, arguments, root) | arguments
    _move_to_front(graph, list(inputs))
    _read_sizes_from_tensors(graph, [node for node in examples if node not in inputs], list(inputs))
    return replace(_finish(traced, inputs, root), returns=returns)


def _message_functions() -> set[Callable[..., Any]]:
    """A program holds no messages. Libraries add methods to Logger, such as `warning_once`."""
    methods = {m for name, m in vars(logging.Logger).items() if name.startswith(_LOG_LEVELS)}
    return {print, warnings.warn, *methods, *(getattr(logging, name) for name in _LOG_LEVELS)}


def trace_as_it_is(traced: BackendInput, model: torch.nn.Module) -> Trace:
    """Keeps Dynamo's own inputs, sizes among them, and its results."""
    placeholders = traced.graph_module.graph.find_nodes(op="placeholder")
    paths = weight_paths(model)
    inputs = {}
    for node, example in zip(placeholders, traced.example_inputs, strict=True):
        is_argument = source_of(node).name.startswith(("L['args']", "L['kwargs']"))
        if isinstance(example, Tensor) and (id(example) in paths or not is_argument):
            inputs[node] = weight_input(node, example, paths)
        else:
            inputs[node] = Input(example, node.name.removeprefix("l_").strip("_"), "input")
    return _finish(traced, inputs, model)


def _finish(traced: BackendInput, inputs: dict[Node, Input], root: torch.nn.Module) -> Trace:
    fake_inputs = [_fake_like(node, source.tensor, traced) for node, source in inputs.items()]
    fake_mode: Any = traced.fake_mode
    restore_example_values(traced.graph_module, fake_inputs, fake_mode)
    module_paths = {id(module): path for path, module in root.named_modules()}
    return Trace(traced.graph_module, list(inputs.values()), fake_inputs, fake_mode, module_paths)


@torch.compiler.allow_in_graph
def _mark(*tensors: Tensor, outline: Any = None) -> None:
    """Leaves a node that lists tensors in order.

    Dynamo's own inputs and outputs won't do: they omit unused inputs, returned inputs and repeats.
    """


def _call_between_marks(model: Any, args: Any, kwargs: Any) -> None:
    _mark(*[leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)])
    result = model(*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    _mark(*tensors, outline=outline_of(result))


def run_dynamo(
    function: Callable[..., Any], arguments: tuple[Any, ...], *, dynamic: bool
) -> tuple[CaptureOutput, dict[str, Any]]:
    """The first argument is the model. Also returns the globals that Dynamo's sources name."""
    # Dynamo leaves its graphs in the traced function's globals, so those are a throwaway copy.
    # Unlike torch.compile, fullgraph_capture runs nothing and adds to no cache of compiled code.
    call = types.FunctionType(function.__code__, dict(function.__globals__))
    settings = dynamo_config.patch(
        assume_static_by_default=not dynamic,
        automatic_dynamic_shapes=False,
        specialize_int=True,
        specialize_float=True,
        capture_scalar_outputs=True,
        capture_dynamic_output_shape_ops=True,
    )
    # Sizes that are equal in the examples by chance must not share a symbol.
    separate_symbols = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with settings, separate_symbols, get_metrics_context(), showing_modes_to_dynamo():
        try:
            return fullgraph_capture(call, arguments), call.__globals__
        except TorchDynamoException as error:
            name = getattr(arguments[0], "__qualname__", type(arguments[0]).__name__)
            raise ValueError(f"cannot capture {name} as one graph: {error}") from error


def _return_marked_results(graph: Graph) -> Any:
    """Returns their outline."""
    _, after = graph.find_nodes(op="call_function", target=_mark)
    output = graph.output_node()
    # The traced function returns None, so whatever the graph returns is for a side effect.
    if stored := [node.name for node in output.all_input_nodes]:
        warnings.warn(
            f"the model stores {', '.join(stored)} in a Python object; the program will not",
            stacklevel=6,
        )
    output.args = (tuple(after.args),)
    outline = after.kwargs["outline"]
    graph.erase_node(after)
    return outline


def _move_to_front(graph: Graph, nodes: list[Node]) -> None:
    for node in reversed(nodes):
        first = next(iter(graph.nodes))
        if node is not first:
            first.prepend(node)


def _read_sizes_from_tensors(graph: Graph, sizes: list[Node], tensors: list[Node]) -> None:
    """Replaces integer placeholders, so that a caller passes tensors only."""
    by_source = {source_of(node): node for node in tensors}
    for size in sizes:
        source = source_of(size)
        if size.users:
            axis = () if source.prop is TensorProperty.STORAGE_OFFSET else (source.idx,)
            with graph.inserting_after(tensors[-1]):
                read = graph.call_method(source.prop.method_name(), (by_source[source.base], *axis))
            read.meta["example_value"] = size.meta["example_value"]
            read.meta["stack_trace"] = next(iter(size.users)).meta.get("stack_trace")
            size.replace_all_uses_with(read)
        graph.erase_node(size)


def _fake_like(placeholder: Node, tensor: Any, traced: BackendInput) -> Any:
    """A fake tensor with the graph's symbols, untouched by what the model did to its input."""
    if not isinstance(tensor, Tensor) or tensor not in traced.tensor_to_context:
        return example_value(placeholder)
    context = traced.tensor_to_context[tensor]
    return traced.fake_mode.from_tensor(
        tensor, symbolic_context=context, source=context.tensor_source
    )
