"""PyTorch's structured log, which `TORCH_TRACE` switches on and tlparse reads."""

import functools
from collections.abc import Mapping

from graphopt._torch import trace_log, trace_structured

# What tlparse's provenance view is made from.
_FILES = (
    "before_pre_grad_graph.txt",
    "inductor_post_grad_graph.txt",
    "inductor_provenance_tracking_node_mappings.json",
)


def is_tracing() -> bool:
    return any(getattr(handler, "root_dir", None) for handler in trace_log.handlers)


def log_for_tlparse(files: Mapping[str, str]) -> None:
    for file in _FILES:
        name, _, suffix = file.partition(".")
        metadata = {"name": name, "encoding": "json" if suffix == "json" else "string"}
        trace_structured("artifact", metadata.copy, payload_fn=functools.partial(files.get, file))
