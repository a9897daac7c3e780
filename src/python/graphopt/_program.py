"""A program, and its files."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from graphopt import _core
from graphopt._input_guards import InputGuards, placeholders
from graphopt._tensor_files import Path, load_tensors, save_with_tensors
from graphopt._to_exported import export_program
from graphopt._to_fx import build_module
from graphopt._training import TrainingModule


class Program:
    """An immutable graph or forward/backward pair. `capture`, `load` and `optimize` make them.

    `example_inputs` holds one tensor for each placeholder: the model's own parameters and buffers,
    then its inputs. After `load` it has only those whose files were given.
    """

    def __init__(
        self,
        json_text: str,
        example_inputs: Sequence[torch.Tensor] = (),
        supplied: Mapping[str, Any] | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        """`names` are the placeholders that have examples, if some have none."""
        self._json_text = json_text
        self._supplied = dict(supplied or {})
        self._names = names
        self.example_inputs = tuple(example_inputs)

    def __str__(self) -> str:
        return _core.to_text(self._json_text)

    def _values(self) -> dict[str, Any]:
        """`example_inputs`, by the names of their placeholders."""
        if not self.example_inputs:
            return {}
        names = self._names or [node["name"] for node in placeholders(json.loads(self._json_text))]
        return dict(zip(names, self.example_inputs, strict=True))

    def save(self, path: Path, weights: Path | None = None, inputs: Path | None = None) -> None:
        """Writes the graph file, and `example_inputs` as safetensors. It replaces all or none."""
        if weights is None and inputs is None:
            _core.save(self._json_text, os.fspath(path))
            return
        values = self._values()
        for node in placeholders(json.loads(self._json_text)):
            if (inputs if node.get("role", "input") == "input" else weights) is None:
                values.pop(node["name"], None)
        attributes = _attributes(json.loads(self._json_text)) if weights else []
        values |= {
            n["name"]: self._supplied[n["target"]]
            for n in attributes
            if n["target"] in self._supplied
        }
        save_with_tensors(self._json_text, path, values, weights, inputs)

    def to_fx(self, supplied: Mapping[str, Any] | None = None) -> torch.nn.Module:
        """Returns a module that takes one value for each placeholder and returns a tuple.

        If the program has its weights, the module also takes the other inputs alone.
        `supplied` maps targets that are no part of PyTorch to the objects that they stand for.
        """
        document = json.loads(self._json_text)
        objects = {**self._supplied, **(supplied or {})}
        module = (TrainingModule if "forward" in document else build_module)(document, objects)
        if self._names is not None:
            module.register_forward_pre_hook(_OwnWeights(placeholders(document), self._values()))
        written = set(_core.written_inputs(self._json_text))
        module.register_forward_pre_hook(InputGuards(document, written))
        return module

    def to_exported(self, supplied: Mapping[str, Any] | None = None) -> ExportedProgram:
        """Returns a program of `torch.export` that has the weights, and the model's signature."""
        return export_program(
            self._json_text, self._values(), {**self._supplied, **(supplied or {})}
        )


class _OwnWeights:
    """A hook before `forward`, which adds the weights if the caller has left them out."""

    def __init__(self, nodes: list[Any], values: Mapping[str, Any]) -> None:
        self._slots = [
            None if node.get("role", "input") == "input" else values.get(node["name"])
            for node in nodes
        ]
        self._open = sum(slot is None for slot in self._slots)

    def __call__(self, _module: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(inputs) != self._open:
            return inputs
        given = iter(inputs)
        return tuple(next(given) if slot is None else slot for slot in self._slots)


def _attributes(document: Mapping[str, Any]) -> list[Any]:
    """The tensors that the caller supplies by name."""
    return [
        node
        for node in document.get("forward", document)["nodes"]
        if node["op"] == "get_attr" and "value" not in node and "shape" in node.get("type", ())
    ]


def _refuse_lost_overlaps(text: str, nodes: list[Any], loaded: Mapping[str, Any]) -> None:
    """Each tensor of a file has its own storage, so a write to one would not reach the other."""
    firsts: dict[str, Any] = {}
    for node in (nodes[i] for i in _core.written_inputs(text) if "alias_group" in nodes[i]):
        first = firsts.setdefault(node["alias_group"], node)
        if first is not node and (first["name"] in loaded or node["name"] in loaded):
            a, b = (each.get("target", each["name"]) for each in (first, node))
            raise ValueError(
                f"{a!r} and {b!r} share storage that the graph writes, and no file says how they "
                "overlap"
            )


def load(
    path: Path,
    weights: Path | None = None,
    inputs: Path | None = None,
    *,
    allow_extra_weights: bool = False,
) -> Program:
    """Reads and verifies a graph file, and maps its weights and inputs from safetensors.

    Raises ValueError if a file is unreadable or malformed, or a tensor does not fit.
    """
    text = _core.load(os.fspath(path))
    if weights is None and inputs is None:
        return Program(text)
    document = json.loads(text)
    nodes, attributes = placeholders(document), _attributes(document)
    by_name = {node["name"]: node for node in [*nodes, *attributes]}
    values = load_tensors(text, by_name, weights, inputs, allow_extra_weights)
    _refuse_lost_overlaps(text, nodes, values)
    supplied = {n["target"]: values[n["name"]] for n in attributes if n["name"] in values}
    names = [node["name"] for node in nodes if node["name"] in values]
    return Program(text, [values[name] for name in names], supplied, names)


def save(
    program: Program, path: Path, weights: Path | None = None, inputs: Path | None = None
) -> None:
    """The same as `program.save`."""
    program.save(path, weights, inputs)
