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
from torch._higher_order_ops.effects import _get_effect
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import FakeTensorMode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.types import py_sym_types
from torch.utils._python_dispatch import TorchDispatchMode

from graphopt._example_values import example_value, leaves, picked_result
from graphopt._targets import find_target, is_safe_method, target_name
from graphopt._types import is_dense

aten = torch.ops.aten

# Their schemas omit that they update running statistics. The value names the switch, if any.
_HIDDEN_WRITES = {
    aten.batch_norm: "training",
    aten.native_batch_norm: "training",
    aten.cudnn_batch_norm: "training",
    aten.miopen_batch_norm: "training",
    aten._batch_norm_impl_index: "training",
    aten.instance_norm: "use_input_stats",
    aten.batch_norm_update_stats: "",
    aten.batch_norm_gather_stats: "",
    aten.batch_norm_gather_stats_with_counts: "",
}

# Their schemas omit that the results share the first argument's storage.
_HIDDEN_ALIASES = {
    aten._unsafe_view,
    aten.unsafe_chunk,
    aten.unsafe_split,
    aten.unsafe_split_with_sizes,
    torch.ops._c10d_functional.wait_tensor if torch.distributed.is_available() else None,
}

# They see where in its storage a tensor lies, which a rewrite may change.
_SEES_ADDRESSES = {
    aten.as_strided,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten._reshape_alias,
    aten.is_set_to,
    aten.storage_offset,
    aten.sym_storage_offset,
}

# They reach no kernel and return their operand, yet they act on it.
_ACTS_UNSEEN = {Tensor.requires_grad_, Tensor.detach_, Tensor.share_memory_, torch.detach_}

# They are pure, but do their work outside the dispatcher.
_PURE_UNSEEN = {
    *(Tensor.size, Tensor.stride, Tensor.numel, Tensor.dim, torch.numel, torch.tensor),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default),
}

_COLLECTIVE_NAMESPACES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}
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
    values = [example_value(operand) for operand in node.all_input_nodes]
    if function in _PURE_UNSEEN or _is_scalar_arithmetic(values, example_value(node)):
        return _Effects()

    numbers = {operand: i for i, operand in enumerate(node.all_input_nodes)}
    if isinstance(function, OpOverload) and not function._can_decompose():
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
    return bool(operands) and all(isinstance(x, _SCALARS) for x in leaves([result, operands]))


@dataclass(frozen=True)
class _TensorOperand:
    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def _describe_operand(number: int, value: Any) -> Any:
    """Symbols become their examples, so that observing adds no guard to the user's graph."""
    if isinstance(value, Tensor) and is_dense(value):
        shape, strides = (tuple(map(_example, sizes)) for sizes in (value.shape, value.stride()))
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
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True):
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
        if func._can_decompose():
            with self:
                result = func.decompose(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.record(func, args, kwargs, result)
        return result

    def record(self, op: OpOverload, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        schema, packet = op._schema, op.overloadpacket
        # The older collectives write to their operands, and their schemas don't say which.
        if torch.Tag.inplace_view in op.tags or packet in _SEES_ADDRESSES or op.namespace == "c10d":
            raise _UnsureError
        given = {argument.name: argument.default_value for argument in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | dict(kwargs)

        aliases = self._shared_by(args[0]) if packet in _HIDDEN_ALIASES else frozenset()
        returns_alias = any(returned.alias_info for returned in schema.returns)
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self._writes |= self._shared_by(given[argument.name])
            if argument.alias_info and returns_alias:
                aliases |= self._shared_by(given[argument.name])
        if packet in _HIDDEN_WRITES and given.get(_HIDDEN_WRITES[packet], True):
            self._writes |= self._shared_by([given["running_mean"], given["running_var"]])
        for leaf in leaves(result):
            if isinstance(leaf, Tensor | Node):
                self._storages[id(leaf)] = self._shared_by(leaf) | aliases
        self._results.append(result)

        if not op._can_decompose():
            self._random |= _draws_random_numbers(op, given)
            checks_only = not schema.returns and not schema.is_mutable
            collective = op.namespace in _COLLECTIVE_NAMESPACES
            self._ordered |= checks_only or collective or _get_effect(op) is not None

    def explains(self, result: Any) -> bool:
        """False if the call got its result, or did its work, out of the recorder's sight."""
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        return bool(tensors or self._results) and all(id(t) in self._storages for t in tensors)

    def effects(self, result: Any) -> _Effects:
        return _Effects(self._writes, self._shared_by(result), self._random, self._ordered)

    def _shared_by(self, values: Any) -> frozenset[int]:
        shared = (self._storages.get(id(leaf), ()) for leaf in leaves(values))
        return frozenset().union(*shared)


def _draws_random_numbers(op: OpOverload, given: dict[str, Any]) -> bool:
    # The attention kernels carry the tag even when their dropout is off.
    return torch.Tag.nondeterministic_seeded in op.tags and given.get("dropout_p") != 0
