"""Takes a captured graph through the core, and runs the result."""

import copy
import json
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from graphopt import _core
from graphopt._draws import forward_of_function, guard_sizes
from graphopt._dynamo import trace_as_it_is
from graphopt._export import export_graph
from graphopt._graph_writer import Json
from graphopt._logs import run_logged
from graphopt._modes import ModeState, ModeTracker
from graphopt._module.bindings import build_function
from graphopt._module.kept_casts import KeptCasts
from graphopt._module.packing.layout import Kind, Layout
from graphopt._module.packing.pack import Pack, pass_on_writes
from graphopt._options import Options
from graphopt._regions.separate_results import is_distributed
from graphopt._torch import BackendInput

Pick = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class _Program:
    function: Callable[..., Sequence[Any]]
    pick_operands: Pick  # From the inputs, followed by the packs.
    packs: list[Pack]
    pick_members: list[Pick]
    takes_inputs_as_given: bool


class Graph:
    """Takes and returns what Dynamo's graph does. Raises ValueError if it cannot stand for it."""

    summary: str
    is_changed: bool
    batches_dropouts: bool

    def __init__(
        self,
        traced: BackendInput,
        model: Module,
        options: Options,
        layout: Layout | None,
        is_exported: bool = False,
    ) -> None:
        trace, state = trace_as_it_is(traced, model), ModeState.ambient()
        _check_modes_are_restored(trace.module.graph, state)
        export = export_graph(trace.module, trace.inputs, trace.module_paths, "pre_grad", state)
        self._document, self._supplied = export.document, export.supplied
        self._constants = tuple(export.inputs[: len(export.inputs) - len(trace.inputs)])
        _let_arguments_overlap(self._document)
        self._enables_grad = not state.grad and not _forget_gradients(self._document)
        self._options = options.with_regions(across_results=not is_distributed())
        self._layout = layout
        is_on_cpu = all(each.is_cpu for each in export.inputs if isinstance(each, Tensor))
        self._keeps_casts = bool(options.settings["fp8_linear"]) and is_on_cpu and not is_exported
        self._is_guarded = not is_exported
        self._has_functions = not is_exported and any(
            map(forward_of_function, trace.module.graph.nodes)
        )
        self._lock = threading.Lock()
        self._program = self._optimize(export.inputs)
        if self._is_guarded:
            guard_sizes({node.name: node for node in trace.module.graph.nodes}, self._size_bounds)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self._enables_grad and not torch.is_grad_enabled():  # Its other nodes switch it off.
            with torch.enable_grad():
                return self(*inputs)
        inputs, program = self._constants + inputs, self._program
        if not _has_its_packs(program, inputs):
            program = self._follow_moves(inputs)
        wholes = tuple(map(Pack.read, program.packs))
        results = program.function(*program.pick_operands(inputs + wholes))
        if wholes and torch.is_grad_enabled():
            before_backward(results, pass_on_writes(program.packs, wholes))
        if self._has_functions:
            before_backward(results, _refuse_second_derivative)
        return results

    def as_function(self) -> Callable[..., Sequence[Any]]:
        """The same as calling it, and sooner where there is nothing to do around the program."""
        is_bare = not (self._enables_grad or self._constants or self._has_functions)
        return self._program.function if is_bare and self._program.takes_inputs_as_given else self

    def sync(self) -> None:
        if isinstance(self._program.function, KeptCasts):
            self._program.function.forget()

    def _follow_moves(self, inputs: Sequence[Any]) -> _Program:
        """Packs the members again or, where they must stay apart, plans anew."""
        assert self._layout is not None
        with self._lock:
            program, kinds = self._program, self._layout.classify(inputs)
            try:
                packs = [
                    self._layout.pack(pick(inputs), pack.shape, kinds)
                    for pack, pick in zip(program.packs, program.pick_members, strict=True)
                ]
                self._program = replace(program, packs=packs)
            except LookupError:
                self._program = self._optimize(inputs)
            return self._program

    def _optimize(self, inputs: Sequence[Any]) -> _Program:
        nodes = self._document["nodes"]
        positions = {node["name"]: i for i, node in enumerate(nodes[: len(inputs)])}
        apart: set[int] = set()  # Those that lie in another order than this graph reads them in.
        while True:
            kinds = self._layout.classify(inputs) if self._layout else {}
            run = self._run_core([None if id(t) in apart else kinds.get(id(t)) for t in inputs])
            document = json.loads(run.graph(False))
            placeholders = [node for node in document["nodes"] if node["op"] == "placeholder"]
            declared = [node for node in placeholders if "members" in node]
            picks = [_pick([positions[name] for name in node["members"]]) for node in declared]
            packs = []
            for node, pick in zip(declared, picks, strict=True):
                assert self._layout is not None
                try:
                    packs.append(self._layout.pack(pick(inputs), node["type"]["shape"], kinds))
                except LookupError:
                    apart.update(map(id, pick(inputs)))
            if len(packs) == len(declared):
                break

        self._options.save_artifacts(run)
        passes = json.loads(run.statistics())["passes"]
        applied = {each["name"] for each in passes if each["applied"]} - {"normalize"}
        self.summary, self.is_changed = run.summary().rstrip(), bool(applied)
        self.batches_dropouts = run.batched_dropouts()
        self._size_bounds = run.size_bounds()
        if self._layout:
            self._layout.meet(inputs)
        positions |= {node["name"]: len(inputs) + i for i, node in enumerate(declared)}
        order = [positions[node["name"]] for node in placeholders]
        function: Callable[..., Sequence[Any]]
        if self._keeps_casts and "fp8_linear" in applied:
            function = KeptCasts(document, set(run.constant_nodes()), self._supplied)
        else:
            function = build_function(document, self._supplied)
        return _Program(function, _pick(order), packs, picks, order == list(range(len(inputs))))

    def _run_core(self, kinds: list[Kind | None]) -> _core.Run:
        """Inputs of one kind may share a pack."""
        # Each result may get a backward of its own, as in eager PyTorch.
        pairs = [("merge_common_subexpressions.across_results", "false"), *self._options.pairs]
        pairs += [
            *[("fuse_tiles", "false")] * (not self._is_guarded),  # An exporter needs ATen's ops.
            ("until", "pre_grad"),
            ("assume_folding", str(self._keeps_casts).lower()),
            ("assume_torch_compile", str(self._is_guarded).lower()),
        ]
        numbers = {kind: i for i, kind in enumerate(dict.fromkeys(filter(None, kinds)))}
        nodes = list(map(copy.copy, self._document["nodes"]))
        if numbers:
            for node, kind in zip(nodes, kinds, strict=False):
                if kind is None and node["role"] == "parameter":
                    node["role"] = "buffer"
                elif kind is not None and len(numbers) > 1:
                    node["target"] = f"{numbers[kind]}:{node['target']}"
            pairs.append(("pack_weights.group_by", ",".join(f"{i}:*" for i in numbers.values())))
            pairs += [(key, f"pack_weights,{value}") for key, value in pairs if key == "passes"]
        text = json.dumps(self._document | {"nodes": nodes})
        plugins = self._options.plugins
        return run_logged(plugins.read(text, is_traced=True), pairs, plugins)


