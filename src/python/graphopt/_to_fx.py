"""Builds a runnable FX module from a document in the graph format.

FX generates Python source and pastes names, keywords and attribute paths into it, so each of them
is checked or replaced here.
"""

import inspect
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import inplace_methods
from torch.utils.checkpoint import checkpoint

from graphopt._arguments import decode_argument, find_constant
from graphopt._compat import make_autocast_traceable, printable_in
from graphopt._modes import ModeSwitcher, disable_autocast, preserve_modes
from graphopt._running_statistics import keep_versions_of_statistics
from graphopt._sizes import SizeBuilder
from graphopt._targets import check_name_read, find_target, is_safe_method, reads_by_name

Json = Mapping[str, Any]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # By rank.


class ModeKeepingModule(GraphModule):
    """Applies the graph's autocast and not the caller's, and leaves both modes as they were."""

    def __call__(self, *inputs: Any) -> Any:
        run = super().__call__  # On Python 3.11, Dynamo cannot trace `super()` within a `with`.
        if torch.compiler.is_dynamo_compiling():  # It traces only the contexts, in some releases.
            with (
                torch.set_grad_enabled(torch.is_grad_enabled()),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda", enabled=False),
            ):
                return run(*inputs)
        with preserve_modes():
            disable_autocast()
            return run(*inputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphModule:
        copied = super().__deepcopy__(memo)
        for hook in self._forward_pre_hooks.values():  # FX would drop the guards.
            copied.register_forward_pre_hook(hook)
        return copied


def build_module(
    graph: Json, supplied: Mapping[str, Any], restrided: Collection[str] = ()
) -> GraphModule:
    """`restrided` names the placeholders that are copied if they lack their recorded strides."""
    builder = _Builder(graph, supplied, restrided)
    keep_versions_of_statistics(builder.graph)
    make_autocast_traceable(builder.graph)
    return ModeKeepingModule(builder.root, builder.graph, "Program")


class _Builder:
    def __init__(
        self, graph: Json, supplied: Mapping[str, Any], restrided: Collection[str]
    ) -> None:
        self.root = torch.nn.Module()
        self.graph = Graph()
        self._subgraphs = graph.get("subgraphs", {})
        self._built_subgraphs: dict[str, GraphModule] = {}
        self._supplied = supplied
        self._nodes: dict[str, Node] = {}
        self._types: dict[Node, Any] = {}
        self._subgraph_nodes: set[Node] = set()
        self._sizes = SizeBuilder(self.graph)
        self._modes = ModeSwitcher(self.graph)

        placeholders = [node for node in graph["nodes"] if node["op"] == "placeholder"]
        self._add(placeholders, self._placeholder)
        self._add([node for node in placeholders if node["name"] in restrided], self._restride)
        self._add([node for node in graph["nodes"] if node["op"] != "placeholder"], self._node)

    def _add(self, nodes: list[Json], build: Callable[[Json], Node]) -> None:
        for written in nodes:
            try:
                node = self._nodes[written["name"]] = build(written)
            except ValueError as error:
                raise ValueError(f"node {written['name']!r}: {error}") from error
            self._types[node] = kind = written.get("type")
            node.meta["type"] = kind

    def _placeholder(self, written: Json) -> Node:
        node = self.graph.placeholder(_identifier(written["name"]))
        node.target = node.name  # Unique, and no keyword or builtin.
        self._sizes.bind(node, written.get("type"))
        return node

    def _restride(self, written: Json) -> Node:
        node, strides = self._nodes[written["name"]], written["type"].get("strides")
        if strides is None:
            return self.graph.call_method("contiguous", (node,))
        try:
            built = tuple(map(self._sizes.build, strides))
        except ValueError:
            # An opaque size is in the way. AOTAutograd records no other orders than these.
            contiguous = strides[-1] == 1
            order = torch.contiguous_format if contiguous else _CHANNELS_LAST.get(len(strides))
            if order is None:
                raise
            return self.graph.call_method("contiguous", (node,), {"memory_format": order})
        return self.graph.call_function(_with_strides, (node, built))

    def _node(self, written: Json) -> Node:
        op, target, name = written["op"], written.get("target", ""), _identifier(written["name"])
        if op == "get_attr":
            return self._attribute(written, name)
        args = tuple(self._decode(written.get("args", [])))
        if op == "output":
            self._modes.switch()
            return self.graph.output(tuple(args[0]) if isinstance(args[0], list) else args[0])

        kwargs = {key: self._decode(value) for key, value in written.get("kwargs", {}).items()}
        for key in kwargs:
            _check_keyword(key)
        if op == "call_method":
            _check_method(target, args)
        elif op == "call_module":
            target = self._hold(name, self._find_supplied(target))
        elif target in self._supplied:
            # FX would paste a function's own name into the source, and not every callable has one.
            op, target = "call_module", self._hold(name, _Supplied(self._supplied[target]))
        else:
            target = self._find_function(target, args)
            _check_operator(target, args, kwargs)
        node = self.graph.create_node(op, target, args, kwargs, name)
        with self.graph.inserting_before(node):
            self._enter_mode(node, written)
        return node

    def _attribute(self, written: Json, name: str) -> Node:
        target = written.get("target", "")
        value: Any
        if "value" in written:
            value = _constant(self._decode(written["value"]), written["type"])
        elif target in self._subgraphs:
            if target not in self._built_subgraphs:
                built = build_module(self._subgraphs[target], self._supplied)
                self._built_subgraphs[target] = built
            value = self._built_subgraphs[target]
        elif target in self._supplied or not (value := find_target(target)) or reads_by_name(value):
            value = self._find_supplied(target)
        node = self.graph.create_node("get_attr", self._hold(name, value), name=name)
        if isinstance(value, GraphModule):
            self._subgraph_nodes.add(node)
        return node

    def _hold(self, name: str, value: Any) -> str:
        """Stores a value in the module, under a name that no attribute of a module has."""
        path = f"{name}_{len(self._nodes)}"
        setattr(self.root, path, value)
        return path

    def _find_function(self, target: str, args: tuple[Any, ...]) -> Any:
        function = find_target(target) or self._find_supplied(target)
        if reads_by_name(function):
            check_name_read(function, args)
        if function is torch.ops.higher_order.tag_activation_checkpoint:
            return _checkpoint
        if function is operator.pow and args and not isinstance(args[0], Node):
            return pow  # FX would write `-2 ** x`, which is `-(2 ** x)`.
        return function

    def _find_supplied(self, target: str) -> Any:
        if target not in self._supplied:
            raise ValueError(
                f"{target!r} is no PyTorch op or function that a file may use; "
                f"if you trust the file, pass to_fx({{{target!r}: ...}})"
            )
        return self._supplied[target]

    def _enter_mode(self, node: Node, written: Json) -> None:
        operands = node.all_input_nodes
        types = [*(self._types.get(operand) for operand in operands), written.get("type")]
        if node.target is operator.getitem and isinstance(types[0], list):
            return  # Picking a result is no call, and must not split a run.
        mode = written.get("mode", {})
        autocast = None
        # The nodes of a subgraph enter their own autocast regions.
        if mode.get("autocast") and self._subgraph_nodes.isdisjoint(operands):
            devices = (t["device"] for t in types if isinstance(t, dict) and "device" in t)
            device = next((d.partition(":")[0] for d in devices if d != "cpu"), "cpu")
            autocast = (device, find_constant("dtype", mode["autocast"]))
        self._modes.switch(mode.get("grad", True), autocast)

    def _decode(self, encoded: Any) -> Any:
        return printable_in(self.graph, decode_argument(encoded, self._nodes, self._sizes.build))


class _Supplied(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _identifier(name: str) -> str:
    """FX renames keywords, builtins and repeats, but not `self`, nor what a class would mangle."""
    cleaned = re.sub(r"[^0-9A-Za-z_]", "_", name)
    return cleaned if re.match(r"_?[A-Za-z]", cleaned) and cleaned != "self" else f"v_{cleaned}"


def _check_keyword(key: str) -> None:
    is_kept = unicodedata.normalize("NFKC", key) == key  # Python would read another name.
    if not (key.isidentifier() and is_kept) or keyword.iskeyword(key) or key == "__debug__":
        raise ValueError(f"{key!r} cannot be a keyword argument")


def _check_operator(function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    """FX writes these as Python's own syntax, which would drop or garble what does not fit."""
    if getattr(function, "__module__", None) != "_operator":
        return
    count = len(inspect.signature(function).parameters)
    if kwargs or len(args) != count:
        raise ValueError(f"operator.{function.__name__} takes {count} positional arguments")
    if function.__name__ in inplace_methods and not isinstance(args[0], Node):
        raise ValueError(f"operator.{function.__name__} needs a node as its first argument")


def _check_method(name: str, args: tuple[Any, ...]) -> None:
    if not is_safe_method(name):
        raise ValueError(f"{name!r} is no tensor method that a file may call")
    if not args or not isinstance(args[0], Node):
        raise ValueError(f"the method {name!r} needs a node as its first argument")


def _constant(values: list[Any], written_type: Json) -> torch.Tensor:
    dtype = find_constant("dtype", written_type["dtype"])
    try:
        tensor = torch.tensor(values, dtype=dtype, device=written_type.get("device", "cpu"))
        tensor = tensor.reshape(written_type["shape"])
        return _with_strides(tensor, tuple(written_type.get("strides", tensor.stride())))
    except Exception as error:  # PyTorch has a different type for each missing device.
        raise ValueError(f"PyTorch cannot make this constant: {error}") from error


def _with_strides(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _checkpoint(body: GraphModule, *operands: Any, **_options: Any) -> Any:
    """PyTorch's own op expects a compiler: run eagerly, it recomputes with new dropout masks."""
    return checkpoint(body, *operands, use_reentrant=False)
