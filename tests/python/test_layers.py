"""Dependencies between the C++ source folders point one way."""

import re

import pytest

import build_tree

ROOT = build_tree.REPOSITORY
LAYERS = """
    kernels ir ops analysis io target tuning eval provenance explain pass plugin passes api python
""".split()
# The public headers that depend on nothing of ours. The others are the top layers' own.
LEAVES = re.compile(r"graphopt/(cast\w+|plugin/abi)\.h")


def test_every_folder_is_a_layer():
    assert {path.name for path in (ROOT / "src").iterdir()} | {"passes"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_folder_includes_a_later_one(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    allowed += ["graphopt"] * ("api" in allowed)
    folder = ROOT / layer if layer == "passes" else ROOT / "src" / layer
    sources = [path for path in folder.rglob("*") if path.suffix in (".h", ".cc", ".cu")]
    assert sources
    assert not [
        (path.name, name)
        for path in sources
        for name in re.findall(r'#include "(\w+/.*)"', path.read_text())
        if name.partition("/")[0] not in allowed and not LEAVES.fullmatch(name)
    ]
