"""Counts the option `rewrite_limit` down over all the runs that one program takes."""

import functools
import warnings

from graphopt import _core


class RewriteBudget:
    def __init__(self, limit: int) -> None:
        self.is_limited = limit >= 0
        self._left = limit

    def pairs(self) -> list[tuple[str, str]]:
        return [("rewrite_limit", str(self._left))] if self.is_limited else []

    def spend(self, run: _core.Run) -> None:
        if self._left > 0:
            self._left = max(0, self._left - run.rewrites())
            if warning := run.reached_limit():
                warnings.warn(f"graphopt: {warning}", stacklevel=1)


# A backend is called anew for each graph, so its count lasts until `torch.compiler.reset()`.
shared_budget = functools.cache(RewriteBudget)
