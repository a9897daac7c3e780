"""Dependencies between the C++ source folders point one way."""

import re

import build_tree

LAYERS = (
    "kernels ir ops analysis io target tuning eval provenance explain pass plugin passes api"
).split()


def test_no_folder_includes_a_later_one():
    root = build_tree.REPOSITORY
    upward = []
    for rank, layer in enumerate(LAYERS):
        folder = root / layer if layer == "passes" else root / "src" / layer
        sources = [path for path in folder.rglob("*") if path.suffix in (".h", ".cc")]
        assert sources
        for path in sources:
            included = re.findall(r'#include "(\w+)/', path.read_text())
            upward += [(path.name, name) for name in included if name in LAYERS[rank + 1 :]]
    assert not upward
