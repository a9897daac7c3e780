"""Turns a program and its weights into one of `torch.export`'s, with the model's own signature."""

import collections
import inspect
import json
import keyword
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import Graph, Interpreter

from graphopt import _core
from graphopt._arguments import find_constant
from graphopt._input_guards import Json, placeholders
from graphopt._signature import fill, flat_call, leaves
from graphopt._sizes import SizeBuilder
from graphopt._tensor_files import with_recorded_strides
from graphopt._to_fx import build_module
from graphopt._torch import (
    SERIALIZED_TYPE_TO_PYTHON_TYPE,
    MappingKey,
    register_pytree_node,
    tree_leaves,
)

_SILENT = 6  # spdlog's level `off`.


def export_program(
    json_text: str, values: Mapping[str, Any], supplied: Mapping[str, Any]
) -> ExportedProgram:
    """`values` are by the names of their placeholders. Inputs that it lacks are made up."""
    document = json.loads(json_text)
    if "forward" in document:
        raise ValueError("a training program cannot be exported; optimize it without `training`")
    if any("graphopt.region" in node.get("target", "") for node in document["nodes"]):
        inlining = [("passes", "normalize"), ("legalize", "core_aten")]
        run = _core.Context([]).read(json_text, False).run(inlining, _SILENT)
        document = json.loads(run.graph(False))
    nodes = placeholders(document)
    inputs = [node for node in nodes if node.get("role", "input") == "input"]
    weights = {n["name"]: n for n in nodes if n.get("role", "input") != "input"}
    if missing := [_key(node) for name, node in weights.items() if name not in values]:
        raise ValueError(f"the program has no value for the weight {missing[0]!r}")

    meta = document.get("meta") if isinstance(document.get("meta"), dict) else {}
    returned = document["nodes"][-1]["args"][0]
    call = meta.get("signature") or flat_call(list(map(_key, inputs)), _count(returned))
    if "unknown" in leaves(call["returns"]):
        warnings.warn(
            "the model returns something that is neither a tensor nor a constant, such as a "
            "key/value cache or a symbolic size; the exported program returns None for it",
            stacklevel=3,
        )
    model = _make_model(_drop_needless_modes(document), call, supplied)
    for name, node in weights.items():
        _register(model, node, values[name])
    inputs = [node for node in inputs if "shape" in node["type"]]
    if len(inputs) != leaves({"list": [*call["args"].values(), *call["kwargs"].values()]}).count(
        "tensor"
    ):
        raise ValueError("only a graph whose inputs are all tensors can be exported")
    symbols = document.get("symbols", {})
    examples = [_make_example(node, values.get(node["name"]), symbols) for node in inputs]
    unused = iter(examples)
    args = tuple(fill(each, unused, _find_class) for each in call["args"].values())
    kwargs = {name: fill(each, unused, _find_class) for name, each in call["kwargs"].items()}
    shapes = _dynamic_shapes(inputs, examples, symbols)
    return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)


def _key(node: Json) -> str:
    return str(node.get("target") or node["name"])


def _count(returned: Any) -> int:
    return len(returned) if isinstance(returned, list) else 1


def _drop_needless_modes(document: Json) -> Json:
    """Where nothing takes a gradient, a switch to no_grad would only wrap the graph."""
    if any(
        isinstance(n.get("type"), dict) and n["type"].get("requires_grad")
        for n in document["nodes"]
    ):
        return document
    nodes = [node | {"mode": node.get("mode", {}) | {"grad": True}} for node in document["nodes"]]
    return {**document, "nodes": nodes}


def _make_model(document: Json, call: Json, supplied: Mapping[str, Any]) -> torch.nn.Module:
    graph, nodes = build_module(document, supplied), placeholders(document)
    names = [*call["args"], *call["kwargs"]]
    signature = _make_signature(list(call["args"]), list(call["kwargs"]))
    is_input = [node.get("role", "input") == "input" for node in nodes]
    updates = [list(map(_key, nodes)).index(key) for key in call.get("updates", [])]

    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        flat = tree_leaves([given[name] for name in names])
        # A graph from `torch.export` has placeholders for constants too.
        inputs = (x for x in flat if isinstance(x, Tensor) or len(flat) == sum(is_input))
        operands = [
            next(inputs) if takes else _find(self, node)
            for node, takes in zip(nodes, is_input, strict=True)
        ]
        results = iter(tree_leaves(graph.forward(*operands)))
        for position in updates:
            operands[position].copy_(next(results))
        return fill(call["returns"], results, _find_class)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return type("Model", (torch.nn.Module,), {"forward": forward})()


