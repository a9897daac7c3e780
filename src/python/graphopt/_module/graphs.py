"""Takes a captured call through the core."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graphopt import _core
from graphopt._export import Export, export_graph
from graphopt._graph_writer import Json
from graphopt._logs import run_logged, run_silently
from graphopt._modes import ModeState
from graphopt._module.capture import Capture
from graphopt._module.packs import Member, Pack
from graphopt._module.write_watch import can_watch
from graphopt._options import Options

_NO_COPIES = ("orient_products", "false")


@dataclass(frozen=True)
class Optimized:
    document: Json
    supplied: dict[str, Any]
    weights: dict[str, Tensor]  # By placeholder.
    arguments: dict[str, int]  # By placeholder, the position among the call's tensors.
    steady: set[str]
    is_inference: bool  # It runs under no_grad, and nothing traces it.
    # The same without copies of the weights in another layout, which pay only if they are kept.
    uncopied: "Optimized | None" = None


def common_options(options: Options) -> list[tuple[str, str]]:
    # Each result may get a backward of its own, as in eager PyTorch.
    defaults = [("assume_folding", "true"), ("merge_common_subexpressions.across_results", "false")]
    return [*defaults, *options.pairs, ("until", "pre_grad")]


def export_capture(capture: Capture) -> Export:
    trace = capture.trace
    state = ModeState.ambient()
    export = export_graph(trace.module, trace.inputs, trace.module_paths, "pre_grad", state)
    nodes = export.document["nodes"]
    arguments = [node for node in nodes if node.get("role") == "input"]
    if len(arguments) > 1:  # The next call's may overlap.
        for node in arguments:
            node["alias_group"] = "arguments"
    calls = [node for node in nodes if node["op"].startswith("call_")]
    if not state.grad and all(node.get("mode", {}).get("grad") is False for node in calls):
        _forget_gradients(export.document)
    return export


def _forget_gradients(graph: Json) -> None:
    """Under `no_grad` every weight is frozen, and no node needs to switch the mode."""
    for node in graph["nodes"]:
        node.get("mode", {}).pop("grad", None)
        types = node.get("type")
        for written in types if isinstance(types, list) else [types]:
            if isinstance(written, dict):
                written.pop("requires_grad", None)


def optimize_capture(
    capture: Capture, members: Mapping[int, Member], options: Options, folds: bool
) -> Optimized:
    """`members` says, by id, which of the trace's inputs stood in for packed weights."""
    if returned := capture.returned & members.keys():
        raise ValueError(f"it returns the packed weight '{members[min(returned)].path}'")
    export = export_capture(capture)
    nodes = export.document["nodes"]
    inputs = {node["name"]: t for node, t in zip(nodes, export.inputs, strict=False)}
    names = [node["name"] for node in nodes if node.get("role") == "input"]
    arguments = dict(zip(names, capture.positions, strict=True))

    read = {
        members[id(inputs[n["name"]])]: n for n in nodes if id(inputs.get(n["name"])) in members
    }
    packs = {}
    for pack in dict.fromkeys(member.pack for member in read):
        declaration = list(_declare(pack, read))
        packs[declaration[-1]["members"][0]] = pack.parameter
        nodes[:0] = declaration
    for node in nodes:
        is_frozen = node.get("role", "input") != "input" and "requires_grad" not in node["type"]
        tensor = inputs.get(node["name"])
        if folds and is_frozen and id(tensor) not in members and tensor is not None:
            node["role"] = node["role"] if can_watch(tensor) else "input"

    pairs = common_options(options)
    if not folds:  # Another runtime will multiply, and lay out the weights itself.
        pairs.append(_NO_COPIES)
    if packs:
        pairs.append(("pack_weights", "true"))
        pairs += [(key, f"pack_weights,{value}") for key, value in pairs if key == "passes"]

    def read_result(run: _core.Run) -> Optimized:
        document = json.loads(run.graph(False))
        weights = {
            node["name"]: packs[node["members"][0]] if "members" in node else inputs[node["name"]]
            for node in document["nodes"]
            if node["op"] == "placeholder" and node["name"] not in arguments
        }
        steady = set(run.steady_nodes() if folds else ())
        is_inference = folds and not torch.is_grad_enabled()
        return Optimized(document, export.supplied, weights, arguments, steady, is_inference)

    text = json.dumps(export.document)
    run = run_logged(text, pairs, options.plugins, is_traced=True)
    options.save_artifacts(run)
    best = read_result(run)
    steady = (node for node in best.document["nodes"] if node["name"] in best.steady)
    if not any(node.get("target") == "aten.clone.default" for node in steady):
        return best
    uncopied = read_result(run_silently(text, [*pairs, _NO_COPIES], options.plugins))
    return replace(best, uncopied=uncopied)


def _declare(pack: Pack, read: Mapping[Member, Json]) -> Iterator[Json]:
    """Placeholders for the members that this graph does not read, and then for the pack."""
    known = next(read[member]["type"] for member in pack.members if member in read)

    def placeholder(name: str, shape: Any) -> Json:
        written = {key: known[key] for key in known if key != "strides"} | {"shape": list(shape)}
        return {"name": name, "op": "placeholder", "role": "parameter", "type": written}

    names = []
    for member in pack.members:
        names.append(read[member]["name"] if member in read else f"_unread{member.index}")
        if member not in read:
            yield placeholder(names[-1], member.shape)
    yield placeholder(f"_{pack.name.partition('_')[0]}", pack.parameter.shape) | {"members": names}
