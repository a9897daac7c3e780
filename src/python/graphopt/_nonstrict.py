"""Traces a model by running its Python on fake tensors, as `torch.export` does.

That gets past what Dynamo cannot read, such as a lock or a call into a C library.
"""

import contextlib
import io
import logging
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from graphopt._dynamo import Trace
from graphopt._example_values import example_value
from graphopt._inputs import Input, argument_inputs, separate_repeats
from graphopt._signature import outline_of
from graphopt._torch import FakeTensor, tree_leaves, tree_map_only


class _OnlyOwnWeights(TorchFunctionMode):
    """Export takes any other tensor for a constant, which would silently get no gradient."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and not isinstance(x, FakeTensor) and x.requires_grad:
                raise ValueError("it reads a weight that is not among its parameters")
        return func(*args, **kwargs or {})


class _Flat(torch.nn.Module):
    """Takes the tensors of a call, and returns those of its result."""

    def __init__(self, model: Callable[..., Any], call: Any) -> None:
        super().__init__()
        self.model = getattr(model, "__self__", model)  # A module's weights become this one's.
        outlines: list[Any] = []  # Export would undo an assignment to an attribute.

        def run(tensors: Iterator[Tensor]) -> Any:
            args, kwargs = tree_map_only(Tensor, lambda _: next(tensors), call)
            outlines.append(outline_of(result := model(*args, **kwargs)))
            return result

        self._run = run
        self.outline: Callable[[], Any] = lambda: outlines[-1]

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        with _OnlyOwnWeights():
            results = tree_leaves(self._run(iter(tensors)))
        return tuple(leaf for leaf in results if isinstance(leaf, Tensor))


def trace_by_running(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, dynamic: bool
) -> Trace | None:
    """None if that fails too, or if the graph would not do what the model does."""
    args, kwargs = separate_repeats((args, kwargs))
    arguments = argument_inputs(model, args, kwargs)
    tensors = [argument.tensor for argument in arguments]
    shapes = ([[Dim.AUTO] * x.dim() for x in tensors],) if dynamic else None
    draws = _python_random_state()
    try:
        with _silence():
            flat = _Flat(model, (args, kwargs))
            exported = torch.export.export(flat, (tensors,), dynamic_shapes=shapes, strict=False)
    except Exception:  # The caller reports Dynamo's failure, which names the line.
        return None
    if draws != _python_random_state():
        return None

    inputs = _inputs(exported, flat, iter(arguments))
    if not inputs:
        return None
    for node in exported.graph.nodes:
        stack = node.meta.get("nn_module_stack", {})
        for key, (path, kind) in stack.items():
            stack[key] = path.partition(".")[2], kind
    exported.graph_module.recompile()
    fakes = [example_value(node) for node in inputs]
    sources = list(inputs.values())
    return Trace(exported.graph_module, sources, fakes, fakes[0].fake_mode, {}, flat.outline())


def _inputs(
    exported: ExportedProgram, flat: _Flat, arguments: Iterator[Input]
) -> dict[Node, Input]:
    """Removes the placeholders of weights that are unused, or that are tied to an earlier one."""
    weights: dict[Any, Any] = dict(exported.constants)
    weights |= flat.named_buffers(remove_duplicate=False)
    weights |= flat.named_parameters(remove_duplicate=False)
    inputs: dict[Node, Input] = {}
    first_nodes: dict[int, Node] = {}
    placeholders = exported.graph.find_nodes(op="placeholder")
    for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs[node] = next(arguments)
            continue
        tensor = weights[spec.target]
        role = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
        inputs[node] = Input(tensor, str(spec.target).removeprefix("model."), role)
        if (first := first_nodes.setdefault(id(tensor), node)) is not node:
            node.replace_all_uses_with(first)
    for node in [n for n, source in inputs.items() if source.role != "input" and not n.users]:
        exported.graph.erase_node(node)
        del inputs[node]
    return inputs


def _python_random_state() -> bytes:
    """A number that the model draws from these would become a constant."""
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """Export prints the graph so far, and advice, before it raises."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