def _has_its_packs(program: _Program, inputs: Sequence[Any]) -> bool:
    pairs = zip(program.packs, program.pick_members, strict=True)
    return all(pack.is_made_of(pick(inputs)) for pack, pick in pairs)


def before_backward(results: Sequence[Any], hook: Callable[[object], None]) -> None:
    for node in {each.grad_fn for each in results if isinstance(each, Tensor)}:
        if node is not None:
            node.register_prehook(hook)


def _refuse_second_derivative(_: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "create_graph=True would miss terms: the optimized module calls an autograd.Function, "
            "whose backward Dynamo traces without gradients. Optimize its other submodules instead."
        )


def _pick(positions: list[int]) -> Pick:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


def _check_modes_are_restored(graph: torch.fx.Graph, state: ModeState) -> None:
    tracker = ModeTracker(state)
    for node in graph.nodes:
        tracker.absorb(node)
    if tracker.state != state:
        raise ValueError("it returns in another grad mode or autocast than it was called in")


def _let_arguments_overlap(graph: Json) -> None:
    """The next call's may, and no guard would notice."""
    inputs = [node for node in graph["nodes"] if node.get("role") == "input"]
    tensors = [node for node in inputs if "shape" in node["type"]]
    groups = {node["alias_group"] for node in tensors if "alias_group" in node}
    if len(tensors) > 1:
        for node in tensors + [n for n in graph["nodes"] if n.get("alias_group") in groups]:
            node["alias_group"] = "arguments"


def _forget_gradients(graph: Json) -> bool:
    """If every call is under `no_grad`, all weights are frozen and no node switches the mode."""
    calls = (node for node in graph["nodes"] if node["op"].startswith("call_"))
    if any(node.get("mode", {}).get("grad", True) for node in calls):
        return False
    for node in graph["nodes"]:
        node.get("mode", {}).pop("grad", None)
        types = node.get("type")
        for written in types if isinstance(types, list) else [types]:
            if isinstance(written, dict):
                written.pop("requires_grad", None)
    return True
