"""The names of call targets, in both directions.

A file is data. Its names are looked up in tables of objects that are already loaded, and the tables
hold nothing that opens a file, imports a module or evaluates text.
"""

import functools
import math
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.attention
from torch.nn.attention import SDPBackend

from graphopt._torch import (
    HigherOrderOperator,
    OpNamespace,
    OpOverload,
    OpOverloadPacket,
    VariableFunctions,
    backend_from_string,
    bindings,
    higher_order_ops,
)

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()
_OTHER_OPERATORS = "eq ne lt le gt ge neg pos abs invert getitem setitem".split()
_MATH = "ceil floor trunc sqrt pow log log2 exp sin cos tan tanh".split()

# Besides tensor functions, Dynamo leaves calls to these in its graphs.
_HELPERS = """
    torch.Size torch.sym_int torch.sym_float torch.sym_max torch.sym_min torch.sym_not torch.sym_ite
    torch.sym_sum torch._sym_sqrt torch._check torch._assert torch._C._log_api_usage_once
    torch._C._set_grad_enabled torch._C._autograd._get_data_attr torch.nn.attention._sdpa_kernel
    torch.nn.attention._backend_from_string torch.amp.autocast_mode._enter_autocast
    torch.amp.autocast_mode._exit_autocast
""".split()

_HIGHER_ORDER_OPS = """
    cond while_loop while_loop_stack_output map_impl scan associative_scan invoke_subgraph wrap
    wrap_with_autocast wrap_with_set_grad_enabled tag_activation_checkpoint autograd_function_apply
    auto_functionalized auto_functionalized_v2 run_and_save_rng_state run_with_rng_state
    with_effects
""".split()

_TENSOR_ATTRIBUTES = frozenset(
    "T mT H mH real imag data grad shape ndim dtype device layout requires_grad".split()
)

# These reach files or raw memory, or return objects that do.
_UNSAFE_NAMES = frozenset(
    """from_file save load_tensor storage storage_type untyped_storage numpy share_memory_
    _from_blob""".split()
)
_UNSAFE_NAMESPACES = frozenset({"prim", "debugprims"})


def target_name(target: Any) -> str | None:
    """The name that `find_target` resolves to `target`, or None if there is none."""
    if isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator):
        return _op_name(target)
    return _function_names().get(id(target))


@functools.cache
def _op_name(op: Any) -> str | None:
    if isinstance(op, HigherOrderOperator):
        name = f"torch.ops.higher_order.{op.name()}"
    else:
        name = str(op) if str(op).startswith("aten.") else f"torch.ops.{op}"
    return name if find_target(name) is op else None


def find_target(name: str) -> Any | None:
    """The op or function that a file may call by this name, or None."""
    if name.startswith(("aten.", "torch.ops.")):
        return _find_op(*name.removeprefix("torch.ops.").split("."))
    return _functions().get(name)


def is_safe_method(name: str) -> bool:
    public = not name.startswith("_") and name not in _UNSAFE_NAMES
    return (public or name in _operator_methods()) and callable(getattr(torch.Tensor, name, None))


def reads_by_name(function: Any) -> bool:
    """Such a function could reach any Python object, so a file may only give it fixed names."""
    return function is getattr or function is backend_from_string


def check_name_read(function: Any, args: Sequence[Any]) -> None:
    if function is getattr:
        count, names, what = 2, _TENSOR_ATTRIBUTES, "a tensor's attributes"
    else:
        count, names, what = 1, frozenset(SDPBackend.__members__), "an attention backend"
    if len(args) != count or not isinstance(args[-1], str) or args[-1] not in names:
        raise ValueError(f"{function.__name__} may only read {what}, not {args[count - 1 :]!r}")


def _find_op(namespace: str, name: str = "", *overload: str) -> Any | None:
    if namespace == "higher_order":
        allowed = name in _HIGHER_ORDER_OPS and not overload
        return higher_order_ops.get(name) if allowed else None
    if namespace in _UNSAFE_NAMESPACES or name in _UNSAFE_NAMES or len(overload) > 1:
        return None
    if not all(part.isidentifier() for part in (namespace, name, *overload)):
        return None
    ops = getattr(torch.ops, namespace, None)
    packet = getattr(ops, name, None) if isinstance(ops, OpNamespace) else None
    if not isinstance(packet, OpOverloadPacket):
        return None
    if not overload:
        return packet
    return getattr(packet, overload[0]) if overload[0] in packet.overloads() else None


@functools.cache
def _operator_methods() -> frozenset[str]:
    arithmetic = [side + name for name in _ARITHMETIC for side in ("", "i", "r")]
    return frozenset(f"__{name}__" for name in arithmetic + _OTHER_OPERATORS)


@functools.cache
def _functions() -> dict[str, Any]:
    return {
        name: function
        for name, function in _list_functions()
        if name.rpartition(".")[2] not in _UNSAFE_NAMES
    }


@functools.cache
def _function_names() -> dict[int, str]:
    """By id, since a target need not be hashable. A function's first name is its usual one."""
    return {id(function): name for name, function in reversed(_functions().items())}


def _list_functions() -> Iterator[tuple[str, Any]]:
    in_place = ["i" + name for name in _ARITHMETIC]
    for name in [*_ARITHMETIC, *in_place, *_OTHER_OPERATORS, "not"]:
        spelling = name + "_" if name in ("and", "or", "not") else name
        yield f"operator.{spelling}", getattr(operator, spelling)
    for name in _MATH:
        yield f"math.{name}", getattr(math, name)
    for builtin in (getattr, abs, round, min, max, int, float, bool):
        yield f"builtins.{builtin.__name__}", builtin
    for name in _HELPERS:
        yield name, operator.attrgetter(name.removeprefix("torch."))(torch)

    native = [name for name in dir(VariableFunctions) if not name.startswith("__")]
    for name in (*native, *torch.functional.__all__):
        if name in vars(torch):
            yield f"torch.{name}", vars(torch)[name]
    for module in (torch.nn.functional, torch.linalg, torch.fft, torch.special, torch.nn.init):
        yield from _public_functions(module)
    for name in ("_nn", "_linalg", "_fft", "_special"):
        yield from _public_functions(getattr(bindings, name))
    for name in native:
        yield f"torch._VF.{name}", getattr(VariableFunctions, name)
    for name in filter(is_safe_method, dir(torch.Tensor)):
        yield f"torch.Tensor.{name}", getattr(torch.Tensor, name)


def _public_functions(module: types.ModuleType) -> Iterator[tuple[str, Any]]:
    """Leaves out the Python helpers that the module merely imports."""
    for name, value in vars(module).items():
        defined_here = isinstance(value, types.FunctionType) and value.__module__ == module.__name__
        native = isinstance(value, types.BuiltinFunctionType)
        if (defined_here or native) and not name.startswith("_"):
            yield f"{module.__name__}.{name}", value
