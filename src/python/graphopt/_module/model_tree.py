"""Takes over the guards that Dynamo puts on a model's submodules and parameters.

Dynamo's take a microsecond for each submodule, and its bytecode then walks the model again to
fetch the parameters. In a model made of small layers that is most of a call. One loop in C++ does
both. Any guard that is not understood here stays with Dynamo.
"""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch.nn import Module, Parameter

from graphopt._core import Access, Test, TreeGuard
from graphopt._torch import GraphArg, TensorGuards, sources

Parameters = tuple[Parameter, ...]

_SCALARS = (type(None), bool, int, float, str)
_DICTS = (dict, collections.OrderedDict)
_SEQUENCES = (list, tuple)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_ATTRIBUTES = (sources.AttrSource, sources.UnspecializedParamBufferSource)


@dataclass(eq=False)
class _Part:
    """An object that the model holds, and what must stay true of it besides its type."""

    value: Any
    position: int
    parent: int
    access: Access
    key: Any
    has_fixed_length: bool = False
    test: Test = Test.NONE
    expected: Any = None
    place: int | None = None  # Among `parameters`.

    def row(self) -> tuple[Any, ...]:
        kind = type(self.value)
        # A parameter's type is checked with its shape.
        is_rigid = kind in _DICTS + _SCALARS or self.place is not None
        is_settled = is_rigid and self.access in (Access.KEY, Access.NO_KEY)
        length = len(self.value) if self.has_fixed_length else -1
        tests = self.access, self.test, is_settled, self.parent, length
        return *tests, self.key, kind, self.expected