def _make_signature(positional: list[str], keywords: list[str]) -> inspect.Signature:
    def is_name(name: str) -> bool:
        return name.isidentifier() and not keyword.iskeyword(name) and name != "self"

    kinds = inspect.Parameter
    parameters = [kinds("self", kinds.POSITIONAL_OR_KEYWORD)]
    for name in positional:
        if not is_name(name):
            rest = name.partition("[")[0]
            parameters.append(kinds(rest if is_name(rest) else "args", kinds.VAR_POSITIONAL))
            break
        parameters.append(kinds(name, kinds.POSITIONAL_OR_KEYWORD))
    is_open = parameters[-1].kind is kinds.VAR_POSITIONAL
    kind = kinds.KEYWORD_ONLY if is_open else kinds.POSITIONAL_OR_KEYWORD
    return inspect.Signature([*parameters, *(kinds(name, kind) for name in keywords)])


def _path(node: Json) -> list[str]:
    """A tensor from outside the model has a key such as `G['table']`, which names no attribute."""
    path = _key(node).split(".")
    is_plain = all(part.replace("-", "_").replace("_", "a").isalnum() for part in path)
    return (
        path
        if is_plain and not any(hasattr(torch.nn.Module(), p) for p in path)
        else [f"w_{node['name']}"]
    )


def _register(module: torch.nn.Module, node: Json, value: Tensor) -> None:
    *path, leaf = _path(node)
    for name in path:
        if not hasattr(module, name):
            module.add_module(name, torch.nn.Module())
        module = module.get_submodule(name)
    if node["role"] == "buffer":
        module.register_buffer(leaf, value.detach())
    else:
        is_trained = node["type"].get("requires_grad", False)
        module.register_parameter(leaf, torch.nn.Parameter(value.detach(), is_trained))


def _find(module: Any, node: Json) -> Any:
    for name in _path(node):
        module = getattr(module, name)
    return module


def _example_shape(shape: list[Any], symbols: Json) -> Any:
    graph = Graph()
    builder = SizeBuilder(graph)
    values: list[int] = []
    for name in {*symbols, *(size for size in shape if str(size).isidentifier())}:
        builder.bind(graph.placeholder(f"s{len(values)}"), {"scalar": "int", "value": name})
        facts = symbols.get(name, {})
        smallest = max(facts.get("min", 0), 2)  # Export would fix a size of 0 or 1 in place.
        values.append(facts.get("example", smallest))
    graph.output([builder.build(size) for size in shape])
    return Interpreter(torch.nn.Module(), graph=graph).run(*values)


def _make_example(node: Json, given: Any, symbols: Json) -> Tensor:
    wanted = node["type"]
    if type(given) is Tensor:
        return given.detach()
    dtype, device = find_constant("dtype", wanted["dtype"]), wanted.get("device", "cpu")
    example = torch.zeros(_example_shape(wanted["shape"], symbols), dtype=dtype, device=device)
    return with_recorded_strides(example, wanted) if "strides" in wanted else example


def _dynamic_shapes(
    inputs: list[Json], examples: list[Tensor], symbols: Json
) -> ShapesCollection | None:
    """PyTorch finds out again which of the sizes must agree."""
    shapes = ShapesCollection()
    for node, example in zip(inputs, examples, strict=True):
        axes = {
            axis: Dim.AUTO(
                min=symbols.get(size, {}).get("min"), max=symbols.get(size, {}).get("max")
            )
            for axis, size in enumerate(node["type"]["shape"])
            if isinstance(size, str)
        }
        if axes:
            shapes[example] = axes
    return shapes if len(shapes) else None


def _find_class(name: str) -> type:
    """Nothing is imported. A stand-in is saved under the name, and loads as the class itself."""
    if name.startswith(("collections.", "torch.")):
        return collections.OrderedDict if name == "collections.OrderedDict" else dict
    if name not in SERIALIZED_TYPE_TO_PYTHON_TYPE:
        stand_in = type("StandIn", (dict,), {})
        register_pytree_node(
            stand_in,
            lambda value: (list(value.values()), list(value)),
            lambda items, keys: stand_in(zip(keys, items, strict=True)),
            serialized_type_name=name,
            flatten_with_keys_fn=lambda value: (
                [(MappingKey(k), v) for k, v in value.items()],
                list(value),
            ),
        )
    return SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
