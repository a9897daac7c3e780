"""All that differs between the supported releases of PyTorch, 2.11 to 2.16."""

import cmath
import contextlib
import inspect
import re
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate

from graphopt._torch import (
    custom_graph_pass,
    enter_autocast,
    get_current_function_mode_stack,
    modes_for_dynamo,
)

# In older releases no post-grad hook is told whether its graph is for inference.
InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)

SchedulerPass: Any = getattr(
    custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass
)

# Older releases trace a graph again to freeze it, which drops its shapes before the pre-grad hook.
FREEZING_DROPS_SHAPES = torch.__version__ < "2.14"

# For `torch.compile`. In older releases all compilations of a function share one limit.
OWN_RECOMPILE_LIMIT: dict[str, Any] = dict.fromkeys(
    {"isolate_recompiles"} & inspect.signature(torch.compile).parameters.keys(), True
)


def guard_methods(
    check: Callable[[Any], bool], guarded: Iterable[type], traced: Collection[types.CodeType]
) -> Callable[[Any], bool]:
    """Older releases of Dynamo guard an object's class, but not the methods that it has."""
    if torch.__version__ >= "2.16":
        return check
    methods = {
        (kind, name): code
        for kind in guarded
        for name in dir(kind)
        if isinstance(method := inspect.getattr_static(kind, name, None), types.FunctionType)
        and (code := method.__code__) in traced
    }
    return lambda call: (
        check(call)
        and all(
            getattr(getattr(kind, name, None), "__code__", None) is code
            for (kind, name), code in methods.items()
        )
    )


def showing_modes_to_dynamo() -> contextlib.AbstractContextManager[Any]:
    """In newer releases `fullgraph_capture` would neither trace a default device nor guard it."""
    return mock.patch.object(modes_for_dynamo, "stack", get_current_function_mode_stack())


def printable_in(graph: Graph, argument: Any) -> Any:
    """Older releases of FX would write `infj` into the generated code, and that is no Python."""

    def spell(value: Any) -> Any:
        is_unprintable = isinstance(value, complex) and not cmath.isfinite(value)
        return graph.call_function(complex, (value.real, value.imag)) if is_unprintable else value

    return map_aggregate(argument, spell)


def make_autocast_traceable(graph: Graph) -> None:
    """Older releases of Dynamo cannot trace their own autocast switches, and would drop them."""
    switches = graph.find_nodes(op="call_function", target=enter_autocast)
    if switches and torch.__version__ < "2.14":
        graph.on_generate_code(lambda _: _with_autocast_blocks)


def _with_autocast_blocks(body: list[str]) -> list[str]:
    lines, indent = [], ""
    for line in "".join(body).splitlines(keepends=True):
        switch = re.match(r"\w+ = torch\.amp\.autocast_mode\._(enter|exit)_autocast(\(.*\))", line)
        if switch and switch[1] == "enter":
            lines += [f"{indent}with torch.autocast{switch[2]}:\n", f"{indent}    pass\n"]
            indent += "    "
        elif switch and indent:
            indent = indent[:-4]
        else:
            lines.append(indent + line)
    return lines


@contextlib.contextmanager
def withholding_guards(shape_env: ShapeEnv | None) -> Iterator[list[Any]]:
    """Lists the conditions that would have become guards. No release has a public way to ask."""
    guards: list[Any] = []
    if shape_env is None:
        yield guards
        return
    listing = mock.patch.object(shape_env, "_check_frozen", lambda expr, _: guards.append(expr))
    with shape_env.suppress_guards(), listing:
        yield guards
