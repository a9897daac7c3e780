"""Call arguments, between Python values and the format's tagged JSON."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node

from graphopt import _core

_CONSTANT_TAGS = {
    torch.dtype: "dtype",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
_CONSTANTS = {
    (_CONSTANT_TAGS[type(value)], name): value
    for name, value in vars(torch).items()
    if type(value) in _CONSTANT_TAGS
}


@functools.cache
def constant_name(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    return str(value).removeprefix("torch.")


@functools.cache
def has_name(dtype: torch.dtype) -> bool:
    """Whether the format has this dtype. PyTorch keeps adding packed ones."""
    return _core.is_dtype(constant_name(dtype))


def find_constant(tag: str, name: str) -> Any:
    if (tag, name) not in _CONSTANTS:
        raise ValueError(f"PyTorch has no {tag} named {name!r}")
    return _CONSTANTS[tag, name]


def encode_argument(value: Any, encode_other: Callable[[Any], Any]) -> Any:
    """`encode_other` receives nodes, and whatever else is no constant or container."""
    if isinstance(value, Node):
        return encode_other(value)

    def each(items: Iterable[Any]) -> list[Any]:
        return [encode_argument(item, encode_other) for item in items]

    match value:
        case None | str():
            return value
        case int() if -(2**63) <= value < 2**63:
            return value
        case float():
            return value if math.isfinite(value) else {"float": str(float(value))}
        case complex():
            return {"complex": each((value.real, value.imag))}
        case list():
            return each(value)
        case tuple():
            return {"tuple": each(value)}
        case slice():
            return {"slice": each((value.start, value.stop, value.step))}
        case dict() if all(isinstance(key, str) for key in value):
            return {"dict": dict(zip(value, each(value.values()), strict=True))}
        case torch.device():
            return {"device": str(value)}
        case torch.dtype() if not has_name(value):
            return encode_other(value)
        case torch.dtype() | torch.layout() | torch.memory_format():
            return {_CONSTANT_TAGS[type(value)]: constant_name(value)}
    return {"ellipsis": None} if value is Ellipsis else encode_other(value)


def decode_argument(encoded: Any, nodes: Mapping[str, Any], size: Callable[[str], Any]) -> Any:
    """`size` turns an expression into an integer, or into the node that computes it."""

    def decode(encoded: Any) -> Any:
        if isinstance(encoded, list):
            return [decode(item) for item in encoded]
        if not isinstance(encoded, dict):
            return encoded
        ((tag, content),) = encoded.items()
        match tag:
            case "node":
                return nodes[content]
            case "tuple":
                return tuple(decode(content))
            case "slice":
                return slice(*decode(content))
            case "dict":
                return {key: decode(item) for key, item in content.items()}
            case "ellipsis":
                return Ellipsis
            case "float":
                return float(content)
            case "complex":
                return _complex(decode(content))
            case "device":
                return _device(content)
            case "size":
                return size(content)
        return find_constant(tag, content)

    return decode(encoded)


def _complex(parts: list[Any]) -> complex:
    if not all(isinstance(part, int | float) for part in parts):
        raise ValueError(f"the parts of a complex number must be numbers, not {parts!r}")
    return complex(*parts)


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"PyTorch has no device named {name!r}") from error
