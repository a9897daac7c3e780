"""What an op's schema and tags say that it does, and what some schemas leave out."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graphopt._torch import OpOverload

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

_COLLECTIVE_NAMESPACES = {"_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}

Arguments = Mapping[str, Any]


class Schema:
    def __init__(self, op: OpOverload) -> None:
        schema, packet = op._schema, op.overloadpacket
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        marks = {a.name: a.alias_info for a in schema.arguments if a.alias_info}
        self._written = [name for name, mark in marks.items() if mark.is_write]
        self._statistics_switch = _HIDDEN_WRITES.get(packet)
        self._is_seeded = torch.Tag.nondeterministic_seeded in op.tags

        self.aliased = list(marks) if any(result.alias_info for result in schema.returns) else []
        if packet in _HIDDEN_ALIASES:
            self.aliased.append(schema.arguments[0].name)
        self.is_composite = op._can_decompose()
        checks_only = not schema.returns and not schema.is_mutable
        self.is_ordered = checks_only or op.namespace in _COLLECTIVE_NAMESPACES
        # The older collectives write to their operands, and their schemas don't say which.
        self.is_opaque = (
            torch.Tag.inplace_view in op.tags or packet in _SEES_ADDRESSES or op.namespace == "c10d"
        )

    def bind(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        return self._defaults | dict(zip(self._defaults, args, strict=False)) | dict(kwargs)

    def written(self, given: Arguments) -> list[Any]:
        names = self._written
        if self._statistics_switch is not None and given.get(self._statistics_switch, True):
            names = [*names, "running_mean", "running_var"]
        return [given[name] for name in names]

    def draws_random_numbers(self, given: Arguments) -> bool:
        # The attention kernels carry the tag even when their dropout is off.
        return self._is_seeded and given.get("dropout_p") != 0


read_schema = functools.cache(Schema)
