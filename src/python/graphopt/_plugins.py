"""The plugins that the option `plugins` names."""

import atexit
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphopt import _core


@dataclass(frozen=True)
class Plugins:
    """Plain data, since Inductor copies and pickles its options."""

    libraries: tuple[str, ...] = ()

    @staticmethod
    def named(value: Any) -> "Plugins":
        paths = [value] if isinstance(value, str | os.PathLike) else value
        is_list = isinstance(paths, list | tuple)
        if not is_list or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError(f"option 'plugins': expected a list of paths, got {value!r}")
        return Plugins(tuple(os.path.abspath(path) for path in paths))

    @property
    def context(self) -> _core.Context:
        return _load(self.libraries)

    @property
    def digests(self) -> tuple[str, ...]:
        return tuple(map(_digest, self.libraries))


@functools.cache
def _load(libraries: tuple[str, ...]) -> _core.Context:
    context = _core.Context(list(libraries))
    for library in libraries:
        _digest(library)
    return context


@functools.cache
def _digest(library: str) -> str:
    """Of the file as it was first loaded, since that is the code which runs until the end."""
    return hashlib.sha256(Path(library).read_bytes()).hexdigest()


atexit.register(_load.cache_clear)  # Or nanobind reports the contexts as leaked.
