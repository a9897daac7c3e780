"""A dispatch mode for following the calls that a function makes."""

import abc
from collections.abc import Sequence
from typing import Any

from graphopt._torch import OpOverload, TorchDispatchMode


class CallObserver(TorchDispatchMode, abc.ABC):
    """Shows each op to `observe`. Without autograd, composites arrive whole."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace == "prim":  # Fake tensors dispatch even `.device`.
            return func(*args, **(kwargs or {}))
        return self.observe(func, args, kwargs or {})

    @abc.abstractmethod
    def observe(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """Runs the op, and returns its result."""

    def look_inside(self, composite: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """Runs it so that its parts are observed too."""
        with self:
            return composite.decompose(*args, **kwargs)
