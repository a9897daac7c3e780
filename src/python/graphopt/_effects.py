"""Works out what a call does to storage and to global state.

An ATen kernel or a custom op says so in its schema. Anything built from those is run once on fake
tensors, and does what the kernels that it reaches do. Names are never consulted: `relu(x, True)`
writes, and `dropout` may return its operand.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate, map_arg
from torch.types import py_sym_types

from graphopt._call_observer import CallObserver
from graphopt._example_values import example_value, leaves, picked_result
from graphopt._schemas import read_schema
from graphopt._targets import find_target, is_safe_method, target_name
from graphopt._torch import (
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    disable_current_modes,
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

_Sizes = tuple[int, ...]
_Layout = tuple[_Sizes, _Sizes, torch.dtype, torch.device]  # It begins with shape and strides.


class _UnsureError(Exception):
    """The call must stay a barrier."""


class _Effects(NamedTuple):
    """Operands are numbered in the order of the node's inputs."""

    writes: Sequence[int] = ()
    aliases: Sequence[int] = ()
    random: bool = False
    ordered: bool = False


def declare_effects(
    node: Node, autocast: torch.dtype | None, name_of: Callable[[Node], str] = str
) -> dict[str, list[str] | bool] | None:
    """The `effects` of a call. None makes it a barrier."""
    operands = node.all_input_nodes
    try:
        effects = _effects_of(node, operands, autocast)
    except _UnsureError:
        return None
    if effects is None:
        return None
    declared: dict[str, list[str] | bool] = {}
    if effects.writes:
        declared["writes"] = [name_of(operands[i]) for i in effects.writes]
    if effects.aliases:
        declared["aliases"] = [name_of(operands[i]) for i in effects.aliases]
    if effects.random:
        declared["random"] = True
    if effects.ordered:
        declared["ordered"] = True
    return declared


def _effects_of(node: Node, operands: list[Node], autocast: torch.dtype | None) -> _Effects | None:
    function = _pytorch_function(node)
    if function is None or function in _ACTS_UNSEEN:
        return None
    if picked_result(node):
        return _Effects(aliases=[0])
    if function in _PURE_UNSEEN or _is_scalar_arithmetic(operands, example_value(node)):
        return _Effects()
    numbers = {operand: i for i, operand in enumerate(operands)}
    if isinstance(function, OpOverload) and not read_schema(function).is_composite:

        def number(values: list[Any]) -> list[int]:
            return sorted({numbers[leaf] for leaf in leaves(values) if isinstance(leaf, Node)})

        return _by_schema(function, node.args, node.kwargs, number)

    layouts: list[_Layout] = []
    arguments = map_arg(
        (node.args, node.kwargs), lambda n: _describe_operand(numbers[n], example_value(n), layouts)
    )
    return _observe(_Signature(function, repr(arguments), tuple(layouts), autocast, arguments))


def _by_schema(
    op: OpOverload, args: Sequence[Any], kwargs: Any, number: Callable[[list[Any]], list[int]]
) -> _Effects:
    """`number` gives the operands whose storage some of the arguments may share."""
    schema = read_schema(op)
    if schema.is_opaque:
        raise _UnsureError
    given = schema.bind(args, kwargs)
    is_kernel = not schema.is_composite
    return _Effects(
        number(schema.written(given)),
        number([given[name] for name in schema.aliased]),
        is_kernel and schema.draws_random_numbers(given),
        is_kernel and (schema.is_ordered or get_effect(op) is not None),
    )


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


def _is_scalar_arithmetic(operands: list[Node], result: Any) -> bool:
    if isinstance(result, Tensor) or not operands:
        return False
    return all(isinstance(x, _SCALARS) for x in leaves([result, *map(example_value, operands)]))


@dataclass(slots=True)
class _TensorOperand:
    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


def _describe_operand(number: int, value: Any, layouts: list[_Layout]) -> Any:
    """Symbols become their examples, so that observing adds no guard to the user's graph."""
    if isinstance(value, Tensor) and is_dense(value):
        shape: _Sizes = value.shape
        strides = value.stride()
        if value._has_symbolic_sizes_strides:
            shape, strides = tuple(map(_example, shape)), tuple(map(_example, strides))
        layouts.append((shape, strides, value.dtype, value.device))
        return _TensorOperand(number)
    if isinstance(value, tuple | list):
        items = [_describe_operand(number, item, layouts) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return _example(value)


def _example(scalar: Any) -> Any:
    if isinstance(scalar, int | float):
        return scalar
    if isinstance(scalar, py_sym_types) and scalar.node.hint is not None:
        return scalar.node.hint
    raise _UnsureError


@dataclass(slots=True, unsafe_hash=True)
class _Signature:
    """What siblings share."""

    function: Any
    text: str  # Of the arguments. It tells 1 from 1.0 and True, and needs nothing to be hashable.
    layouts: tuple[_Layout, ...]  # One for each tensor among them, in order.
    autocast: torch.dtype | None
    arguments: Any = field(compare=False)


@functools.lru_cache(maxsize=4096)
def _observe(call: _Signature) -> _Effects | None:
    operands: list[Tensor] = []
    storages: dict[int, set[int]] = {}

    def make_fake(leaf: Any) -> Any:
        if not isinstance(leaf, _TensorOperand):
            return leaf
        shape, strides, dtype, device = call.layouts[len(operands)]
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        operands.append(FakeTensor(mode, meta, device))
        storages[id(operands[-1])] = {leaf.number}
        return operands[-1]

    # Without autograd, composites such as `reshape` reach the recorder whole. Their schemas say
    # that they may alias, even where these strides force a copy.
    with _quiet_fake_mode() as mode, torch.inference_mode():
        with disable_current_modes():  # Making them through the fake mode is much slower.
            args, kwargs = map_aggregate(call.arguments, make_fake)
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
def _quiet_fake_mode() -> Iterator[FakeTensorMode]:
    """Fake tensors log a traceback for each failure, and here a failure is only an answer."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
            mode.cache_enabled = False  # `_observe` has its own, and filling this one is slow.
            yield mode
    finally:
        log.disabled = was_disabled


class _Recorder(CallObserver):
    """Adds up the effects of ops, following which operands' storage each value may share."""

    def __init__(self, storages: dict[int, set[int]]) -> None:
        super().__init__()
        self._storages = storages  # By the id of a tensor.
        self._results: list[Any] = []  # Kept alive, so that no id is used twice.
        self._writes: set[int] = set()
        self._random = self._ordered = False

    def observe(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        is_composite = read_schema(op).is_composite
        result = self.look_inside(op, args, kwargs) if is_composite else op(*args, **kwargs)
        effects = _by_schema(op, args, kwargs, self._shared_by)
        for leaf in leaves(result):
            if isinstance(leaf, Tensor):
                self._storages.setdefault(id(leaf), set()).update(effects.aliases)
        self._results.append(result)
        self._writes.update(effects.writes)
        self._random |= effects.random
        self._ordered |= effects.ordered
        return result

    def explains(self, result: Any) -> bool:
        """False if the call got its result, or did its work, out of the recorder's sight."""
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        return bool(tensors or self._results) and all(id(t) in self._storages for t in tensors)

    def effects(self, result: Any) -> _Effects:
        return _Effects(sorted(self._writes), self._shared_by(result), self._random, self._ordered)

    def _shared_by(self, values: Any) -> list[int]:
        return sorted({i for leaf in leaves(values) for i in self._storages.get(id(leaf), ())})
