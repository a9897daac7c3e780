"""Works out what a call does to storage and to global state.

An ATen kernel or a custom op says so in its schema. Anything built from those is run once on fake
tensors, and does what the kernels that it reaches do. Names are never consulted: `relu(x, True)`
writes, and `dropout` may return its operand.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.types import py_sym_types

from graphopt._example_values import example_value, leaves, picked_result
from graphopt._schemas import read_schema
from graphopt._targets import find_target, is_safe_method, target_name
from graphopt._torch import (
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    get_effect,
)
from graphopt._types import is_dense

aten = torch.ops.aten

# They reach no kernel and return their operand, yet they act on it.
_ACTS_UNSEEN = {Tensor.requires_grad_, Tensor.detach_, Tensor.share_memory_, torch.detach_}

# They are pure, but do their work outside the dispatcher.
_PURE_UNSEEN = {
    *(Tensor.size, Tensor.stride, Tensor.numel, Tensor.dim, torch.numel, torch.tensor),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default),
}

_SCALARS = (int, float, *py_sym_types)


class _UnsureError(Exception):
    """The call must stay a barrier."""


@dataclass(frozen=True)
class _Effects:
    """Operands are numbered in the order of the node's inputs."""

    writes: frozenset[int] = frozenset()
    aliases: frozenset[int] = frozenset()
    random: bool = False
    ordered: bool = False


def declare_effects(
    node: Node, autocast: torch.dtype | None
) -> dict[str, list[Node] | bool] | None:
    """The `effects` of a call, with nodes in place of names. None makes it a barrier."""
    try:
        effects = _effects_of(node, autocast)
    except _UnsureError:
        return None
    if effects is None:
        return None
    operands = node.all_input_nodes
    declared: dict[str, list[Node] | bool] = {
        "writes": [operands[i] for i in sorted(effects.writes)],
        "aliases": [operands[i] for i in sorted(effects.aliases)],
        "random": effects.random,
        "ordered": effects.ordered,
    }
    return {key: value for key, value in declared.items() if value}


def _effects_of(node: Node, autocast: torch.dtype | None) -> _Effects | None:
    function = _pytorch_function(node)
    if function is None or function in _ACTS_UNSEEN:
        return None
    if picked_result(node):
        return _Effects(aliases=frozenset({0}))
    numbers = {operand: i for i, operand in enumerate(node.all_input_nodes)}
    values = list(map(example_value, numbers))
    if function in _PURE_UNSEEN or _is_scalar_arithmetic(values, example_value(node)):
        return _Effects()

    if isinstance(function, OpOverload) and not read_schema(function).is_composite:
        recorder = _Recorder({id(operand): frozenset({i}) for operand, i in numbers.items()})
        recorder.record(function, node.args, node.kwargs, node)
        return recorder.effects(node)

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return _describe_operand(numbers[leaf], values[numbers[leaf]])
        return leaf

    args, kwargs = map_aggregate((node.args, node.kwargs), describe)
    return _observe(_Call(function, args, kwargs, autocast))


def _pytorch_function(node: Node) -> Any | None:
    """None for anything else, since arbitrary Python can act without reaching a kernel."""
    if node.op == "call_method":
        receiver = node.args[0]
        on_tensor = isinstance(receiver, Node) and isinstance(example_value(receiver), Tensor)
        name = str(node.target)
        return find_target(f"torch.Tensor.{name}") if on_tensor and is_safe_method(name) else None
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return None
    return node.target if target_name(node.target) else None


def _is_scalar_arithmetic(operands: list[Any], result: Any) -> bool:
    if isinstance(result, Tensor) or not operands:
        return False
    return all(isinstance(x, _SCALARS) for x in leaves([result, operands]))


