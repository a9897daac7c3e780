"""Keeps the casts that `fp8_linear` makes of a CPU's weights, until one is written.

A storage that is marked copy-on-write loses the mark when anything asks for its memory in order
to write, even through `.data`. With no second owner, nothing is ever copied. CUDA's foreach
kernels do not ask, so on a GPU nothing is kept.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from graphopt._graph_writer import Json
from graphopt._module.bindings import build_function
from graphopt._module.packing.memory import has_views, is_in_block, is_lent
from graphopt._torch import is_cow_tensor, lazy_clone

# Another graph may mark a storage again after a write, so the marks are numbered.
_marks: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
_mark_numbers = itertools.count()


class KeptCasts:
    """Runs a graph, and its `constant` nodes, which read weights alone, only when those change."""

    def __init__(self, graph: Json, constant: set[str], supplied: dict[str, Any]) -> None:
        inputs = [node for node in graph["nodes"] if node["op"] == "placeholder"]
        calls = [node for node in graph["nodes"] if node["op"] != "placeholder"]
        once, always = ([n for n in calls if (n["name"] in constant) is it] for it in (True, False))
        read_once, read_always = set(_references(once)), set(_references(always))
        kept = [node for node in once if node["name"] in read_always]

        self._positions = [i for i, node in enumerate(inputs) if node["name"] in read_once]
        output = {"name": "kept", "op": "output", "args": [[{"node": n["name"]} for n in kept]]}
        weights = [inputs[position] for position in self._positions]
        self._cast = build_function(graph | {"nodes": [*weights, *once, output]}, supplied)
        heads = [{"name": n["name"], "op": "placeholder", "type": n["type"]} for n in kept]
        self._rest = build_function(graph | {"nodes": [*inputs, *heads, *always]}, supplied)
        self.forget()

    def forget(self) -> None:
        self._kept: tuple[object, Sequence[Tensor]] = None, ()

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        weights = [inputs[position] for position in self._positions]
        seen, casts = self._kept
        if list(map(_read_mark, weights)) != seen:
            is_watched = not any(is_in_block(w) or has_views(w) or is_lent(w) for w in weights)
            # A view among the results would count as a reader of its weight next time.
            casts = [cast.clone() for cast in self._cast(*weights)]
            self._kept = (list(map(_mark, weights)), casts) if is_watched else (None, ())
        return self._rest(*inputs, *casts)


def _mark(weight: Tensor) -> object:
    if not is_cow_tensor(weight):
        lazy_clone(weight.detach())
        _marks[weight.untyped_storage()] = next(_mark_numbers)
    return _read_mark(weight) or object()


def _read_mark(weight: Tensor) -> tuple[int, int] | None:
    number = _marks.get(weight.untyped_storage()) if is_cow_tensor(weight) else None
    return None if number is None else (number, int(weight.storage_offset()))


def _references(written: Any) -> Iterator[str]:
    if isinstance(written, list):
        for item in written:
            yield from _references(item)
    elif isinstance(written, dict) and "op" in written and "name" in written:
        yield from _references([written.get("args"), *written.get("kwargs", {}).values()])
    elif isinstance(written, dict):
        yield from [written["node"]] if "node" in written else _references(list(written.values()))
