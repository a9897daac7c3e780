"""`optimize`, for our programs and for PyTorch's."""

import copy
import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping
from typing import Any, overload

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from graphopt._allocator import return_freed_tensors
from graphopt._example_values import example_value
from graphopt._input_guards import placeholders
from graphopt._live.description import is_guarded
from graphopt._live.optimizer import Optimizer
from graphopt._logs import run_logged
from graphopt._modes import ModeState
from graphopt._options import Options, parse_options
from graphopt._program import Program

Tree = Mapping[str, Any] | None


@overload
def optimize(program: Program, options: Tree = None) -> Program: ...
@overload
def optimize(program: ExportedProgram, options: Tree = None) -> ExportedProgram: ...
@overload
def optimize(program: GraphModule, options: Tree = None) -> GraphModule: ...


def optimize(program: object, options: Tree = None) -> object:
    """Returns an optimized copy, which takes the same inputs and shares the weights.

    A bad option raises ValueError.
    """
    parsed = parse_options(options)
    if isinstance(program, Program):
        return _optimize_program(program, parsed)
    if isinstance(program, ExportedProgram):
        return _optimize_exported(program, parsed)
    if isinstance(program, GraphModule):
        optimized = _optimize_module(program, parsed)
        _hold_new_literals(optimized, program)
        return optimized
    raise TypeError(
        f"expected a Program, an ExportedProgram or a GraphModule, got {type(program).__name__}"
    )


def _optimize_program(program: Program, options: Options) -> Program:
    document = options.plugins.read(program._json_text, is_traced=False)
    run = run_logged(document, options.pairs, options.plugins)
    options.save_artifacts(run)
    text, inputs, names = run.graph(True), program.example_inputs, program._names
    if options.has_memory_budget and "peak_bytes_after" in json.loads(run.statistics()):
        return_freed_tensors()
    if options.settings["pack_weights"] and inputs:
        given = program._values()
        values = {
            node["name"]: given[node["name"]] if node["name"] in given else _pack(node, given)
            for node in placeholders(json.loads(text))
            if node["name"] in given or given.keys() >= set(node.get("members", [None]))
        }
        inputs, names = tuple(values.values()), names and list(values)
    return Program(text, inputs, program._supplied, names)


def _pack(placeholder: Mapping[str, Any], weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    members = [weights[name] for name in placeholder["members"]]
    whole = torch.cat([member.detach().flatten() for member in members])
    return whole.view(placeholder["type"]["shape"]).requires_grad_(members[0].requires_grad)


def _optimize_module(
    module: GraphModule, options: Options, weights: Collection[str] = ()
) -> GraphModule:
    nodes = module.graph.nodes
    if all(example_value(node) is None for node in nodes):
        raise ValueError(
            "the graph does not record its tensors' shapes, as after symbolic_trace; "
            "pass torch.export.export(module, example_inputs) instead"
        )
    if options.settings["activation_quantization"]:
        warnings.warn(
            "activation_quantization has no effect on a graph without a backward", stacklevel=3
        )
    shared = (*module.parameters(), *module.buffers())
    module = copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    for node, original in zip(module.graph.nodes, nodes, strict=True):
        node.name = original.name  # Copying renames one such as `input`, which a signature names.
    state = ModeState.ambient()
    if not is_guarded("pre_grad", module):
        state = dataclasses.replace(state, grad=True)
        # Under Dynamo all results share one backward anyway. Here each may get its own.
        apart = ("merge_common_subexpressions.across_results", "false")
        options = dataclasses.replace(options, pairs=[apart, *options.pairs])
    # PyTorch lowers its own graphs when it needs to.
    until = dict(options.pairs).get("until", "pre_grad")
    Optimizer(options, "pre_grad", until, weights).optimize(module, state)
    return module


def _hold_new_literals(optimized: GraphModule, original: GraphModule) -> None:
    """On a GPU, a literal is copied from the host at every call, which waits for the device."""
    for path, module in optimized.named_modules():
        if not isinstance(module, GraphModule):
            continue
        before: Any = original.get_submodule(path)
        names = {node.name for node in before.graph.nodes}
        for node in list(module.graph.find_nodes(op="call_function", target=torch.tensor)):
            if node.name in names or example_value(node).is_cpu:
                continue
            name = f"graphopt_constant_{len(vars(module))}"
            with torch.inference_mode(False), module.graph.inserting_before(node):
                setattr(module, name, torch.tensor(*node.args, **node.kwargs))
                constant = module.graph.create_node("get_attr", name)
            node.replace_all_uses_with(constant, propagate_meta=True)
            module.graph.erase_node(node)
            module.recompile()


def _optimize_exported(program: ExportedProgram, options: Options) -> ExportedProgram:
    specs = program.graph_signature.input_specs
    weights = {spec.arg.name for spec in specs if spec.kind != InputKind.USER_INPUT}
    module = _optimize_module(program.graph_module, options, weights)
    signature = copy.deepcopy(program.graph_signature)
    results: Any = module.graph.output_node().args[0]
    for spec, result in zip(signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
    constants = program.constants | _lift_literals(module, signature)
    optimized = program._update(module, signature, constants=constants)
    for call in optimized.module_call_graph[1:]:  # Rewrites cross the submodules' boundaries.
        call.signature = None
    return optimized


def _lift_literals(module: GraphModule, signature: ExportGraphSignature) -> dict[str, torch.Tensor]:
    """An exported program has its constants among its inputs, ahead of the user's."""
    graph, specs = module.graph, signature.input_specs
    place = sum(spec.kind != InputKind.USER_INPUT for spec in specs)
    literals = list(graph.find_nodes(op="call_function", target=torch.tensor))
    constants = {}
    for node in literals:
        with graph.inserting_before(list(graph.nodes)[place]):
            lifted = graph.placeholder(f"c_graphopt_{len(specs)}")
        lifted.meta["val"] = node.meta["val"]
        constants[lifted.name] = torch.tensor(*node.args, **node.kwargs)
        specs.insert(
            place, InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(lifted.name), lifted.name)
        )
        node.replace_all_uses_with(lifted)
        graph.erase_node(node)
    module.recompile()
    return constants
