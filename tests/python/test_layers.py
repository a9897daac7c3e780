"""Dependencies point one way: between the C++ folders, and between Python's modules."""

import ast
import graphlib
import re

import pytest

import build_tree

ROOT = build_tree.REPOSITORY
LAYERS = """
    kernels ir ops analysis formats runtime backends eval rules rewrite pipeline explain plugin
    passes api python
""".split()
# The public headers that depend on nothing of ours. The others are the top layers' own.
LEAVES = re.compile(r"graphopt/(cast\w+|region_types|plugin/abi)\.h")


def includes(folder):
    sources = [path for path in folder.rglob("*") if path.suffix in (".h", ".cc", ".cu")]
    assert sources
    return [
        (path, name)
        for path in sources
        for name in re.findall(r'#include "(\w+/.*)"', path.read_text())
    ]


def expect_no_cycle(edges):
    sorter = graphlib.TopologicalSorter()
    for user, used in edges:
        sorter.add(user, *{used} - {user})
    assert len(list(sorter.static_order())) > 10


def test_every_folder_is_a_layer():
    assert {path.name for path in (ROOT / "src").iterdir()} | {"passes"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_folder_includes_a_later_one(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    allowed += ["graphopt"] * ("api" in allowed)
    assert not [
        (path.name, name)
        for path, name in includes(ROOT / layer if layer == "passes" else ROOT / "src" / layer)
        if name.partition("/")[0] not in allowed and not LEAVES.fullmatch(name)
    ]


def test_the_folders_of_passes_form_no_cycle():
    expect_no_cycle(
        (str(path.parent.relative_to(ROOT)), name.rpartition("/")[0])
        for path, name in includes(ROOT / "passes")
    )


def test_pythons_modules_form_no_cycle():
    source = ROOT / "src" / "python"
    expect_no_cycle(
        (
            ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"),
            node.module,
        )
        for path in source.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module != "graphopt"  # That is for `_core`.
    )