@dataclass(slots=True)
class _TensorOperand:
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _describe_operand(number: int, value: Any) -> Any:
    """Symbols become their examples, so that observing adds no guard to the user's graph."""
    if isinstance(value, Tensor) and is_dense(value):
        shape, strides = tuple(value.shape), value.stride()
        if value._has_symbolic_sizes_strides:
            shape, strides = tuple(map(_example, shape)), tuple(map(_example, strides))
        return _TensorOperand(number, shape, strides, value.dtype, value.device)
    if isinstance(value, tuple | list):
        items = [_describe_operand(number, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _example(value)


def _example(scalar: Any) -> Any:
    if isinstance(scalar, int | float):
        return scalar
    if isinstance(scalar, py_sym_types) and scalar.node.hint is not None:
        return scalar.node.hint
    raise _UnsureError


class _Call:
    """A cache key. Its text tells 1 from 1.0 and True, and needs nothing to be hashable."""

    def __init__(self, function: Any, args: Any, kwargs: Any, autocast: torch.dtype | None) -> None:
        self.function, self.args, self.kwargs, self.autocast = function, args, kwargs, autocast
        self._key = (function, repr((args, kwargs)), autocast)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key


@functools.lru_cache(maxsize=4096)
def _observe(call: _Call) -> _Effects | None:
    operands: list[Tensor] = []
    storages: dict[int, frozenset[int]] = {}

    def make_fake(leaf: Any) -> Any:
        if not isinstance(leaf, _TensorOperand):
            return leaf
        fake = torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device=leaf.device)
        operands.append(fake)
        storages[id(fake)] = frozenset({leaf.number})
        return fake

    # Without autograd, composites such as `reshape` reach the recorder whole. Their schemas say
    # that they may alias, even where these strides force a copy.
    with _quiet_fake_mode(), torch.inference_mode():
        args, kwargs = map_aggregate((call.args, call.kwargs), make_fake)
        layouts = [(t.shape, t.stride()) for t in operands]
        device = operands[0].device.type if operands and call.autocast else "cpu"
        recorder = _Recorder(storages)
        try:
            with torch.autocast(device, call.autocast, call.autocast is not None), recorder:
                result = call.function(*args, **kwargs)
        except Exception:  # Whatever cannot run on fake tensors stays a barrier.
            return None
        if layouts != [(t.shape, t.stride()) for t in operands]:
            return None
        return recorder.effects(result) if recorder.explains(result) else None


@contextlib.contextmanager
def _quiet_fake_mode() -> Iterator[None]:
    """Fake tensors log a traceback for each failure, and here a failure is only an answer."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
            mode.cache_enabled = False  # `_observe` has its own, and filling this one is slow.
            yield
    finally:
        log.disabled = was_disabled


class _Recorder(TorchDispatchMode):
    """Adds up the effects of ops, following which operands' storage each value may share."""

    def __init__(self, storages: dict[int, frozenset[int]]) -> None:
        super().__init__()
        self._storages = storages  # By the id of a tensor, or of the node that stands for it.
        self._results: list[Any] = []  # Kept alive, so that no id is used twice.
        self._writes: frozenset[int] = frozenset()
        self._random = self._ordered = False

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Fake tensors dispatch even `.device`.
            return func(*args, **kwargs)
        if read_schema(func).is_composite:
            with self:
                result = func.decompose(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.record(func, args, kwargs, result)
        return result

    def record(self, op: OpOverload, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        schema = read_schema(op)
        if schema.is_opaque:
            raise _UnsureError
        given = schema.bind(args, kwargs)
        self._writes |= self._shared_by(schema.written(given))
        aliases = self._shared_by([given[name] for name in schema.aliased])
        for leaf in leaves(result):
            if isinstance(leaf, Tensor | Node):
                self._storages[id(leaf)] = self._shared_by(leaf) | aliases
        self._results.append(result)

        if not schema.is_composite:
            self._random |= schema.draws_random_numbers(given)
            self._ordered |= schema.is_ordered or get_effect(op) is not None

    def explains(self, result: Any) -> bool:
        """False if the call got its result, or did its work, out of the recorder's sight."""
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        return bool(tensors or self._results) and all(id(t) in self._storages for t in tensors)

    def effects(self, result: Any) -> _Effects:
        return _Effects(self._writes, self._shared_by(result), self._random, self._ordered)

    def _shared_by(self, values: Any) -> frozenset[int]:
        shared = (self._storages.get(id(leaf), ()) for leaf in leaves(values))
        return frozenset().union(*shared)
