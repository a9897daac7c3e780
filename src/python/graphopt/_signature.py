"""How a model is called, and what it returns, around the flat tensors of its graph.

An outline is JSON: "tensor", {"constant": 3}, {"tuple": [...]}, {"list": [...]} or {"dict": {...}},
and "unknown" for anything else.
A dict of a class of its own also has that class's name, under "type".
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Json = dict[str, Any]


def outline_of(value: Any) -> Any:
    """Dynamo traces this, and takes a symbolic number for a constant too."""
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, (tuple, list)):
        items = [outline_of(item) for item in value]
        return {"list": items} if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value.keys()):  # noqa: SIM118
        entries = {key: outline_of(item) for key, item in value.items()}
        kind = type(value)
        if kind is dict:
            return {"dict": entries}
        return {"dict": entries, "type": f"{kind.__module__}.{kind.__name__}"}
    is_scalar = value is None or isinstance(value, (int, float, str))
    return {"constant": value} if is_scalar else "unknown"


def describe_call(args: Mapping[str, Any], kwargs: Mapping[str, Any], returns: Any) -> Json:
    """`args` has the positional arguments by name, or as `rest[0]` if they have none."""
    return {
        "args": {name: _as_json(outline_of(value)) for name, value in args.items()},
        "kwargs": {name: _as_json(outline_of(value)) for name, value in kwargs.items()},
        "returns": _as_json(returns),
    }


def _as_json(outline: Any) -> Any:
    match outline:
        case {"constant": value}:
            is_finite = isinstance(value, float) and math.isfinite(value)
            return outline if is_finite or isinstance(value, int | str | None) else "unknown"
        case {"dict": entries}:
            return {**outline, "dict": {key: _as_json(each) for key, each in entries.items()}}
        case {"tuple": items} | {"list": items}:
            return {kind: list(map(_as_json, items)) for kind in outline}
    return outline


def flat_call(names: list[str], results: int) -> Json:
    """What a graph without a signature is taken to have."""
    returns = "tensor" if results == 1 else {"tuple": ["tensor"] * results}
    return {"args": dict.fromkeys(names, "tensor"), "kwargs": {}, "returns": returns}


def leaves(outline: Any) -> list[Any]:
    match outline:
        case {"dict": dict(entries)}:
            return leaves({"list": list(entries.values())})
        case {"tuple": list(items)} | {"list": list(items)}:
            return [leaf for item in items for leaf in leaves(item)]
    return [outline]


def fill(outline: Any, tensors: Iterator[Any], find_class: Callable[[str], type]) -> Any:
    """The value that has this outline."""
    match outline:
        case "tensor":
            return next(tensors)
        case {"constant": value}:
            return value
        case "unknown":
            return None
        case {"tuple": list(items)}:
            return tuple(fill(item, tensors, find_class) for item in items)
        case {"list": list(items)}:
            return [fill(item, tensors, find_class) for item in items]
        case {"dict": dict(entries)}:
            kind = find_class(outline["type"]) if "type" in outline else dict
            return kind(**{key: fill(item, tensors, find_class) for key, item in entries.items()})
    raise ValueError(f"the graph's signature has {outline!r}, which describes no value")
