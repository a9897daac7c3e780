"""Asks the core which parameters to pack, among those that may move."""

import collections
import fnmatch
import gc
import inspect
import json
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module, Parameter
from torch.nn.utils import parametrize

from graphopt._logs import run_logged
from graphopt._module.arguments import Call
from graphopt._module.capture import capture_call
from graphopt._module.graphs import common_options, export_capture
from graphopt._module.holders import Holder, PackPlan
from graphopt._module.reads import has_hooks
from graphopt._options import Options
from graphopt._types import is_dense

Selector = str | Tensor | Module | Callable[..., Any]
Groups = dict[int, Hashable]  # By the id of each parameter that may be packed.


def choose_groups(
    model: Module, exclude: Selector | Iterable[Selector], group_by: Selector | Iterable[Selector]
) -> Groups:
    named = dict(model.named_parameters())
    excluded, grouping = (
        _selectors("exclude", exclude, named),
        _selectors("group_by", group_by, named),
    )
    pinned = _pinned(model)
    return {
        id(parameter): tuple(select(path, parameter) for select in grouping)
        for path, parameter in named.items()
        if id(parameter) not in pinned and not any(select(path, parameter) for select in excluded)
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
        patterns = (item, f"{item}.*")
        return lambda path, _: any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
    if isinstance(item, Tensor | Module):
        ids = set(map(id, item.parameters() if isinstance(item, Module) else [item]))
        return lambda _, parameter: id(parameter) in ids
    if not callable(item):
        raise TypeError(f"{argument}= takes names, parameters, modules or a function: {item!r}")
    if len(inspect.signature(item).parameters) == 1:
        return lambda path, _: item(path)
    return item


def _pinned(model: Module) -> set[int]:
    """The parameters that something would miss if they moved."""
    users = collections.Counter(
        StorageWeakRef(tensor.untyped_storage())
        for tensor in _references(model)
        if is_dense(tensor)
    )
    pinned = {
        id(parameter)
        for parameter in model.parameters()
        if type(parameter) is not Parameter
        or not is_dense(parameter)
        or users[StorageWeakRef(parameter.untyped_storage())] > 1
        or parameter._backward_hooks
        or parameter._post_accumulate_grad_hooks
    }
    for module in model.modules():
        kind = type(module)
        copies_itself = hasattr(kind, "__deepcopy__") or kind.__reduce__ is not Module.__reduce__
        is_special = isinstance(module, Holder | torch.jit.ScriptModule) or copies_itself
        if is_special or parametrize.is_parametrized(module):
            pinned.update(map(id, module.parameters()))
        elif has_hooks(module):  # The root's hooks run around the graph, which may pack the rest.
            pinned.update(map(id, module.parameters(recurse=module is not model)))
    return pinned


def _references(model: Module) -> Iterator[Tensor]:
    """Each tensor that the model can reach, once for each place that holds it."""
    seen: dict[int, Any] = {}
    pending: list[Any] = [model]
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            yield value
        elif id(value) not in seen and not isinstance(value, type | types.ModuleType):
            seen[id(value)] = value
            if isinstance(value, types.FunctionType):  # Its globals are no part of the model.
                pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            elif isinstance(value, Module):
                pending.append(vars(value))
            elif not isinstance(value, types.FrameType):
                pending += gc.get_referents(value)


def plan_packs(model: Module, call: Call, groups: Groups, options: Options) -> list[PackPlan]:
    # Whatever the caller's mode, the layout must also serve a training step.
    with torch.inference_mode(False), torch.enable_grad():
        capture = capture_call(model, call)
        export = export_capture(capture)
    paths = {id(parameter): path for path, parameter in model.named_parameters()}
    numbers: dict[Hashable, int] = {}
    members = {}
    for node, tensor in zip(export.document["nodes"], export.inputs, strict=False):
        if id(tensor) in groups and id(tensor) in paths and id(tensor) not in capture.returned:
            members[node["name"]] = paths[id(tensor)]
            node["target"] = str(numbers.setdefault(groups[id(tensor)], len(numbers)))
        elif node["role"] == "parameter":
            node["role"] = "buffer"
    pairs = [
        *common_options(options),
        ("pack_weights.group_by", ",".join(map(str, numbers.values()))),
        ("passes", "normalize,remove_writes,pack_weights"),
    ]
    run = run_logged(json.dumps(export.document), pairs, options.plugins, is_traced=True)
    return [
        PackPlan([members[name] for name in node["members"]], node["type"]["shape"])
        for node in json.loads(run.graph(False))["nodes"]
        if "members" in node
    ]
