"""A program, and its files."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphopt import _core
from graphopt._input_guards import InputGuards
from graphopt._to_fx import build_module
from graphopt._training import TrainingModule


class Program:
    """An immutable graph or forward/backward pair. `capture`, `load` and `optimize` make them.

    `example_inputs` holds one tensor for each placeholder: the model's own parameters and buffers,
    then its inputs. Files hold no weights, so it is empty after `load`.
    """

    def __init__(
        self,
        json_text: str,
        example_inputs: Sequence[torch.Tensor] = (),
        supplied: Mapping[str, Any] | None = None,
    ) -> None:
        self._json_text = json_text
        self._supplied = dict(supplied or {})
        self.example_inputs = tuple(example_inputs)

    def __str__(self) -> str:
        return _core.to_text(self._json_text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph file, replacing `path` atomically."""
        _core.save(self._json_text, os.fspath(path))

    def to_fx(self, supplied: Mapping[str, Any] | None = None) -> torch.nn.Module:
        """Returns a module that takes one value for each placeholder and returns a tuple.

        `supplied` maps targets that are no part of PyTorch to the objects that they stand for.
        """
        document = json.loads(self._json_text)
        objects = {**self._supplied, **(supplied or {})}
        module = (TrainingModule if "forward" in document else build_module)(document, objects)
        written = set(_core.written_inputs(self._json_text))
        module.register_forward_pre_hook(InputGuards(document, written))
        return module


def load(path: str | os.PathLike[str]) -> Program:
    """Reads and verifies a graph file. Raises ValueError if it is unreadable or malformed."""
    return Program(_core.load(os.fspath(path)))


def save(program: Program, path: str | os.PathLike[str]) -> None:
    """Writes the graph file, replacing `path` atomically."""
    program.save(path)
