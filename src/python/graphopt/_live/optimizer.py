"""Runs the core on live graphs, and leaves them as they were if anything goes wrong."""

import contextlib
import gc
import json
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graphopt import _core
from graphopt._batch_sizes import guard_planned_sizes
from graphopt._compat import withholding_guards
from graphopt._draws import Draws, ReplayError, guard_sizes
from graphopt._graph_breaks import note_plan
from graphopt._graph_writer import Json, Tables
from graphopt._live.artifacts import Artifacts
from graphopt._live.description import Description, is_guarded
from graphopt._live.editor import Editor
from graphopt._live.new_nodes import Decompositions, WouldGuardError
from graphopt._live.saved_values import SavedValues
from graphopt._live.trace_log import is_tracing
from graphopt._logs import log, run_logged
from graphopt._modes import ModeState
from graphopt._options import Options
from graphopt._partition import must_save_options

_UNDER_DYNAMO = ("assume_torch_compile", "true")
_NO_REGIONS = ("fuse_tiles", "false")

_Result = tuple[_core.Run, Json, list[Json]]  # With the optimized document, and each graph's edits.

_has_warned = False


@contextlib.contextmanager
def _pausing_garbage_collection() -> Iterator[None]:
    """Our short-lived records would set off a sweep of PyTorch's heap, which doubles our time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Optimizer:
    """One stage of optimization: `pre_grad` or `post_grad`.

    Args:
        until: The stage to stop in, by default the same.
        weights: The names of placeholders that the caller does not supply.
        decompositions: Break up the new nodes that are among these.
        on_trace: Gets the artifacts of both stages after the last, if `TORCH_TRACE` is set.
    """

    def __init__(
        self,
        options: Options,
        stage: str,
        until: str | None = None,
        weights: Collection[str] = (),
        decompositions: Decompositions | None = None,
        on_trace: Callable[[dict[str, str]], None] | None = None,
    ) -> None:
        if options.settings["differentiate"]:
            raise ValueError("option 'training' is for captured programs; autograd does that here")
        if options.settings["pack_weights"]:
            raise ValueError("option 'pack_weights' would change the inputs; use optimize_module")
        self._options = options
        self._weights = weights
        self._stage = stage
        self._pairs = [*_defaults(options), *options.pairs, ("until", until or stage)]
        if stage == "post_grad":
            self._pairs.append(_NO_REGIONS)
        if not options.settings["provenance"]:  # New nodes take their metadata from their origins.
            self._pairs.append(("provenance", "true"))
        self._on_trace = on_trace
        self._decompositions = decompositions or {}
        self._is_wanted = stage == "pre_grad" or options.settings["until"] == "post_grad"
        self._seen: set[GraphModule] = set()

    @_pausing_garbage_collection()
    def optimize(
        self, module: GraphModule, state: ModeState, caller: Artifacts | None = None
    ) -> None:
        """For a subgraph, `caller` belongs to the graph that calls it."""
        if not self._is_wanted:
            return
        if self._optimize(module, state, caller, []):
            # The graph of another grad mode may have gone through, and both need the same masks.
            self._optimize(module, state, caller, [("passes", "batch_dropout")])

    def _optimize(
        self,
        module: GraphModule,
        state: ModeState,
        caller: Artifacts | None,
        overrides: list[tuple[str, str]],
    ) -> bool:
        """Returns whether the core batched dropouts, and the graph then refused its edits."""
        is_subgraph = caller is not None
        owes_masks = False
        with self._attempt(caller, module) as artifacts:
            tables = Tables(self._stage, {})
            is_loose = not is_guarded(self._stage, module)

            def may_alias(node: Node) -> bool:
                is_argument = node.op == "placeholder" and node.name not in self._weights
                return is_subgraph or (is_loose and is_argument)

            description = Description(tables, module, state, may_alias)
            self._optimize_subgraphs(description, artifacts)
            document = tables.document({"nodes": description.nodes})
            draws = Draws(module)
            if is_subgraph:  # Its caller may trace or differentiate it in a way of its own.
                overrides = [*overrides, _NO_REGIONS]
            if is_loose:
                self._allow_small_sizes(document)
            else:
                overrides = [*overrides, _UNDER_DYNAMO]
                if is_one_of_several_ranks() or draws.takes_any_size:
                    overrides.append(("batch_dropout.any_size", "true"))
            run, optimized, (edits,) = self._run([description], document, artifacts, overrides)
            owes_masks = run.batched_dropouts()
            if not is_loose:
                draws.record(owes_masks)
                guard_sizes(description.originals, run.size_bounds())
            editor = Editor(description, optimized, edits, self._decompositions)
            with artifacts.applying(run, {"graph": module.graph}) as values:
                if editor.changes_anything():
                    with editor.staging():
                        editor.stage()
                        results = editor.resolve(module.graph.output_node().args[0])
                    editor.commit(results)
                    values |= editor.values
                owes_masks = False
        return owes_masks

    @_pausing_garbage_collection()
    def optimize_pair(
        self,
        forward: GraphModule,
        backward: GraphModule,
        partitioning: Mapping[str, Any],
        *,
        takes_any_size: bool = False,
    ) -> None:
        """`partitioning` holds the keyword arguments that PyTorch gave the partitioner.

        PyTorch's own kernels take any size, whatever the new nodes' fake values ask about it.
        """
        if not self._is_wanted:
            return
        has_budget = self._options.has_memory_budget
        with self._attempt(None, forward, backward, must_succeed=has_budget) as artifacts:
            tables = Tables(self._stage, {})
            descriptions = [Description(tables, m, ModeState()) for m in (forward, backward)]
            for description in descriptions:
                self._optimize_subgraphs(description, artifacts)
            overrides = [_UNDER_DYNAMO]
            if has_budget:
                overrides += must_save_options(forward)
                # The plan may save weights that PyTorch did not.
                for position in partitioning.get("static_lifetime_input_indices") or ():
                    descriptions[0].nodes[position]["role"] = "parameter"
            saved = SavedValues(descriptions[0], descriptions[1], partitioning["num_fwd_outputs"])
            document = tables.document(saved.describe())
            run, optimized, edits = self._plan(descriptions, document, artifacts, overrides)
            note_plan(self._options, run)
            graphs = {"forward": forward.graph, "backward": backward.graph}
            editors = [
                Editor(descriptions[i], optimized[part], edits[i], self._decompositions)
                for i, part in enumerate(graphs)
            ]
            unguarded = tables.types.shape_env if takes_any_size else None
            with artifacts.applying(run, graphs), withholding_guards(unguarded):
                if any(editor.changes_anything() for editor in editors):
                    saved.apply(editors[0], editors[1], optimized["saved"])

    def _plan(
        self,
        descriptions: Sequence[Description],
        document: Json,
        artifacts: Artifacts,
        overrides: Sequence[tuple[str, str]],
    ) -> _Result:
        """Takes the first of the planned sizes at which the budget can be met."""
        options = self._options
        *hopes, last = options.planned_sizes or [{}]

        def run_at(sizes: Mapping[str, int]) -> _Result:
            for symbol, facts in document.get("symbols", {}).items():
                if size := sizes.get(symbol):
                    facts["example"] = min(size, facts.get("max", size))
            # A budget is each rank's own, so its plan goes by that rank's sizes.
            result = self._run(
                descriptions, document, artifacts, overrides, uses_sizes=options.has_memory_budget
            )
            if bounds := {symbol: sizes[symbol] for symbol in options.guarded_symbols}:
                guard_planned_sizes(descriptions[0].module, bounds)
            return result

        for sizes in hopes:
            with contextlib.suppress(ValueError):
                return run_at(sizes)
        return run_at(last)

    def _optimize_subgraphs(self, description: Description, artifacts: Artifacts) -> None:
        for subgraph, state in description.subgraphs:
            if subgraph not in self._seen:
                self._seen.add(subgraph)
                self.optimize(subgraph, state, artifacts)

    def _allow_small_sizes(self, document: Json) -> None:
        """Export traces as if sizes were at least 2, and then lets a program run at 0 and 1."""
        for facts in document.get("symbols", {}).values():
            if facts.get("min") == 2:
                facts["min"] = 0

    def _run(
        self,
        descriptions: Sequence[Description],
        document: Json,
        artifacts: Artifacts,
        overrides: Sequence[tuple[str, str]],
        *,
        uses_sizes: bool = False,
    ) -> _Result:
        # Each rank sees other sizes, and all must decide alike.
        if is_one_of_several_ranks() and not uses_sizes:
            for facts in document.get("symbols", {}).values():
                facts.pop("example", None)
        pairs = [*self._pairs, *overrides, *self._options.budget.pairs()]
        text, plugins = _dump(document), self._options.plugins
        try:
            parsed = plugins.read(text, is_traced=True)
            if unknown := parsed.unknown_calls():
                for description in descriptions:
                    description.declare(unknown)
                parsed = plugins.read(text := _dump(document), is_traced=True)
        finally:  # A graph that the core cannot read needs its reproducer too.
            artifacts.write_input(text, pairs, plugins.libraries)
        run = run_logged(parsed, pairs, plugins)
        self._options.budget.spend(run)
        return run, json.loads(run.graph(False)), json.loads(run.edits())

    @contextlib.contextmanager
    def _attempt(
        self, caller: Artifacts | None, *modules: GraphModule, must_succeed: bool = False
    ) -> Iterator[Artifacts]:
        root = self._options.artifacts
        is_last = self._stage == self._options.settings["until"]
        artifacts = (
            caller.of_subgraph() if caller else Artifacts.of_graph(root, self._stage, is_last)
        )
        try:
            yield artifacts
            if self._on_trace and is_last and not caller and is_tracing():
                self._on_trace(artifacts.files())
        except WouldGuardError as refusal:
            log.info("%s: left the graph as it was, since %s", self._stage, refusal)
        except Exception as error:
            artifacts.write_failure(modules)
            if self._options.strict or must_succeed or isinstance(error, ReplayError):
                raise
            _warn_once(error, artifacts)


def _dump(document: Json) -> str:
    return json.dumps(document, allow_nan=False, check_circular=False)


def _defaults(options: Options) -> list[tuple[str, str]]:
    """PyTorch has already chosen what to save, so only large tensors are worth further calls."""
    settings = options.settings
    size = str(settings["activation_quantization.size_in_mb"])
    if not settings["assume_fusion"]:
        return [(f"{name}.size_in_mb", size) for name in ("recompute_saved", "pack_masks")]
    # Generated code repeats a pointwise op at no call's cost, but is slow to pack bits.
    is_named = any("pack_masks" in word for pair in options.pairs for word in pair)
    is_short = settings["activation_quantization"] or options.has_memory_budget
    if is_named or is_short or settings["profit"] == "always":
        return [("pack_masks.size_in_mb", size)]
    return [("pack_masks", "false")]


def is_one_of_several_ranks() -> bool:
    distributed = torch.distributed
    is_running = distributed.is_available() and distributed.is_initialized()
    return is_running and distributed.get_world_size() > 1


def _warn_once(error: Exception, artifacts: Artifacts) -> None:
    global _has_warned
    log.debug("left a graph as it was", exc_info=error)
    advice = (
        f"A reproducer is in {artifacts.reproducer}"
        if artifacts.reproducer
        else "To save a reproducer, run again with GRAPHOPT_ARTIFACTS set to a folder"
    )
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            f"graphopt failed on a graph, and left it as it was: {type(error).__name__}: {error}\n"
            f"{advice}. Further failures go to the 'graphopt' logger, at level DEBUG.",
            RuntimeWarning,
            stacklevel=1,
        )
