"""Ways to capture, rewrite and inspect programs that several test files share."""

import json
import subprocess

import build_tree
import graphopt
from graphopt._capture import export_model
from workloads.agreement import tensor_leaves


def callable_like(program, inputs, module=None):
    """Calls the program's module with the model's own arguments, supplying its weights."""
    weights = program.example_inputs[: len(program.example_inputs) - len(tensor_leaves(inputs))]
    module = module or program.to_fx()
    return lambda *arguments: module(*weights, *tensor_leaves(arguments))


def round_trip(options=None, **capture_options):
    """A rewrite for `expect_agreement`. Without `options`, nothing is optimized."""

    def rewrite(function, inputs):
        program = graphopt.capture(function, inputs, **capture_options)
        if options is not None:
            program = graphopt.optimize(program, options=options)
        return callable_like(program, inputs)

    return rewrite


def exported(function, *inputs, **capture_options):
    """The document that the exporter writes, before the core has read it."""
    return export_model(function, inputs, **capture_options).document


def calls(graph):
    """The calls of a graph, besides `getitem`."""
    return [
        node
        for node in graph["nodes"]
        if node["op"].startswith("call_") and node["target"] != "operator.getitem"
    ]


def only_call(graph, target):
    (node,) = [node for node in graph["nodes"] if node.get("target") == target]
    return node


def read_json(path):
    return json.loads(path.read_text())


def run_command(*arguments):
    result = subprocess.run(
        [build_tree.COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
