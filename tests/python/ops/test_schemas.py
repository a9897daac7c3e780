"""Each ATen or prims entry of the op table has PyTorch's schema."""

import pytest
import torch
import torch._inductor.inductor_prims  # Defines the prims that Inductor's graphs call.

from graphopt import _core
from graphopt._targets import find_target

SCHEMAS = _core.op_schemas()

# PyTorch's schemas hold these defaults as the numbers of enumerators.
ENUMERATORS = {"contiguous_format": 0, "int64": 4}
# These may return a view of their first operand, which PyTorch's schemas do not admit.
HIDDEN_ALIASES = {"aten._unsafe_view.default", "aten.type_as.default"}
# PyTorch passes None for these, which its schemas do not admit either.
HIDDEN_OPTIONALS = {"attn_bias", "cum_seq_q", "cum_seq_k"}


def describe(argument):
    is_optional = isinstance(argument.type, torch.OptionalType)
    kind = argument.type.getElementType() if is_optional else argument.type
    fields = {
        "name": argument.name,
        "is_list": isinstance(kind, torch.ListType),
        "is_optional": is_optional or argument.name in HIDDEN_OPTIONALS,
        "is_keyword_only": argument.kwarg_only,
        "is_aliased": argument.alias_info is not None,
        "is_written": argument.is_write,
    }
    return fields | ({"default": argument.default_value} if argument.has_default_value() else {})


@pytest.mark.parametrize("target", [t for t in SCHEMAS if t.startswith(("aten.", "prims."))])
def test_schema(target):
    parameters = SCHEMAS[target]["parameters"]
    schema = find_target(f"torch.ops.{target}")._schema
    for parameter in parameters:
        if isinstance(default := parameter.get("default"), str):
            parameter["default"] = ENUMERATORS.get(default, default)
    expected = [describe(argument) for argument in schema.arguments]
    if target in HIDDEN_ALIASES:
        expected[0]["is_aliased"] = True
    assert parameters == expected
    results = [result.type for result in schema.returns]
    returns_tuple = SCHEMAS[target]["returns_tuple"]
    assert returns_tuple == (len(results) > 1 or any(t.kind() == "ListType" for t in results))
