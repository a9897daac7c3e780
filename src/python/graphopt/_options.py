"""Flattens an option tree into the KEY=VALUE pairs that the core checks."""

from collections.abc import Mapping
from typing import Any


def flatten_options(tree: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    pairs = []
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping) and value:
            pairs += flatten_options(value, f"{path}.")
        else:
            pairs.append((path, _spell(path, value)))
    return pairs


def _spell(path: str, value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int() | float() | str():
            return str(value)
        case list() | tuple():
            return ",".join(_spell(path, item) for item in value)
        case Mapping() if not value:  # Naming a pass switches it on.
            return "true"
    raise ValueError(f"option '{path}': expected a boolean, number, string or list, got {value!r}")
