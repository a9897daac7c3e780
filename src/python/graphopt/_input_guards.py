"""Refuses inputs that a program was not made for, since its rewrites count on their types."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from graphopt._arguments import constant_name
from graphopt._sizes import SizeBuilder
from graphopt._torch import TensorGuards, is_functorch_wrapped_tensor
from graphopt._types import is_dense

Json = Mapping[str, Any]


class InputGuards:
    """A hook before `forward`. `written` are the positions of the inputs that it may write."""

    def __init__(self, document: Json, written: Collection[int]) -> None:
        self._arguments = document, written
        self._inputs = placeholders(document)
        self._written, self._frozen = written, _frozen(document)
        self._conditions = _conditions(document)
        self._compute = _compile_sizes(self._inputs, self._conditions)
        self._passed: dict[bool, Any] = {}  # By grad mode, a quick test for inputs like the last.

    def __reduce__(self) -> Any:
        return InputGuards, self._arguments

    def __call__(self, _module: object, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or len(inputs) != len(self._inputs):
            return
        grad = torch.is_grad_enabled()
        if grad not in self._passed or not self._passed[grad].check(*inputs):
            if not all(map(_is_plain, inputs)):
                return
            self._check(inputs)
            if all(isinstance(each, Tensor) and is_dense(each) for each in inputs):
                self._passed[grad] = TensorGuards(
                    *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
                )
        if self._written:
            self._check_overlaps(inputs)

    def _check(self, inputs: Sequence[Any]) -> None:
        tensors = [
            (n, x) for n, x in zip(self._inputs, inputs, strict=True) if "shape" in n["type"]
        ]
        for node, given in tensors:
            wanted = node["type"]
            device = wanted.get("device", "cpu").partition(":")[0]
            kind = f"a tensor of {wanted['dtype']} with {len(wanted['shape'])} axes on {device}"
            if (actual := _describe(given)) != kind:
                raise ValueError(f"{_name(node)} must be {kind}, not {actual}")
        sizes = self._compute(*inputs)
        for node, given in tensors:
            _check_layout(node, given, sizes)
        for condition in self._conditions:
            if not sizes.get(condition, True):
                raise ValueError(f"the program holds only for sizes where {condition}")
        for position in self._frozen if torch.is_grad_enabled() else ():
            if inputs[position].requires_grad:
                raise ValueError(
                    f"{_name(self._inputs[position])} requires a gradient, but the program was "
                    "made for one that does not; detach it, or capture with such an example"
                )

    def _check_overlaps(self, inputs: Sequence[Any]) -> None:
        extents = {i: _extent(each) for i, each in enumerate(inputs) if _has_memory(each)}
        reaching: list[int] = []  # The earlier ones that may reach the next.
        for i in sorted(extents, key=extents.__getitem__):
            reaching = [j for j in reaching if extents[j][1] > extents[i][0]]
            for j in reaching:
                a, b = self._inputs[i], self._inputs[j]
                is_declared = "alias_group" in a and a["alias_group"] == b.get("alias_group")
                if not is_declared and (i in self._written or j in self._written):
                    raise ValueError(
                        f"{_name(a)} and {_name(b)} lie in one range of memory that the program "
                        "may write, but it was made for separate tensors"
                    )
            reaching.append(i)


def placeholders(document: Json) -> list[Json]:
    nodes = document.get("forward", document)["nodes"]
    return [node for node in nodes if node["op"] == "placeholder"]


def _is_plain(value: Any) -> bool:
    """Unlike a tracer's values, and those inside `vmap` or `grad`."""
    is_tensor = type(value) in (Tensor, torch.nn.Parameter)
    return not is_functorch_wrapped_tensor(value) if is_tensor else isinstance(value, int | float)


def _listed(document: Json, key: str) -> list[str]:
    meta = document.get("meta")
    listed = meta.get(key) if isinstance(meta, dict) else None
    return list(map(str, listed)) if isinstance(listed, list) else []


def _frozen(document: Json) -> list[int]:
    """The positions of the inputs that would get no gradient, or a wrong one."""
    inputs = list(enumerate(placeholders(document)))
    if "forward" in document:
        names = set(_listed(document, "frozen"))
        return [i for i, node in inputs if node["name"] in names]
    calls = (node for node in document["nodes"] if node["op"].startswith("call_"))
    has_gradients = any(node.get("mode", {}).get("grad", True) for node in calls)
    # Until it is rewritten, autograd treats the graph as it would the model.
    if (
        document.get("stage", "pre_grad") != "pre_grad"
        or not has_gradients
        or "history" not in document
    ):
        return []
    return [i for i, n in inputs if "shape" in n["type"] and not n["type"].get("requires_grad")]


def _conditions(document: Json) -> list[str]:
    symbols = document.get("symbols", {}).items()
    return [
        *(f"{name} >= {facts['min']}" for name, facts in symbols if "min" in facts),
        *(f"{name} <= {facts['max']}" for name, facts in symbols if "max" in facts),
        *_listed(document, "guards"),
    ]


def _compile_sizes(inputs: list[Json], conditions: list[str]) -> Callable[..., dict[str, Any]]:
    """Gives the value of each expression that the inputs' sizes decide."""
    graph = Graph()
    builder = SizeBuilder(graph)
    expressions = list(conditions)
    for position, node in enumerate(inputs):
        builder.bind(graph.placeholder(f"input{position}"), node["type"])
        if "shape" in node["type"]:
            expressions += node["type"]["shape"] + node["type"].get("strides", [])
    values = {}
    for expression in dict.fromkeys(each for each in expressions if isinstance(each, str)):
        try:
            values[expression] = builder.compute(expression)
        except ValueError:  # No input's shape gives one of its symbols.
            continue
    graph.output(tuple(values.values()))
    function = GraphModule({}, graph).forward
    return lambda *given: dict(zip(values, function(*given), strict=True))


def _check_layout(node: Json, given: Tensor, sizes: Mapping[str, Any]) -> None:
    def resolve(wanted: list[Any], actual: Sequence[int]) -> list[int]:
        pairs = zip(wanted, actual, strict=True)
        return [size if isinstance(size, int) else sizes.get(size, own) for size, own in pairs]

    wanted = node["type"]
    if (shape := resolve(wanted["shape"], given.shape)) != list(given.shape):
        raise ValueError(f"{_name(node)} must have the shape {shape}, not {list(given.shape)}")
    if not is_dense(given):
        raise ValueError(f"{_name(node)} must be a dense tensor")
    if "strides" in wanted:
        strides = resolve(wanted["strides"], given.stride())
    else:
        strides = list(torch.empty(shape, device="meta").stride())
    axes = zip(shape, strides, given.stride(), strict=True)
    if given.numel() > 0 and any(size > 1 and a != b for size, a, b in axes):
        raise ValueError(
            f"{_name(node)} must have the strides {strides}, not {list(given.stride())}"
        )


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"a tensor of {constant_name(value.dtype)} with {value.ndim} axes on {value.device.type}"


def _name(node: Json) -> str:
    return f"the input '{node.get('target') or node['name']}'"


def _has_memory(value: Any) -> bool:
    return (
        type(value) in (Tensor, torch.nn.Parameter)
        and is_dense(value)
        and value.numel() > 0
        and not value.is_meta
    )


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
