"""Traces through the calls that the core does not know, if PyTorch builds them from ones it does.

That is the long tail of composites, such as `cosine_similarity` or `F.local_response_norm`, and
what `vmap` does. The graph then makes the very calls that eager PyTorch would.
"""

import functools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.types import py_sym_types

from graphopt import _core
from graphopt._call_observer import CallObserver
from graphopt._dynamo import Trace
from graphopt._effects import declare_effects
from graphopt._example_values import (
    example_value,
    leaves,
    picked_result,
    snapshot,
    stand_ins,
)
from graphopt._graph_writer import Json
from graphopt._modes import ModeState, ModeTracker
from graphopt._plugins import Plugins
from graphopt._schemas import read_schema
from graphopt._torch import OpOverload, enable_python_dispatcher
from graphopt._types import is_dense

_VMAP_DEPTHS = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_PROVENANCE = ("stack_trace", "nn_module_stack")


class _OpaqueError(Exception):
    """The calls stay as they are."""


def inline_composites(trace: Trace, document: Json) -> bool:
    """`document` describes the trace as it is. Returns whether that has changed."""
    text = json.dumps(document, allow_nan=False)
    unknown = set(Plugins().read(text, is_traced=True).unknown_calls())
    graph, modes = trace.module.graph, ModeTracker(ModeState.ambient())
    has_changed = False
    for span in list(_spans(graph)) if unknown else ():
        switches = [node for node in span if modes.absorb(node)]
        # Autocast treats some composites otherwise than it does their parts.
        if switches or modes.state.autocast or span[0].name not in unknown:
            continue
        if _is_vmap(span[0]) or _only_computes_tensors(span[0]):
            with (
                trace.fake_mode,
                enable_python_dispatcher(),
                torch.set_grad_enabled(modes.state.grad),
            ):
                has_changed |= _inline(graph, span)
    return has_changed


def _is_vmap(node: Node) -> bool:
    return getattr(node.target, "__module__", None) == "torch._functorch.predispatch"


def _spans(graph: Graph) -> Iterator[list[Node]]:
    """Each `vmap` from its start to its end, and each other call with the picks of its results."""
    span: list[Node] = []
    depth = 0
    for node in graph.nodes:
        if span or _is_vmap(node):
            span.append(node)
            step = _VMAP_DEPTHS.get(getattr(node.target, "__name__", ""), 0)
            depth += step
            if step and not depth:
                yield span
                span = []
        elif node.op in ("call_function", "call_method") and not picked_result(node):
            yield [node, *filter(picked_result, node.users)]


@functools.cache
def _known_targets() -> frozenset[str]:
    return frozenset(name for op in _core.op_schemas().values() for name in op["spellings"])


def _only_computes_tensors(node: Node) -> bool:
    if not all(isinstance(leaf, Tensor) for leaf in leaves(example_value(node))):
        return False
    effects = declare_effects(node, None)
    return effects is not None and "writes" not in effects


def _is_plain(value: Any) -> bool:
    return is_dense(value) if isinstance(value, Tensor) else value is not None


def _inline(graph: Graph, span: list[Node]) -> bool:
    inside = set(span)
    operands = list({n: None for node in span for n in node.all_input_nodes if n not in inside})
    results = [node for node in span if not inside.issuperset(node.users)]
    values = leaves([example_value(node) for node in operands + results])
    # Running a call again would invent new symbols for the sizes that depend on data.
    if not all(map(_is_plain, values)) or any("unbacked_bindings" in node.meta for node in span):
        return False
    recorder = _Recorder(graph, span[0])
    try:
        with graph.inserting_before(span[0]):
            replacements = recorder.trace(span, operands, results)
        _record_values(recorder.nodes, operands)
        if any(_type(a) != _type(b) for a, b in replacements):
            raise _OpaqueError
    except (_OpaqueError, RuntimeError):
        _erase(graph, recorder.nodes)
        return False
    for old, new in replacements:
        old.replace_all_uses_with(new)
    _erase(graph, span)
    return True


def _type(node: Node) -> str:
    """As text, since comparing symbols would add guards. Only some strides address anything."""
    x = example_value(node)
    shape = list(map(str, x.shape))
    steps = [s for s, n in zip(x.stride(), shape, strict=True) if n != "1" and "0" not in shape]
    return str((x.dtype, x.device, x.requires_grad, shape, steps))


def _erase(graph: Graph, nodes: list[Node]) -> None:
    for node in reversed(nodes):
        graph.erase_node(node)


def _run(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if not callable(node.target):
        raise _OpaqueError
    return node.target(*args, **kwargs)


def _record_values(nodes: list[Node], operands: list[Node]) -> None:
    """The recorder ran without autograd, so its values do not say what requires a gradient."""
    values = {node: stand_ins(example_value(node)) for node in operands}
    for node in nodes:
        values[node] = _run(node, values)
        node.meta["example_value"] = map_aggregate(
            values[node], lambda x: snapshot(x) if isinstance(x, Tensor) else x
        )


class _Recorder(CallObserver):
    """Adds a node for each op that the core knows, and looks inside the other composites."""

    def __init__(self, graph: Graph, source: Node) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._graph = graph
        self._meta = {key: source.meta[key] for key in _PROVENANCE if key in source.meta}
        self._holders: dict[int, tuple[Tensor, Node]] = {}  # By id, which keeping it makes unique.
        self._is_opaque = False

    def trace(
        self, span: list[Node], operands: list[Node], results: list[Node]
    ) -> list[tuple[Node, Node]]:
        """Pairs each of `results` with the node that takes its place."""
        # Without autograd, composites reach the recorder whole.
        with torch.inference_mode():
            values = {node: stand_ins(example_value(node)) for node in operands}
            self._holders = {id(x): (x, n) for n, x in values.items() if isinstance(x, Tensor)}
            with self:
                for node in span:
                    values[node] = _run(node, values)
        replacements = [(node, self._node_of(values[node])) for node in results]
        if self._is_opaque or not all(isinstance(new, Node) for _, new in replacements):
            raise _OpaqueError
        return replacements

    def observe(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        is_known = str(op) in _known_targets()
        if not is_known and read_schema(op).is_composite:
            return self.look_inside(op, args, kwargs)
        # Raising here would leave a `vmap` open.
        self._is_opaque |= not is_known
        result = op(*args, **kwargs)
        node = self._add(op, *map_aggregate((tuple(args), kwargs), self._node_of))
        if isinstance(result, tuple | list):
            for i, item in enumerate(result):
                self._holders[id(item)] = item, self._add(operator.getitem, (node, i), {})
        elif isinstance(result, Tensor):
            self._holders[id(result)] = result, node
        else:
            self._is_opaque = True
        return result

    def _add(self, target: Any, args: Any, kwargs: Any) -> Node:
        self.nodes.append(self._graph.call_function(target, args, kwargs))
        self.nodes[-1].meta.update(self._meta)
        return self.nodes[-1]

    def _node_of(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and id(leaf) in self._holders:
            return self._holders[id(leaf)][1]
        if isinstance(leaf, (Tensor, *py_sym_types)):  # Made out of the recorder's sight.
            self._is_opaque = True
            return None
        return leaf
