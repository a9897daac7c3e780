"""What a trace read from Python objects, and whether that is still the same.

Dynamo's guards name every such place. Its own checks would see the stand-ins of packed weights, and
take five times as long.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import _get_closure_vars
from torch._guards import ChainedSource, Source
from torch.nn import Module

from graphopt import _core

_MISSING = object()
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# These matter only beside a hook, and a module that has one runs eagerly.
_HOOK_FLAGS = ("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs")
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOKS]
_VALUES = (int, float, complex, str, bytes, torch.dtype, torch.device, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.CodeType)


def has_hooks(module: Module) -> bool:
    """Libraries that wrap `forward` on the instance mean it as a hook."""
    return "forward" in vars(module) or any(vars(module).get(name) for name in HOOKS)


def has_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)


class Places:
    """Dict items, attributes and whole containers. Each is keyed by its holder's id."""

    def __init__(self, root: Module) -> None:
        self._root = root
        self.items: dict[tuple[int, Any], Any] = {}
        self.attributes: dict[tuple[int, str], Any] = {}
        self.containers: dict[int, Any] = {id(hooks): hooks for hooks in _GLOBAL_HOOKS}
        self.modules: dict[int, Module] = {}
        self.objects: dict[int, Any] = {}  # All that existed before the call.
        self.add_module(root)

    def add_module(self, module: Module) -> None:
        self.modules[id(module)] = module
        state = vars(module)
        whole = ["_parameters", "_buffers", "_modules"]
        if module is not self._root:  # Its hooks run around the graph.
            whole += HOOKS
            self.items[id(state), "forward"] = state
        for name in whole:
            if isinstance(state.get(name), dict):
                self.containers[id(state[name])] = state[name]

    def add_structure(self) -> None:
        """Where a trace failed, there is no better guess at what would make it succeed."""
        for module in self._root.modules():
            self.add_module(module)
            self.add_attribute(module, "training")

    def add_sources(self, sources: Iterable[Source], scope: dict[str, Any]) -> None:
        scope = {**_get_closure_vars(), **scope}

        @functools.cache
        def visit(source: Source) -> Any:
            base = visit(source.base) if isinstance(source, ChainedSource) else None
            if base is _MISSING or isinstance(base, Tensor):
                return _MISSING
            # The runner compares the arguments.
            if source.name in ("L['args']", "L['kwargs']", "L['tensors']"):
                return _MISSING
            try:
                value = eval(source.name, scope)  # Dynamo wrote this, and evaluates it likewise.
            except (AttributeError, LookupError, NameError, SyntaxError, TypeError):
                value = _MISSING
            if isinstance(source, ChainedSource) and not _is_library(base):
                self._add_read(source, base, value)
            return value

        for source in sources:
            visit(source)

    def _add_read(self, source: ChainedSource, base: Any, value: Any) -> None:
        name = getattr(source, "member", None)
        if isinstance(base, Module) and name in _HOOK_FLAGS:
            return
        if name is not None and not name.startswith("__"):
            self.add_attribute(base, name)
        elif isinstance(base, dict) and isinstance(index := getattr(source, "index", None), str):
            self.items[id(base), index] = base
        self.objects[id(value)] = value
        if isinstance(value, Module):
            self.add_module(value)
        elif isinstance(value, dict | list | set) and not _is_namespace(source, value):
            self.containers[id(value)] = value

    def add_attribute(self, holder: Any, name: str) -> None:
        state = getattr(holder, "__dict__", None)
        if isinstance(holder, Module) and name in ("_parameters", "_buffers", "_modules", *HOOKS):
            return
        if isinstance(state, dict):
            self.items[id(state), name] = state
        inherited = getattr(type(holder), name, _MISSING)
        is_code = callable(inherited) or isinstance(inherited, property | functools.cached_property)
        if isinstance(state, dict) and (inherited is _MISSING or is_code):
            return
        # A slot, a cell or a class's attribute. A bound method would be new each time.
        if getattr(holder, name, _MISSING) is getattr(holder, name, _MISSING):
            self.attributes[id(holder), name] = holder

    def lone_items(self) -> Iterator[tuple[Any, Any]]:
        """The holder and key of each item that is not in one of the whole containers."""
        for (holder_id, key), holder in self.items.items():
            if holder_id not in self.containers:
                yield holder, key

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        """Each item's key and present value."""
        for holder, key in self.lone_items():
            yield key, dict.get(holder, key, _MISSING)
        for container in self.containers.values():
            if isinstance(container, dict):
                yield from dict.items(container)
            elif isinstance(container, list):
                yield from enumerate(container)


def _is_library(holder: Any) -> bool:
    if not isinstance(holder, _CODE):
        return False
    name = getattr(holder, "__name__" if isinstance(holder, types.ModuleType) else "__module__", "")
    package = str(name).partition(".")[0]
    return package in ("torch", "graphopt") or package in sys.stdlib_module_names


def _is_namespace(source: Source, value: Any) -> bool:
    """Only the names that were read from one matter."""
    return source.name.endswith(".__dict__") or "__builtins__" in value or "__name__" in value


class Snapshot:
    """The values at some places. `holds()` says whether they are the very same objects."""

    def __init__(self, places: Places) -> None:
        self._places = places
        attributes = [(holder, name) for (_, name), holder in places.attributes.items()]
        containers = places.containers.values()
        self._entries = list(places)
        self._entries += [(name, getattr(holder, name, _MISSING)) for holder, name in attributes]
        self._entries += [(None, len(container)) for container in containers]
        ordered = [each for each in containers if not isinstance(each, set)]
        holds = _core.Unchanged(places.lone_items(), attributes, ordered).holds
        sets = [each for each in containers if isinstance(each, set)]
        self._elements = elements = [set(each) for each in sets]
        self.holds: Callable[[], bool] = (lambda: holds() and sets == elements) if sets else holds

    def renew(self, replaceable: set[int]) -> tuple["Snapshot", dict[int, Tensor]] | None:
        """The present values, if they are equal apart from the tensors with these ids.

        Also returns what stands in each of those tensors' places.
        """
        new = Snapshot(self._places)
        if len(new._entries) != len(self._entries) or new._elements != self._elements:
            return None
        replaced: dict[int, Tensor] = {}
        for (old_key, old), (key, value) in zip(self._entries, new._entries, strict=True):
            if id(old) in replaceable and isinstance(value, Tensor):
                is_same = replaced.setdefault(id(old), value) is value
            else:
                is_same = _is_equal(old, value)
            if not (is_same and _is_equal(old_key, key)):
                return None
        return new, replaced


def _is_equal(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(_is_equal, old, new))
    return isinstance(old, _VALUES) and repr(old) == repr(new)
