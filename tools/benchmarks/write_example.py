"""Writes docs/examples/towers.json, the graph that the README's first command optimizes."""

import json

import build_tree
import graphopt
from graphopt._capture import export_model
from workloads.models import towers


def example_program() -> graphopt.Program:
    model, (x,) = towers(width=8, dropout=0.1)
    document = export_model(model, (x.requires_grad_(),)).document
    for location in document["locations"]:
        location["file"] = location["file"].removeprefix(f"{build_tree.REPOSITORY}/")
    return graphopt.Program(json.dumps(document))


if __name__ == "__main__":
    example_program().save(build_tree.REPOSITORY / "docs" / "examples" / "towers.json")
