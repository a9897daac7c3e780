"""Converts an optimizer's state between packed weights and the original parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from graphopt._module.holders import original_parameters
from graphopt._module.packs import Member

State = dict[str, Any]

# PyTorch's optimizers keep one of these for a whole parameter, which may be a scalar as well.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def _original_groups(model: Module, optimizer: Optimizer) -> list[dict[Any, str | None]]:
    """Each group's parameters and members with their names, in the original model's order."""
    paths = {value: path for path, value in original_parameters(model)}
    ranks = {value: rank for rank, value in enumerate(paths)}
    members = {m.pack.parameter: m.pack.members for m in paths if isinstance(m, Member)}
    groups = []
    for group in optimizer.param_groups:
        values = [value for p in group["params"] for value in members.get(p, [p])]
        if any(isinstance(value, Member) for value in values):
            ours = iter(sorted((v for v in values if v in ranks), key=ranks.__getitem__))
            values = [next(ours) if value in ranks else value for value in values]
        given = dict(zip(group["params"], group.get("param_names", ()), strict=False))
        groups.append({value: given.get(value, paths.get(value)) for value in values})
    return groups


def unpack_state(model: Module, optimizer: Optimizer) -> State:
    saved = optimizer.state_dict()
    state, count = {}, 0
    for group, values in zip(
        saved["param_groups"], _original_groups(model, optimizer), strict=True
    ):
        group["params"] = list(range(count, count + len(values)))
        count += len(values)
        if "param_names" in group:
            group["param_names"] = list(values.values())
        for number, value in zip(group["params"], values, strict=True):
            whole = value.pack.parameter if isinstance(value, Member) else value
            if entries := optimizer.state.get(whole):
                state[number] = {key: _part(entry, value) for key, entry in entries.items()}
    return {**saved, "state": state}


def _part(entry: Any, owner: Member | Tensor) -> Any:
    if not isinstance(entry, Tensor):
        return entry
    is_packed = isinstance(owner, Member) and entry.shape == owner.pack.parameter.shape
    return (owner.cut(entry) if is_packed else entry).clone()  # type: ignore[union-attr]


def load_state(model: Module, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    originals = _original_groups(model, optimizer)
    expected = [len(values) for values in originals]
    if (found := [len(group["params"]) for group in saved["param_groups"]]) != expected:
        raise ValueError(
            f"the saved groups have {found} parameters, and this optimizer's stand for {expected}"
        )
    result = optimizer.state_dict()
    result["state"] = {}
    rows = zip(optimizer.param_groups, result["param_groups"], saved["param_groups"], strict=True)
    for (live, ours, theirs), values in zip(rows, originals, strict=True):
        ours |= {key: theirs[key] for key in theirs if key not in ("params", "param_names")}
        states = dict(zip(values, map(saved["state"].get, theirs["params"]), strict=True))
        packs = {m.pack.parameter: m.pack.members for m in values if isinstance(m, Member)}
        for number, parameter in zip(ours["params"], live["params"], strict=True):
            state = _join(packs[parameter], states) if parameter in packs else states[parameter]
            if state:
                result["state"][number] = state
    optimizer.load_state_dict(result)


def _join(members: list[Member], states: Mapping[Any, State | None]) -> State:
    first = members[0]
    joined: dict[str, Any] = {}
    for key in dict.fromkeys(key for member in members for key in states[member] or ()):
        entries = [(states[member] or {}).get(key) for member in members]
        pairs = list(zip(members, entries, strict=True))
        if key not in _COUNTERS and all(getattr(e, "shape", None) == m.shape for m, e in pairs):
            flat = torch.cat([entry.flatten() for entry in entries])  # type: ignore[union-attr]
            joined[key] = flat.view(first.pack.parameter.shape)
            continue
        for member, entry in pairs:
            if torch.as_tensor(entry if entry is not None else 0).ndim or entry != entries[0]:
                raise ValueError(
                    f"the saved '{key}' of '{member.path}' does not fit a pack with "
                    f"'{first.path}'; keep them apart with optimize_module's group_by= or exclude="
                )
        joined[key] = entries[0].clone() if isinstance(entries[0], Tensor) else entries[0]
    return joined
