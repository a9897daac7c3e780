"""All that differs between the supported releases of PyTorch, 2.11 to 2.15."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor import custom_graph_pass
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# In older releases no post-grad hook is told whether its graph is for inference.
InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)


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
