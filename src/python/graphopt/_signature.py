"""How a model is called, and what it returns, around the flat tensors of its graph.

An outline is JSON: "tensor", {"constant": 3}, {"tuple": [...]}, {"list": [...]} or {"dict": {...}}.
A dict of a class of its own also has that class's name, under "type".
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

Json = dict[str, Any]


def outline_result(value: Any) -> Any:
    """Dynamo traces this. A graph returns only tensors, so anything else becomes None."""
    return _outline(value, lambda _: {"constant": None})


def describe_call(args: Mapping[str, Any], kwargs: Mapping[str, Any], returns: Any) -> Json:
    """`args` has the positional arguments by name, or as `rest[0]` if they have none."""

    def constant(value: Any) -> Any:
        is_plain = isinstance(value, int | str) or (isinstance(value, float) and value * 0 == 0)
        return {"constant": value} if is_plain or value is None else "unknown"

    return {
        "args": {name: _outline(value, constant) for name, value in args.items()},
        "kwargs": {name: _outline(value, constant) for name, value in kwargs.items()},
        "returns": returns,
    }


def flat_call(names: list[str], results: int) -> Json:
    """What a graph without a signature is taken to have."""
    returns = "tensor" if results == 1 else {"tuple": ["tensor"] * results}
    return {"args": dict.fromkeys(names, "tensor"), "kwargs": {}, "returns": returns}


def _outline(value: Any, other: Callable[[Any], Any]) -> Any:
    if isinstance(value, Tensor):
        return "tensor"
    if isinstance(value, (tuple, list)):
        items = [_outline(item, other) for item in value]
        return {"list": items} if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value.keys()):  # noqa: SIM118
        entries = {key: _outline(item, other) for key, item in value.items()}
        kind = type(value)
        if kind is dict:
            return {"dict": entries}
        return {"dict": entries, "type": f"{kind.__module__}.{kind.__name__}"}
    return other(value)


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
        case {"tuple": list(items)}:
            return tuple(fill(item, tensors, find_class) for item in items)
        case {"list": list(items)}:
            return [fill(item, tensors, find_class) for item in items]
        case {"dict": dict(entries)}:
            kind = find_class(outline["type"]) if "type" in outline else dict
            return kind(**{key: fill(item, tensors, find_class) for key, item in entries.items()})
    raise ValueError(f"the graph's signature has {outline!r}, which describes no value")
