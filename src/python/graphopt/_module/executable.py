"""Runs an optimized graph, doing its weight-only arithmetic once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef

from graphopt._graph_writer import Json
from graphopt._module.bindings import call_bindings_directly
from graphopt._module.graphs import Optimized
from graphopt._module.running_statistics import keep_versions_of_statistics
from graphopt._module.shortcuts import take_shortcuts
from graphopt._module.write_watch import WriteWatch
from graphopt._to_fx import build_module

# Weights that change between every two calls are not worth watching, for this many calls.
_PATIENCE = 16


class Executable:
    def __init__(self, optimized: Optimized) -> None:
        nodes = {node["name"]: node for node in optimized.document["nodes"]}
        steady = [node for name, node in nodes.items() if name in optimized.steady]
        prologue = [node for node in steady if node["op"] != "placeholder"]
        outside = {*optimized.weights, *optimized.arguments, *(node["name"] for node in prologue)}
        body = [node for name, node in nodes.items() if name not in outside]
        operands = dict.fromkeys(name for name in _references(body) if name in outside)

        self._names = list(optimized.weights)
        self._live = [i for i, name in enumerate(self._names) if name in operands]
        folded = [node["name"] for node in prologue if node["name"] in operands]
        self._sources = _sources(prologue, folded, self._names)
        self._read = sorted(set().union(*self._sources))

        def build(inputs: list[str], rest: list[Json]) -> Callable[..., Any]:
            heads = [{"name": n, "op": "placeholder", "type": nodes[n]["type"]} for n in inputs]
            graph = {**optimized.document, "nodes": [*heads, *rest]}
            return _build(graph, optimized.supplied, optimized.is_inference)

        self._positions = list(optimized.arguments.values())
        live = [self._names[i] for i in self._live]
        self._body = build([*live, *folded, *optimized.arguments], body)
        output = {"name": "folded", "op": "output", "args": [[{"node": name} for name in folded]]}
        self._prologue = build([self._names[i] for i in self._read], [*prologue, output])
        self._uncopied = optimized.uncopied and Executable(optimized.uncopied)
        self.bind(list(optimized.weights.values()))

    def bind(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self._wait = 0
        self.forget()
        if self._uncopied:
            named = dict(zip(self._names, weights, strict=True))
            self._uncopied.bind([named[name] for name in self._uncopied._names])

    def forget(self) -> None:
        self._kept: tuple[WriteWatch, list[Tensor]] | None = None
        self._was_reused = True
        if self._uncopied:
            self._uncopied.forget()

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        kept = self._kept
        if kept is not None and kept[0].is_quiet():
            operands, self._was_reused = kept[1], True
        elif self._wait and self._uncopied:
            self._wait -= 1
            return self._uncopied(tensors)
        else:
            operands = self._fold()
        if len(tensors) != len(self._positions):
            tensors = [tensors[i] for i in self._positions]
        return self._body(*operands, *tensors)

    def run_once(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self._wait = 1
        return self(tensors)

    def _fold(self) -> list[Tensor]:
        weights = self.weights
        read = [weights[i] for i in self._read]
        folded = self._prologue(*read)
        operands = [*(weights[i] for i in self._live), *folded]
        if not self._was_reused:
            self._wait = _PATIENCE
        self.forget()
        if self._wait:
            self._wait -= 1
            return operands
        storages = set(map(_storage, read))
        pairs = zip(folded, self._sources, strict=True)
        copied = set().union(*(each for value, each in pairs if _storage(value) not in storages))
        self._kept = WriteWatch(read, [weights[i] for i in copied]), operands
        self._was_reused = False
        return operands


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _references(written: Any) -> Iterator[str]:
    if isinstance(written, list):
        for item in written:
            yield from _references(item)
    elif isinstance(written, dict) and "op" in written and "name" in written:
        yield from _references([written.get("args"), *written.get("kwargs", {}).values()])
    elif isinstance(written, dict):
        yield from [written["node"]] if "node" in written else _references(list(written.values()))


def _sources(prologue: list[Json], folded: list[str], weights: list[str]) -> list[set[int]]:
    """The positions of the weights that each folded value comes from."""
    sources = {name: {position} for position, name in enumerate(weights)}
    for node in prologue:
        sources[node["name"]] = set().union(*(sources[name] for name in _references(node)))
    return [sources[name] for name in folded]


def _build(graph: Json, supplied: dict[str, Any], is_inference: bool) -> Callable[..., Any]:
    module: GraphModule = build_module(graph, supplied)
    has_modes = torch._C._is_any_autocast_enabled() or any(n.get("mode") for n in graph["nodes"])
    if is_inference and not has_modes:
        take_shortcuts(module.graph)
    keep_versions_of_statistics(module.graph)
    call_bindings_directly(module)
    return module if has_modes else module.forward  # Keeping modes costs more than a small op.
