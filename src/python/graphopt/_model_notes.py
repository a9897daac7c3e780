"""What a graph's `meta` says of its model: how it is called, and what its checkpoints hold."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphopt._input_guards import placeholders
from graphopt._signature import Json, flat_call, leaves

_MAX_LISTED_ELEMENTS = 4096


def note_signature(document: Json, call: Json) -> Json:
    """Empty if the signature is the flat one, or does not account for the graph's tensors."""
    inputs = [node for node in placeholders(document) if node.get("role", "input") == "input"]
    results = len(document.get("forward", document)["nodes"][-1]["args"][0])
    flat = flat_call([node["target"] for node in inputs], results)
    tensors = sum("shape" in node["type"] for node in inputs)
    given = leaves({"list": [*call["args"].values(), *call["kwargs"].values()]})
    if "unknown" in given or given.count("tensor") != tensors:
        call = call | {"args": flat["args"], "kwargs": {}}
    if leaves(call["returns"]).count("tensor") != results - len(call.get("updates", ())):
        call = call | {"returns": flat["returns"]}
    return {} if call == flat else {"signature": call}


def note_weights(document: Json, values: Sequence[Any], model: object) -> Json:
    """Empty if the model's state_dict holds the graph's weights, once each, and nothing else."""
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, torch.nn.Module):
        return {}
    tensors: dict[str, Tensor] = {
        **dict(owner.named_parameters(remove_duplicate=False)),
        **dict(owner.named_buffers(remove_duplicate=False)),
    }
    unsaved = {
        f"{path}.{name}".lstrip(".")
        for path, module in owner.named_modules(remove_duplicate=False)
        for name in module._non_persistent_buffers_set
    }
    skipped = getattr(owner, "_keys_to_ignore_on_load_unexpected", None) or ()
    return note_tensors(document, values, tensors, tensors.keys() - unsaved, skipped)


def note_tensors(
    document: Json,
    values: Sequence[Any],
    tensors: Mapping[str, Any],
    saved: set[str],
    skipped: Sequence[str] = (),
) -> Json:
    """`saved` are the names in a state_dict, and `skipped` are regular expressions."""
    nodes = zip(placeholders(document), values, strict=True)
    weights = {n["target"]: value for n, value in nodes if n.get("role", "input") != "input"}
    names = collections.defaultdict(list)
    for name, tensor in tensors.items():
        names[id(tensor)].append(name)
    defaults = {key: _list_elements(value) for key, value in weights.items() if key not in saved}
    notes = {
        "tied": [group for group in names.values() if len(group) > 1],
        "unused": [group[0] for group in names.values() if weights.keys().isdisjoint(group)],
        "ignored": sorted(filter(None, map(_as_wildcards, skipped))),
        "defaults": {key: value for key, value in defaults.items() if value is not None},
    }
    notes = {key: value for key, value in notes.items() if value}
    return {"weights": notes} if notes else {}


def _list_elements(tensor: Any) -> Any:
    """A list, or the start and the step of a progression. None if neither is short and exact."""
    if type(tensor) is not Tensor or tensor.is_meta or tensor.is_complex():
        return None
    is_short = tensor.numel() <= _MAX_LISTED_ELEMENTS
    if tensor.layout != torch.strided or (tensor.is_floating_point() and not is_short):
        return None
    elements = tensor.detach().flatten().cpu().double()
    if not (elements.abs() < 2**53).all():
        return None
    if not tensor.is_floating_point() and len(elements) > 2:
        start, step = int(elements[0]), int(elements[1] - elements[0])
        if (elements.diff() == step).all():
            return {"start": start, "step": step}
    return (
        (elements if tensor.is_floating_point() else elements.long()).tolist() if is_short else None
    )


def _as_wildcards(expression: str) -> str | None:
    """The shell's pattern for one of the simple expressions that Transformers searches keys for."""
    parts = re.findall(r"\\d\+|\.\*|\\\.|.", expression.removeprefix("^").removesuffix("$"))
    spellings = {r"\d+": "[0-9]*", ".*": "*", r"\.": ".", ".": "?"}
    if not all(part in spellings or re.fullmatch(r"\w", part) for part in parts):
        return None
    pattern = "".join(spellings.get(part, part) for part in parts)
    return "*" * (not expression.startswith("^")) + pattern + "*" * (not expression.endswith("$"))
