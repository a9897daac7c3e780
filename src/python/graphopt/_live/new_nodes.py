"""Gives new FX nodes the fake values and the metadata that PyTorch expects of every node."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.fx.traceback import NodeSource, NodeSourceAction

from graphopt._arguments import find_constant
from graphopt._compat import withholding_guards
from graphopt._example_values import leaves
from graphopt._graph_writer import Json, tensors
from graphopt._live.description import Description
from graphopt._modes import ModeState, disable_autocast, preserve_modes
from graphopt._torch import (
    FakeTensor,
    FakeTensorMode,
    disable_fake_tensor_cache,
    enable_python_dispatcher,
    extract_tensor_metadata,
)

Decompositions = Mapping[Any, Callable[..., Any]]

# These take the core's type, since PyTorch's fake kernels go through each operand in Python.
_CONCATS = (torch.ops.aten.cat.default, torch.ops.aten.stack.default)

_VALUE_KEYS = ("example_value", "val", "tensor_meta", "eager_input_vals")
# These say where a node comes from, and so also hold for the nodes that help to replace it.
_LINEAGE_KEYS = """
    stack_trace nn_module_stack source_fn_stack torch_fn fwd_nn_module_stack fwd_source_fn_stack
    original_aten seq_nr custom recompute ac_graph_id partitioner_tag autograd_backward
""".split()


def inherit_metadata(
    node: Node, source: Node, replaces_it: bool, others: Sequence[Node] = ()
) -> None:
    """`others` are further nodes that it descends from."""
    keys = [key for key in source.meta if key not in _VALUE_KEYS] if replaces_it else _LINEAGE_KEYS
    node.meta |= {key: source.meta[key] for key in keys if key in source.meta}
    node.meta["from_node"] = [
        NodeSource(each, "graphopt", NodeSourceAction.CREATE)
        for each in dict.fromkeys([source, *others])
    ]


class WouldGuardError(Exception):
    """PyTorch would narrow the sizes that the compiled code takes, to trace a new node."""


class FakeValues:
    """Runs new nodes but concats in the graph's fake mode, which checks that PyTorch takes them."""

    def __init__(self, description: Description) -> None:
        self._value_of = description.value_of
        nodes = description.originals.values()
        self._key = "example_value" if any("example_value" in n.meta for n in nodes) else "val"
        values = (t for node in nodes for t in tensors(self._value_of(node)))
        modes = (t.fake_mode for t in values if isinstance(t, FakeTensor))
        self._mode = next(modes, None) or FakeTensorMode()

    def record(self, node: Node, value: Any) -> None:
        node.meta[self._key] = value
        if self._key == "val" and isinstance(value, Tensor):
            node.meta["tensor_meta"] = extract_tensor_metadata(value)

    def evaluate(self, node: Node, state: ModeState, written_type: Any = None) -> None:
        with self._running(state):
            is_stated = node.target in _CONCATS and _is_static(written_type)
            value = _empty(written_type) if is_stated else self._call(node)
            if self._key == "example_value":
                value = _with_gradient_flags(value, written_type)
        self.record(node, value)

    def _call(self, node: Node) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._operand)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def decompose(self, node: Node, decompositions: Decompositions) -> Any:
        """Adds the nodes that `node` breaks into, and returns what stands for its result."""
        operands = node.all_input_nodes

        def call(*values: Any) -> Any:
            given = dict(zip(operands, values, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        with self._running(ModeState()):
            traced = make_fx(call, decompositions)(*map(self._operand, operands)).graph
        traced.eliminate_dead_code()
        assert not traced.find_nodes(op="get_attr"), "the constant would be left behind"
        inputs = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
        return node.graph.graph_copy(traced, inputs)

    @contextlib.contextmanager
    def _running(self, state: ModeState) -> Iterator[None]:
        """Autograd is off, since it would object to operands that the graph has since written."""
        with contextlib.ExitStack() as stack:
            for context in (self._mode, enable_python_dispatcher(), preserve_modes()):
                stack.enter_context(context)
            # A new node seldom repeats, and its cache key would cost more than it does.
            stack.enter_context(disable_fake_tensor_cache(self._mode))
            guards = stack.enter_context(withholding_guards(self._mode.shape_env))
            torch.set_grad_enabled(False)
            disable_autocast()
            for device, dtype in state.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield
        if guards and self._key == "example_value":  # Dynamo's graph is yet to be traced.
            raise WouldGuardError(f"a rewrite would add the guard {guards[0]}")

    def _operand(self, node: Node) -> Any:
        value = self._value_of(node)
        if isinstance(value, Tensor) and getattr(value, "fake_mode", None) is not self._mode:
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=value.device
            )
        return value


def _is_static(written: Any) -> bool:
    return isinstance(written, dict) and all(
        isinstance(size, int) for size in (*written["shape"], *written.get("strides", ()))
    )


def _empty(written: Json) -> Tensor:
    kind = {
        "dtype": find_constant("dtype", written["dtype"]),
        "device": written.get("device", "cpu"),
    }
    if "strides" in written:
        return torch.empty_strided(written["shape"], written["strides"], **kind)
    return torch.empty(written["shape"], **kind)


def _with_gradient_flags(value: Any, written_type: Any) -> Any:
    def flag(result: Any, written: Any) -> Any:
        wanted = isinstance(written, dict) and written.get("requires_grad", False)
        is_wrong = isinstance(result, Tensor) and result.requires_grad != wanted
        return result.detach().requires_grad_(wanted) if is_wrong else result

    if isinstance(written_type, list):
        return tuple(map(flag, leaves(value), written_type))
    return flag(value, written_type)
