"""What `optimize_module` returns: the model's class and state, with another `forward`."""

import copy
import functools
import textwrap
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from graphopt._module.packing.layout import Layout
from graphopt._module.packing.selectors import Groups
from graphopt._module.runner import Runner, part_of
from graphopt._options import parse_options

Tree = Mapping[str, Any] | None


class OptimizedModule(Module):
    """What the result has besides the model's own attributes, which win if a name is the same."""

    _graphopt_runner: Runner
    _graphopt_arguments: tuple[Module, Tree, Groups | None]  # Of `wrap`.

    def summary(self) -> str:
        """Says what was rewritten, packed and left eager so far, and why."""
        lines = []
        for path, runner in _runners(self).items():
            name = path or type(self).__name__
            for entry in runner.entries:
                changes = entry.graph.summary if entry.graph.is_changed else "nothing changed"
                lines += [f"{name}, {entry.title}:", textwrap.indent(changes, "  ")]
            lines += [f"{name}, left eager: {reason}" for reason in runner.reasons]
        if layout := self._graphopt_runner.layout:
            lines.append(layout.describe())
        return "\n".join(lines) or "it has not been called"

    def eager_reasons(self) -> dict[str, list[str]]:
        """Why some calls run eagerly, by the path of the module. The model's own is empty."""
        return {path: list(each.reasons) for path, each in _runners(self).items() if each.reasons}

    def unpack(self) -> Module:
        """Returns a copy of the model as it was written, with the present weights."""
        memo: dict[int, Any] = {}
        for module in reversed(list(self.modules())):  # Those inside others come first.
            if isinstance(module, OptimizedModule):
                memo[id(module)] = copy.deepcopy(original_of(module), memo)
        return memo[id(self)]

    def sync(self) -> None:
        """Makes `fp8_linear` cast the weights again, after a write through a raw pointer."""
        for runner in _runners(self).values():
            for entry in runner.entries:
                entry.graph.sync()


def original_of(module: Module) -> Module:
    return module._graphopt_arguments[0] if isinstance(module, OptimizedModule) else module


def _runners(root: Module) -> dict[str, Runner]:
    runners = {}
    for path, module in root.named_modules():
        if isinstance(module, OptimizedModule):
            runners[path] = module._graphopt_runner
        elif part := part_of(module):
            runners[path] = part.runner
    return runners


class _Copying:
    """Graphs are not copied. The copy makes its own when it is called."""

    __slots__ = ()
    _graphopt_arguments: tuple[Module, Tree, Groups | None]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap, self._graphopt_arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        model, options, groups = self._graphopt_arguments
        result = wrap(copy.deepcopy(model, memo), options, groups)
        result.__class__ = type(self)  # type: ignore[assignment]
        return result

    def _replicate_for_data_parallel(self) -> Any:
        model = self._graphopt_arguments[0]
        for module in filter(part_of, model.modules()):  # A replica's would call the original.
            module._compiled_call_impl = None
        return model._replicate_for_data_parallel()


@functools.cache
def _optimized_class(base: Any) -> type[OptimizedModule]:
    @functools.wraps(base.forward)
    def forward(self: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        # Methods that the model has stored are bound to the original. A parametrization, though,
        # gives this object alone a new class.
        model = self._graphopt_arguments[0] if type(self) is made else self
        return self._graphopt_runner(model, base.forward, args, kwargs)

    def make_plain(cls: type, *args: Any, **kwargs: Any) -> Any:
        """As when a `Sequential` is sliced."""
        return base(*args, **kwargs)

    body = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__slots__": ("_graphopt_runner", "_graphopt_arguments"),
        "__new__": make_plain,
        "forward": forward,
    }
    made = type(base.__name__, (_Copying, base, OptimizedModule), body)
    return made


def wrap(model: Module, options: Tree, groups: Groups | None) -> OptimizedModule:
    """Without `groups`, nothing is packed."""
    runner = Runner(parse_options(options), None if groups is None else Layout(model, groups))
    base: Any = type(model)
    optimized = object.__new__(_optimized_class(base))
    object.__setattr__(optimized, "__dict__", vars(model))
    object.__setattr__(optimized, "_graphopt_runner", runner)
    object.__setattr__(optimized, "_graphopt_arguments", (model, options, groups))
    return optimized
