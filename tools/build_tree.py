"""Importing this makes `graphopt` importable from the checkout, uninstalled.

The extension module and the command come from $GRAPHOPT_BUILD_DIR, by default `build`.
"""

import importlib.machinery
import importlib.metadata
import os
import sys
import tomllib
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("GRAPHOPT_BUILD_DIR", REPOSITORY / "build")).resolve()
COMMAND = BUILD / "bin" / "graphopt"


class _EntryPoints(importlib.metadata.Distribution):
    """What an installation would declare, so that `torch.compile` finds the backends by name."""

    def read_text(self, filename: str) -> str | None:
        project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
        lines = [
            line
            for group, entries in project["entry-points"].items()
            for line in (f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()))
        ]
        files = {"entry_points.txt": "\n".join(lines), "METADATA": "Name: graphopt"}
        return files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return REPOSITORY / path


class _Finder:
    @staticmethod
    def find_distributions(context: Any) -> list[importlib.metadata.Distribution]:
        return [_EntryPoints()] if context.name in (None, "graphopt") else []

    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "graphopt._core":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [str(BUILD / "python")])
        if spec is None:
            raise ImportError(f"{BUILD} has no extension module; build with -DGRAPHOPT_PYTHON=ON")
        return spec


sys.path.insert(0, str(REPOSITORY / "src" / "python"))
sys.meta_path.insert(0, _Finder)
