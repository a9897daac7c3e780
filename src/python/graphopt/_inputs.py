"""Names the inputs of a traced graph: the model's arguments, parameters and buffers."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphopt._torch import (
    RandomValueSource,
    TensorPropertySource,
    keystr,
    tree_flatten_with_path,
    tree_map_only,
)


@dataclass(frozen=True)
class Input:
    """The value of one placeholder, and where it came from."""

    tensor: Tensor
    path: str
    role: str


def separate_repeats(tree: Any) -> Any:
    """Dynamo merges a tensor passed twice, so the graph would ignore one of the two inputs."""
    seen: set[int] = set()

    def separate(tensor: Tensor) -> Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.view_as(tensor) if repeated else tensor

    return tree_map_only(Tensor, separate, tree)


def argument_inputs(model: Any, args: Any, kwargs: Any) -> list[Input]:
    named = {**dict(zip(positional_names(model, len(args)), args, strict=True)), **kwargs}
    return [
        Input(leaf, name + keystr(path), "input")
        for name, argument in named.items()
        for path, leaf in tree_flatten_with_path(argument)[0]
        if isinstance(leaf, Tensor)
    ]


def positional_names(model: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters
    except ValueError:  # A function written in C.
        return [f"args[{i}]" for i in range(count)]
    names: list[str] = []
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}[{i}]" for i in range(count)]
        names.append(name)
    return names[:count]


def weight_inputs(
    examples: dict[Node, Any], arguments: dict[Node, Input], root: torch.nn.Module
) -> dict[Node, Input]:
    """The tensors that the model reads from itself, a closure or a global."""
    paths, weights = weight_paths(root), {}
    for node, example in examples.items():
        source = source_of(node)
        if node in arguments or isinstance(source, TensorPropertySource):
            continue
        if not isinstance(example, Tensor) or isinstance(source, RandomValueSource):
            raise ValueError(f"the model reads {source.name}, which is no tensor or constant")
        weights[node] = weight_input(node, example, paths)
    return weights


def weight_paths(root: torch.nn.Module) -> dict[int, str]:
    return {id(t): path for path, t in (*root.named_buffers(), *root.named_parameters())}


def weight_input(node: Node, example: Tensor, paths: dict[int, str]) -> Input:
    role = "parameter" if isinstance(example, torch.nn.Parameter) else "buffer"
    return Input(example, paths.get(id(example)) or _readable(source_of(node).name), role)


def source_of(placeholder: Node) -> Any:
    return placeholder._dynamo_source  # type: ignore[attr-defined]


def _readable(source_name: str) -> str:
    """`L['model']._modules['a'].scale` becomes `a.scale`."""
    path = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source_name)
    return re.sub(r"^L\['model'\]\.?|G\['__import_\w+'\]\.", "", path) or "self"
