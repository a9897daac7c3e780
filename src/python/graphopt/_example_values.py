"""The fake value that PyTorch records on each node.

Dynamo records the live fake tensor, so a later `y.t_()` or `y.add_(weight)` also changes the shape
or `requires_grad` recorded for `y`. A type must describe the value as its node produced it,
and still hold where it is read, so later readers of `y` are made to read that op's result.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from graphopt._modes import preserve_modes
from graphopt._torch import (
    FakeTensorMode,
    HigherOrderOperator,
    enable_python_dispatcher,
    tree_all_only,
    tree_any_only,
    tree_map_only,
)
from graphopt._types import is_dense

# These change a tensor without moving its version counter.
_AUTOGRAD_SETTERS = ("requires_grad_", "detach_", torch.detach_)
_SEQUENCES = (tuple, list)


def example_value(node: Node) -> Any:
    """Dynamo and AOTAutograd use different keys. None if nothing was recorded."""
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def leaves(value: Any) -> list[Any]:
    """Flattens tuples and lists. pytree takes ten times as long, and this runs for every node."""
    if not isinstance(value, _SEQUENCES):
        return [value]
    found: list[Any] = []
    for item in value:
        found += leaves(item) if isinstance(item, _SEQUENCES) else (item,)
    return found


def picked_result(node: Node) -> tuple[Node, Any] | None:
    """The op with several results that `node` picks from, and the index or slice that it takes.

    `result.values` counts as `result[0]`, the one way that the format picks a result.
    """
    source = node.args[0] if node.target in (operator.getitem, getattr) else None
    if not isinstance(source, Node) or not isinstance(example_value(source), tuple | list):
        return None
    if node.target is operator.getitem:
        return source, node.args[1]
    fields = getattr(example_value(source), "__match_args__", ())
    return (source, fields.index(node.args[1])) if node.args[1] in fields else None


def restore_example_values(
    module: GraphModule, fake_inputs: Sequence[Any], fake_mode: FakeTensorMode
) -> None:
    """Runs the graph again on fake tensors and records snapshots, if it changes any in place."""
    nodes = module.graph.nodes
    # Subclasses and the tensors inside `vmap` have no plain stand-in.
    if any(map(_may_be_stale, nodes)) and all(
        tree_all_only(Tensor, is_dense, example_value(node)) for node in nodes
    ):
        with fake_mode, enable_python_dispatcher(), preserve_modes():
            recorder = _Recorder(module)
            recorder.run(*stand_ins(fake_inputs))
        for old, new in recorder.changed:
            old.replace_all_uses_with(new, delete_user_cb=functools.partial(operator.lt, new))
        module.recompile()


def _may_be_stale(node: Node) -> bool:
    written = tree_any_only(Tensor, lambda t: t._version > 0, example_value(node))
    return written or node.target in _AUTOGRAD_SETTERS


class _Recorder(Interpreter):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        # A node, and a later one that returned the same tensor after changing its type.
        self.changed: list[tuple[Node, Node]] = []

    def run_node(self, node: Node) -> Any:
        recorded = example_value(node)
        # Running these again would invent new symbols, or add guards to the old ones.
        if isinstance(node.target, HigherOrderOperator) or (
            node.meta.get("unbacked_bindings") or isinstance(recorded, torch.types.py_sym_types)
        ):
            return stand_ins(recorded)
        if node.target is torch.ops.aten._assert_scalar.default:
            return None
        value = super().run_node(node)
        if recorded is not None:
            node.meta["example_value"] = tree_map_only(Tensor, snapshot, value)
        if isinstance(value, Tensor) and any(
            self.env[operand] is value and _type(example_value(operand)) != _type(value)
            for operand in node.all_input_nodes
        ):
            self.changed += [(old, node) for old, held in self.env.items() if held is value]
        return value


def _type(tensor: Tensor) -> tuple[str, bool]:
    """Sizes are compared as text, since comparing symbols would add guards."""
    return str((tensor.shape, tensor.stride())), tensor.requires_grad


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def stand_ins(values: Any) -> Any:
    """Stand-ins that may be written to, which leaves of the autograd graph may not."""

    def stand_in(t: Tensor) -> Tensor:
        fresh = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
        return like_in_autograd(fresh, t)

    return tree_map_only(Tensor, stand_in, values)


def like_in_autograd(fresh: Tensor, original: Tensor) -> Tensor:
    if original.requires_grad and not original.is_leaf:
        with torch.enable_grad():
            return cast(Tensor, _NonLeaf.apply(fresh.requires_grad_()))
    return fresh.requires_grad_(original.requires_grad)


class _NonLeaf(torch.autograd.Function):
    """Unlike `clone`, this keeps the strides of a tensor that is not dense."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()


def has_backward(module: GraphModule) -> bool:
    results = module.graph.output_node().all_input_nodes
    values = leaves([example_value(result) for result in results])
    # Under `no_grad`, a view of a weight requires a gradient but passes none on.
    return any(
        isinstance(x, Tensor) and x.requires_grad and (torch.is_grad_enabled() or x._base is None)
        for x in values
    )
