"""The plugins that the option `plugins` names, and the ops of PyTorch's that rules call."""

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from graphopt import _core
from graphopt._custom_ops import find_schemas, run_op
from graphopt._targets import find_target
from graphopt._torch import parse_schema


@dataclass(frozen=True)
class Plugins:
    """Plain data, since Inductor copies and pickles its options."""

    libraries: tuple[str, ...] = ()
    schemas: tuple[str, ...] = ()

    @staticmethod
    def named(value: Any) -> "Plugins":
        paths = [value] if isinstance(value, str | os.PathLike) else value
        is_list = isinstance(paths, list | tuple)
        if not is_list or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError(f"option 'plugins': expected a list of paths, got {value!r}")
        return Plugins(tuple(os.path.abspath(path) for path in paths))

    def with_ops_of(self, rules: str) -> "Plugins":
        """`rules` is the option's value."""
        targets = _core.unknown_targets(_load(self.libraries), rules)
        schemas = {schema for target in targets for schema in find_schemas(target)}
        return Plugins(self.libraries, tuple(sorted(schemas)))

    @property
    def context(self) -> _core.Context:
        return _extend(self.libraries, self.schemas) if self.schemas else _load(self.libraries)

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(map(_digest, self.libraries))

    def read(self, json_text: str, *, is_traced: bool) -> _core.Document:
        return self.context.read(json_text, is_traced)

    def check_schemas(self) -> None:
        """A plugin that has another default than PyTorch's would change what a call means."""
        for plugin, texts in self.context.plugin_schemas().items():
            for text in texts:
                ours = parse_schema(re.sub(r"\b(TensorLike|(New)?Axis)\b", "int", text))
                name = f"{ours.name.replace('::', '.')}.{ours.overload_name or 'default'}"
                op = find_target(f"torch.ops.{name}")
                if op is not None and _signature(op._schema) != _signature(ours):
                    raise ValueError(f"{plugin} has '{text}', but PyTorch has '{op._schema}'")


def _signature(schema: torch.FunctionSchema) -> list[tuple[Any, ...]]:
    return [(a.name, a.default_value, a.kwarg_only, a.is_write) for a in schema.arguments]


@functools.cache
def _load(libraries: tuple[str, ...]) -> _core.Context:
    context = _core.Context(list(libraries))
    for library in libraries:
        _digest(library)
    return context


@functools.cache
def _extend(libraries: tuple[str, ...], schemas: tuple[str, ...]) -> _core.Context:
    return _core.with_pytorch_ops(_load(libraries), list(schemas), run_op)


@functools.cache
def _digest(library: str) -> str:
    """Of the file as it was first loaded, since that is the code which runs until the end."""
    return hashlib.sha256(Path(library).read_bytes()).hexdigest()
