"""What `optimize_module` returns: the model's class and state, with another `forward`."""

import copy
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn import Module
from torch.optim import Optimizer

from graphopt._module.holders import original_parameters, plain_copy
from graphopt._module.optimizer_state import load_state, unpack_state
from graphopt._module.packs import Member
from graphopt._module.runner import Runner


class PackedSlice(NamedTuple):
    """A parameter is `model.get_parameter(pack).flatten()[start:stop].view(shape)`."""

    pack: str
    start: int
    stop: int
    shape: tuple[int, ...]


class OptimizedModule(Module):
    """What the result has besides the model's own attributes, which win if a name is the same."""

    _graphopt_runner: Runner

    def unpack(self) -> Module:
        """Returns a copy of the model as it was written, with the present weights."""
        memo: dict[int, Any] = {}
        for twin in reversed(_twins(self)):  # Those inside others come first.
            memo[id(twin)] = plain_copy(twin._graphopt_runner.model, memo)
        return memo[id(self)]

    def sync(self) -> None:
        """Redoes the weight-only arithmetic, after a write that PyTorch did not see."""
        for twin in _twins(self):
            twin._graphopt_runner.sync()

    def packed_slices(self) -> dict[str, PackedSlice]:
        """Where each packed parameter is, by its original name."""
        packs = {id(parameter): path for path, parameter in self.named_parameters()}
        return {
            path: PackedSlice(packs[id(m.pack.parameter)], m.start, m.stop, m.shape)
            for path, m in original_parameters(self, remove_duplicate=False)
            if isinstance(m, Member)
        }

    def eager_reasons(self) -> dict[str, list[str]]:
        """Why some calls run eagerly, by the path of the module. The model's own is empty."""
        paths = {id(module): path for path, module in self.named_modules()}
        runners = {paths[id(twin)]: twin._graphopt_runner for twin in _twins(self)}
        return {path: list(runner.reasons) for path, runner in runners.items() if runner.reasons}

    def unpack_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The optimizer's `state_dict`, as it would be with the original parameters."""
        return unpack_state(self, optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
        """Loads the state of an optimizer that had the original parameters, in the same groups."""
        load_state(self, optimizer, state_dict)


def _twins(root: Module) -> list[OptimizedModule]:
    return [module for module in root.modules() if isinstance(module, OptimizedModule)]


class _Copying:
    """Graphs are not copied. The copy makes its own when it is called."""

    __slots__ = ()
    _graphopt_runner: Runner

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (self._graphopt_runner.model, self._graphopt_runner.tree)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        runner = self._graphopt_runner
        return _restore(copy.deepcopy(runner.model, memo), runner.tree)

    def _replicate_for_data_parallel(self) -> Any:
        return self._graphopt_runner.model._replicate_for_data_parallel()


def _restore(model: Module, options: Mapping[str, Any] | None) -> OptimizedModule:
    return make_twin(Runner(model, options))


@functools.cache
def _twin_class(base: Any) -> type[OptimizedModule]:
    @functools.wraps(base.forward)
    def forward(self: OptimizedModule, *args: Any, **kwargs: Any) -> Any:
        return self._graphopt_runner(args, kwargs)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    body = {"__slots__": ("_graphopt_runner",), "forward": forward, **names}
    return type(base.__name__, (_Copying, base, OptimizedModule), body)


def make_twin(runner: Runner) -> OptimizedModule:
    base: Any = type(runner.model)
    twin = object.__new__(_twin_class(base))
    object.__setattr__(twin, "__dict__", vars(runner.model))
    object.__setattr__(twin, "_graphopt_runner", runner)
    return twin