class ModelTree:
    """Serves one trace of a function whose arguments include `model` and `parameters`."""

    def __init__(self, model: Module) -> None:
        self._root = _Part(model, 0, 0, Access.ROOT, None)
        self._parts: dict[tuple[int, Access, Any] | None, _Part] = {None: self._root}
        self._placed: list[_Part] = []

    @property
    def parameters(self) -> Parameters:
        return tuple(part.value for part in self._placed)

    @property
    def types(self) -> set[type]:
        return {type(part.value) for part in self._parts.values()}

    @contextlib.contextmanager
    def supplying_parameters(self, code: object) -> Iterator[None]:
        """Makes the bytecode that Dynamo writes for `code` take them from `parameters`."""
        reconstruct = GraphArg.reconstruct

        def load(argument: GraphArg, codegen: Any) -> None:
            part = self._find(argument.source) if codegen.tx.f_code is code else None
            if part is None or type(part.value) is not Parameter:
                return reconstruct(argument, codegen)
            return codegen(
                sources.GetItemSource(sources.LocalSource("parameters"), self._place(part))
            )

        with mock.patch.object(GraphArg, "reconstruct", load):
            yield

    def take_guards(self, output_graph: Any) -> Callable[[Module], Parameters | None]:
        """Returns a function that gives a model's `parameters`, or None if one of them fails."""
        guards = output_graph.guards
        taken = {guard for guard in guards if self._take(guard)}
        for source in output_graph.guard_on_key_order:
            if (part := self._find(source)) and type(part.value) is dict:
                self._fix_keys(part)
        self._forbid_shadows()
        # Each side checks that its own tensors differ, so a parameter must not be on both.
        on_tensors = [guard for guard in guards if guard.create_fn_name() == "TENSOR_MATCH"]
        if any(map(_may_be_on_a_parameter, set(on_tensors) - taken)):
            taken.difference_update(on_tensors)
        guards.inner -= taken

        rows = tuple(part.row() for part in self._parts.values())
        read = TreeGuard(rows, [part.position for part in self._placed]).read
        are_alike = TensorGuards(
            *self.parameters, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

        def check(model: Module) -> Parameters | None:
            found = read(model)
            return found if found is None or are_alike(*found) else None

        return check

    def _take(self, guard: Any) -> bool:
        if (part := self._find(guard.originating_source)) is None:
            return False
        kind = type(part.value)
        match guard.create_fn_name():
            case "TYPE_MATCH":
                pass
            case "TENSOR_MATCH" if kind is Parameter:
                self._place(part)
            case "EMPTY_NN_MODULE_HOOKS_DICT" | "SEQUENCE_LENGTH" if kind in _DICTS + _SEQUENCES:
                part.has_fixed_length = True
            case "DICT_KEYS_MATCH" if kind is dict:
                return self._fix_keys(part)
            case "NOT_PRESENT_IN_GENERIC_DICT" if isinstance(part.value, Module):
                self._add(self._vars(part), Access.NO_KEY, guard.create_fn.keywords["attr"], None)
            case "CONSTANT_MATCH" | "EQUALS_MATCH":
                return self._fix_value(part)
            case _:
                return False
        return True

    def _forbid_shadows(self) -> None:
        """An own attribute would hide what is registered. Older releases of Dynamo miss that."""
        parts = list(self._parts.values())
        for part in parts:
            registry = parts[part.parent]
            own = parts[registry.parent]
            is_registered = own.access is Access.VARS and registry.key in _REGISTRIES
            if is_registered and part.key not in own.value:
                self._add(own, Access.NO_KEY, part.key, None)

    def _fix_keys(self, part: _Part) -> bool:
        if not all(type(key) in _SCALARS for key in part.value):
            return False
        part.has_fixed_length, part.test, part.expected = True, Test.HAS_KEYS, tuple(part.value)
        return True

    def _fix_value(self, part: _Part) -> bool:
        if type(part.value) in _SEQUENCES:
            part.has_fixed_length = True
            items = (self._item(part, Access.INDEX, i) for i in range(len(part.value)))
            return all(map(self._fix_value, items))
        if type(part.value) in _SCALARS:
            part.test, part.expected = Test.EQUALS, part.value
        return part.test is Test.EQUALS

    def _place(self, part: _Part) -> int:
        if part.place is None:
            part.place = len(self._placed)
            self._placed.append(part)
        return part.place

    def _find(self, source: Any) -> _Part | None:
        """None unless only modules' own attributes, dicts, lists and tuples lead there."""
        if isinstance(source, sources.NNModuleSource):
            return self._find(source.base)
        if type(source) is sources.LocalSource:
            return self._root if source.local_name == "model" else None
        kind = type(source)
        is_step = kind in (*_ATTRIBUTES, sources.DictGetItemSource, sources.GetItemSource)
        if not is_step or (base := self._find(source.base)) is None:
            return None
        if kind in _ATTRIBUTES:
            is_own = _is_own_attribute(base.value, source.member)
            return self._item(self._vars(base), Access.KEY, source.member) if is_own else None
        value, key = base.value, source.index
        if type(value) in _DICTS and type(key) in (str, int) and key in value:
            return self._item(base, Access.KEY, key)
        if type(value) in _SEQUENCES and type(key) is int and 0 <= key < len(value):
            return self._item(base, Access.INDEX, key)
        return None

    def _vars(self, module: _Part) -> _Part:
        return self._add(module, Access.VARS, None, vars(module.value))

    def _item(self, container: _Part, access: Access, key: Any) -> _Part:
        return self._add(container, access, key, container.value[key])

    def _add(self, parent: _Part, access: Access, key: Any, value: Any) -> _Part:
        part = _Part(value, len(self._parts), parent.position, access, key)
        return self._parts.setdefault((parent.position, access, key), part)


def _is_own_attribute(owner: Any, name: str) -> bool:
    if not isinstance(owner, Module) or type(owner).__getattribute__ is not object.__getattribute__:
        return False
    return name in vars(owner) and not inspect.isdatadescriptor(getattr(type(owner), name, None))


def _may_be_on_a_parameter(guard: Any) -> bool:
    value = getattr(guard.create_fn, "keywords", {}).get("value")
    tensor = value() if callable(value) else value
    return tensor is None or type(tensor) is Parameter
