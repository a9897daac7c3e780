"""Reads `exclude=` and `group_by=`."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from graphopt import _core

Selector = str | Tensor | Module | Callable[..., Any]
Selectors = Selector | Iterable[Selector] | None
Groups = dict[str, Hashable]  # By each parameter's name. None is for those that are excluded.


def choose_groups(model: Module, exclude: Selectors, group_by: Selectors) -> Groups:
    named = dict(model.named_parameters())
    excluding = _selectors("exclude", () if exclude is None else exclude, named)
    grouping = _selectors("group_by", () if group_by is None else group_by, named)
    return {
        name: None
        if any(select(name, parameter) for select in excluding)
        else tuple(select(name, parameter) for select in grouping)
        for name, parameter in named.items()
    }


def _selectors(
    argument: str, given: Any, named: dict[str, Parameter]
) -> list[Callable[[str, Parameter], Any]]:
    is_one = isinstance(given, str | Tensor) or callable(given)
    if not (is_one or isinstance(given, Iterable)):
        raise TypeError(f"{argument}= takes names, parameters, modules or a function: {given!r}")
    selectors = []
    for item in [given] if is_one else given:
        selectors.append(select := _selector(argument, item))
        is_function = callable(item) and not isinstance(item, Module)
        if not is_function and not any(select(*pair) for pair in named.items()):
            what = repr(item) if isinstance(item, str) else f"the given {type(item).__name__}"
            raise ValueError(f"{argument}=: {what} matches no parameter of the model")
    return selectors


def _selector(argument: str, item: Any) -> Callable[[str, Parameter], Any]:
    if isinstance(item, str):
        return lambda path, _: _core.matches_path(item, path)
    if isinstance(item, Tensor | Module):
        ids = set(map(id, item.parameters() if isinstance(item, Module) else [item]))
        return lambda _, parameter: id(parameter) in ids
    if not callable(item):
        raise TypeError(f"{argument}= takes names, parameters, modules or a function: {item!r}")
    if len(inspect.signature(item).parameters) == 1:
        return lambda path, _: item(path)
    return item
