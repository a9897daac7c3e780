"""Finds or makes the graph for each call, and runs the model's own code where there is none."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.nn import Module

from graphopt._graph_breaks import check_sum
from graphopt._module.capture import DYNAMO_LOCK, Call, Capture, as_reason, run_eagerly, tensors_of
from graphopt._module.exporters import run_for_exporter
from graphopt._module.graph import Graph
from graphopt._module.model_tree import Parameters
from graphopt._module.packing.layout import Layout
from graphopt._module.planned_graph import PlannedGraph, needs_plan
from graphopt._options import BudgetError, Options
from graphopt._torch import (
    CompiledModule,
    DeviceContext,
    are_functorch_transforms_active,
    current_graph_task_id,
    get_current_function_mode_stack,
    get_tracing_state,
    has_any_global_hook,
    len_torch_dispatch_stack,
    len_torch_function_stack,
)

# After this many sizes, a kind of call gets symbolic graphs. After this many failures, none.
_STATIC_SIZES = 4
# A symbolic graph serves inputs up to this much larger or smaller than those it was priced for.
_SIZE_RANGE = 4
_MAX_GRAPHS = 32
# Tracing must pay, or something that changes with every step would be traced for ever. After the
# first traces, each further one takes this many calls of graphs, or 16 times as many eager ones.
_FREE_TRACES, _CALLS_PER_TRACE = 24, 256
_TRACED_TOO_OFTEN = (
    "it has been traced too often; an argument or attribute that changes from call to call needs "
    "a new graph each time, unless it is a tensor"
)


@dataclass(eq=False)
class _Entry:
    check: Callable[[Call], Parameters | None]
    run: Callable[..., Any]
    graph: Graph | PlannedGraph
    title: str
    size: int | None  # For a symbolic graph, the elements of the arguments that it was priced for.
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    last_call: float = 0

    def match(self, call: Call) -> "_Match | None":
        if (parameters := self.check(call)) is None:
            return None
        return (
            (self, parameters)
            if self.size is None or self._serves(self.size, _size(call))
            else None
        )

    def _serves(self, own: int, size: int) -> bool:
        """A memory plan holds up to its own size."""
        largest = own if isinstance(self.graph, PlannedGraph) else _SIZE_RANGE * own
        return own / _SIZE_RANGE <= size <= largest


_Match = tuple[_Entry, Parameters]


class Runner:
    def __init__(self, options: Options, layout: Layout | None) -> None:
        self.options, self.layout = options, layout
        self.entries: list[_Entry] = []
        self.reasons: list[str] = []
        self._sizes: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
        self._failures: dict[Hashable, set[Hashable]] = collections.defaultdict(set)
        self._last: _Entry | None = None
        self._traces, self._calls = 0, 0.0
        self._largest_planned = 0

    def __call__(
        self, model: Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        call = {"model": model, "forward": forward, "args": args, "kwargs": kwargs}
        if torch.compiler.is_dynamo_compiling():
            pass
        elif torch.compiler.is_compiling() or get_tracing_state():
            return run_for_exporter(call, self.options, self._give_reason)
        elif not _is_intercepted() and (match := self._find(call) or self.prepare(call)):
            entry, parameters = match
            return entry.run(model, forward, args, kwargs, parameters)
        else:
            self._check_no_masks_are_replayed()
            if self.options.has_memory_budget and not self.options.is_part_of_step:
                return self._run_parts(call)
        return run_eagerly(model, forward, args, kwargs)

    def _run_parts(self, call: Call) -> Any:
        results = run_eagerly(call["model"], call["forward"], call["args"], call["kwargs"])
        if torch.is_grad_enabled() and _size(call) > self._largest_planned:
            check_sum(results)
            self._largest_planned = _size(call)
        return results

    def prepare(self, call: Call) -> _Match | None:
        """Traces a call that has no graph, unless its like has failed before."""
        tensors = tensors_of(call)
        sizes = tuple(tensor.shape for tensor in tensors if not tensor.is_nested)
        kind = torch.is_grad_enabled(), *((tensor.dtype, tensor.ndim) for tensor in tensors)
        failures = self._failures[kind, _outline(call["model"])]
        if sizes in failures or len(failures) >= _STATIC_SIZES:
            return None
        if self._traces >= _FREE_TRACES + self._calls // _CALLS_PER_TRACE:
            self._calls += 1 / 16
            self._give_reason(call["model"], ValueError(_TRACED_TOO_OFTEN))
            _optimize_children(call["model"], self)
            return None
        with DYNAMO_LOCK:
            try:
                return self._find(call) or self._compile(call, self._sizes[kind], sizes)
            except ValueError as error:
                self._give_reason(call["model"], error)
                failures.add(sizes)
        _optimize_children(call["model"], self)
        return None

    def _find(self, call: Call) -> _Match | None:
        """Of symbolic graphs the oldest wins, since checkpointing needs the same one twice."""
        last = self._last
        match = last.match(call) if last is not None and last.size is None else None
        match = match or next(filter(None, (each.match(call) for each in self.entries)), None)
        last = self._last = match[0] if match else None
        if last is not None:
            self._calls += 1
            last.last_call = self._calls
        return match

    def _compile(self, call: Call, known_sizes: set[Hashable], sizes: Hashable) -> _Match:
        self._traces += 1
        match = None
        if len(known_sizes) < _STATIC_SIZES:
            known_sizes.add(sizes)
        elif sizes not in known_sizes:
            with contextlib.suppress(ValueError):
                match = self._make_entry(call, dynamic=True)
        entry, parameters = match or self._make_entry(call, dynamic=False)
        entry.last_call = self._calls
        is_full = len(self.entries) >= _MAX_GRAPHS
        stalest = min(self.entries, key=lambda each: each.last_call) if is_full else None
        self.entries = [*(each for each in self.entries if each is not stalest), entry]
        return entry, parameters

    def _make_entry(self, call: Call, *, dynamic: bool) -> _Match:
        capture = Capture(call, dynamic=dynamic)
        with as_reason():
            graph = (
                self._plan(capture, call)
                if needs_plan(capture.traced, self.options)
                else Graph(capture.traced, call["model"], self.options, self.layout)
            )
            check = capture.build_guards()
        size = _size(call) if dynamic else None
        run = capture.around(graph.as_function() if isinstance(graph, Graph) else graph)
        entry = _Entry(check, run, graph, _title(call, dynamic), size)
        return entry, capture.tree.parameters

    def _plan(self, capture: Capture, call: Call) -> PlannedGraph:
        is_smaller = _size(call) < self._largest_planned
        options = self.options.after_larger_batch() if is_smaller else self.options
        graph = PlannedGraph(capture.traced, call["model"], options)
        self._largest_planned = max(self._largest_planned, _size(call))
        return graph

    def _check_no_masks_are_replayed(self) -> None:
        is_in_backward = current_graph_task_id() != -1
        if is_in_backward and any(
            e.graph.batches_dropouts and not e.has_grad for e in self.entries
        ):
            raise RuntimeError(
                "checkpointing would repeat this call eagerly, with other dropout masks than its "
                f"forward drew; set the option batch_dropout to False. Reasons: {self.reasons}"
            )

    def _give_reason(self, model: Module, error: ValueError) -> None:
        if self.options.strict or isinstance(error, BudgetError):
            raise error
        if (reason := str(error)) not in self.reasons:
            self.reasons.append(reason)
            message = f"graphopt cannot capture this call of {type(model).__name__}, so it runs "
            message += "eagerly, around optimized submodules"
            if self.options.has_memory_budget:
                message += ", and may exceed its memory_budget"
            warnings.warn(f"{message}: {reason}", stacklevel=1)


class Part:
    """Optimizes a submodule's calls. It takes the place that `Module.compile` uses, so the
    submodule keeps its class, and copies and pickles leave it out."""

    def __init__(self, module: Module, runner: Runner) -> None:
        self.runner, self._module = runner, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.runner(self._module, Module._call_impl, args, kwargs)


def part_of(module: Module) -> Part | None:
    part = module._compiled_call_impl
    return part if isinstance(part, Part) else None


def _optimize_children(parent: Module, runner: Runner) -> None:
    for child in parent.children():
        is_layer = type(child).__module__.startswith("torch.") and not any(child.children())
        is_compiled = isinstance(child, torch.jit.ScriptModule | CompiledModule)
        if is_layer or is_compiled or hasattr(child, "_graphopt_runner"):
            continue
        if type(child).forward is Module.forward:  # A container.
            _optimize_children(child, runner)
        elif child._compiled_call_impl is None:
            options = runner.options.as_part_of_step()
            child._compiled_call_impl = Part(child, Runner(options, runner.layout))


def _is_intercepted() -> bool:
    """Whether something watches or transforms each op or module, and should see the model's own."""
    if has_any_global_hook():
        return True
    if len_torch_dispatch_stack() or are_functorch_transforms_active():
        return True
    return bool(len_torch_function_stack()) and not all(
        isinstance(mode, DeviceContext) for mode in get_current_function_mode_stack()
    )


def _outline(model: Module) -> tuple[object, ...]:
    """A failed trace leaves no guards, so it is tried again when this changes."""
    outline: list[object] = []
    modules, seen = [model], {id(model), id(None)}
    for each in modules:  # It runs on each eager call, and `modules()` takes five times as long.
        outline += type(each), each.training, len(each._forward_hooks) + len(each._backward_hooks)
        for child in each._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(cast(Module, child))
    return tuple(outline)


def _size(call: Call) -> int:
    return sum(tensor.numel() for tensor in tensors_of(call))


def _title(call: Call, dynamic: bool) -> str:
    shapes = [str(list(tensor.shape)) for tensor in tensors_of(call) if not tensor.is_nested]
    shown = ", ".join(shapes[:3] + ["..."] * (len(shapes) > 3)) + " and sizes near that" * dynamic
    mode = "with gradients" if torch.is_grad_enabled() else "without gradients"
    return f"for {shown or 'no tensors'}, {mode}"
