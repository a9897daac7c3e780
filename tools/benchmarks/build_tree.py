"""Importing this makes `graphopt` and `workloads` importable from the checkout, uninstalled.

The extension module and the command come from $GRAPHOPT_BUILD_DIR, by default `build`.
"""

import importlib.machinery
import os
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GRAPHOPT_BUILD_DIR", REPOSITORY / "build")).resolve()
COMMAND = BUILD / "bin" / "graphopt"


class _ExtensionFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "graphopt._core":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, [str(BUILD / "python")])
        if spec is None:
            raise ImportError(f"{BUILD} has no extension module; build with -DGRAPHOPT_PYTHON=ON")
        return spec


sys.path[:0] = [str(REPOSITORY / "src" / "python"), str(REPOSITORY / "tools")]
sys.meta_path.insert(0, _ExtensionFinder)
