"""What all of our hooks into Inductor share: chaining, and a key for its caches."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from graphopt import _core
from graphopt._graph_breaks import is_summed
from graphopt._live.optimizer import is_one_of_several_ranks
from graphopt._options import Options


class Hook:
    """`previous` is what held the hook before, which still runs, and runs first."""

    def __init__(self, options: Options, previous: Any) -> None:
        self._options = options
        is_list = isinstance(previous, list | tuple)
        self._previous = list(previous) if is_list else [previous] if previous else []

    def __eq__(self, other: object) -> bool:
        """Dynamo compiles again for options that are not equal."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def uuid(self) -> Any:
        """Keys Inductor's caches. None turns them off, as a hook without a key demands."""
        others = [getattr(hook, "uuid", lambda: None)() for hook in self._previous]
        # A hit would count neither its rewrites, nor its share of a step's memory.
        if None in others or self._options.budget.is_limited or is_summed(self._options):
            return None
        ours = (
            self._options.settings,
            self._options.pairs,
            self._options.artifacts,
            self._options.planned_sizes,
            self._options.guarded_symbols,
        )
        code = (_library_hash(), *self._options.plugins.digests)
        files = self._options.read_files().contents(), *self._options.read_rules()
        return (*code, repr(ours), files, is_one_of_several_ranks(), *others)


@functools.cache
def _library_hash() -> str:
    digest = hashlib.sha256()
    for path in (Path(_core.__file__), *sorted(Path(__file__).parents[1].rglob("*.py"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()
