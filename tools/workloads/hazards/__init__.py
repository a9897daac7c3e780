"""Small programs on which split/cat, batching, matmul and FP8 rewrites can go wrong.

Each entry of CASES returns ``(callable, example_inputs)``. Call
``torch.manual_seed`` before building a case. Eager PyTorch is the right answer
for values, dtypes, visible strides, input mutation, aliasing and gradients.

Name prefixes that need special handling:

* ``dropout_``  random; compare the returned properties, never the masks.
* ``dynamic_``  dim 0 of every input is symbolic; also run at another size.
* ``fp8_``      saved activations may be lossy; forward results may not, and a
                gradient that is finite in eager must stay finite and close.
"""

from workloads.hazards import batching, fp8, layout, matmuls  # noqa: F401  (they fill CASES)
from workloads.hazards.common import CASES

__all__ = ["CASES"]
