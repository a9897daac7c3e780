"""All that differs between the supported releases of PyTorch, 2.11 to 2.15."""

from typing import Any

from torch._inductor import custom_graph_pass

# In older releases no post-grad hook is told whether its graph is for inference.
InferenceAwarePass: Any = getattr(
    custom_graph_pass, "CustomInferenceAwareGraphPass", custom_graph_pass.CustomGraphPass
)
