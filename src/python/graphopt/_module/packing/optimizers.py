"""Lets PyTorch's elementwise optimizers step parameters that lie end to end as one.

The optimizer is never changed. Its own `step` runs on a shallow copy whose groups list whole runs.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from graphopt._module.packing.memory import are_the_same, is_in_block
from graphopt._module.packing.runs import Run, State, find_runs

# These very classes. A subclass may do anything.
_ELEMENTWISE = {
    getattr(optim, name)
    for name in "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD".split()
}
# State appears with the first steps, and packs may later. So we look after 1, 2, 4... steps.
_LONGEST_WAIT = 128

Group = dict[str, Any]

_steppers: "weakref.WeakKeyDictionary[Optimizer, _Stepper]" = weakref.WeakKeyDictionary()


@functools.cache
def step_packs_at_once() -> None:
    register_optimizer_step_pre_hook(_redirect_step)


def _redirect_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """Leaves `step` nothing to do but call a closure, by when every other hook has run."""
    if type(optimizer) not in _ELEMENTWISE or torch.compiler.is_compiling():
        return None
    if (stepper := _steppers.get(optimizer)) is None:
        stepper = _steppers[optimizer] = _Stepper()
    if not stepper.takes_next_step(optimizer.param_groups):
        return None
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

    def step() -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            stepper.step(optimizer)
        return loss

    return (_copy_with(optimizer, [], {}), step), {}


@dataclass(frozen=True)
class _Plan:
    """How one group's parameters divide."""

    parameters: list[Tensor]
    runs: list[Run]
    rest: list[Tensor]

    def fits(self, group: Group) -> bool:
        return are_the_same(group["params"], self.parameters)


class _Stepper:
    def __init__(self) -> None:
        self._plans: list[_Plan] = []
        self._entries: list[dict[str, Any]] = []  # The optimizer's state when they were made.
        self._steps = 0  # Since something changed.
        self._should_plan = False

    def takes_next_step(self, groups: list[Group]) -> bool:
        self._steps += 1
        self._should_plan = self._steps.bit_count() == 1 or self._steps % _LONGEST_WAIT == 0
        # A CUDA graph holds the state's addresses, and autograd would have to see each member.
        if any(group.get("capturable") or group.get("differentiable") for group in groups):
            self._plans = []
            return False
        return any(plan.runs for plan in self._plans) or (
            self._should_plan and any(is_in_block(p) for group in groups for p in group["params"])
        )

    def step(self, optimizer: Optimizer) -> None:
        groups, plans = optimizer.param_groups, self._plans
        fits = len(plans) == len(groups) and all(map(_Plan.fits, plans, groups))
        entries = list(optimizer.state.values())
        if self._should_plan or not fits or not are_the_same(entries, self._entries):
            self._entries = entries
            known = [run for plan in plans for run in plan.runs]
            plans = self._plans = [_plan(optimizer, group, known) for group in groups]

        state, new_groups, stepped = _Overlay(optimizer.state), [], []
        for group, plan in zip(groups, plans, strict=True):
            parameters = list(plan.rest)
            for run in plan.runs:
                if (run.state or _is_stateless(optimizer, group)) and run.begin():
                    parameters.append(run.whole)
                    state[run.whole] = dict(run.state)
                    stepped.append(run)
                elif any(member.grad is not None for member in run.members):
                    parameters += run.members
                    self._plans, self._steps = [], 0
            new_groups.append({**group, "params": parameters})
        inspect.unwrap(type(optimizer).step)(_copy_with(optimizer, new_groups, state))
        for run in stepped:
            run.finish()


def _plan(optimizer: Optimizer, group: Group, known: list[Run]) -> _Plan:
    parameters = list(group["params"])
    runs = find_runs(parameters, optimizer.state, known)
    runs = [run for run in runs if run.state or _is_stateless(optimizer, group)]
    taken = {id(member) for run in runs for member in run.members}
    return _Plan(parameters, runs, [p for p in parameters if id(p) not in taken])


def _is_stateless(optimizer: Optimizer, group: Group) -> bool:
    """Otherwise parameters without state take a step alone, which gives each its own."""
    return type(optimizer) is optim.SGD and group["momentum"] == 0


def _copy_with(optimizer: Optimizer, groups: list[Group], state: State) -> Optimizer:
    copy = object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer), param_groups=groups, state=state)
    return copy


class _Overlay(dict[Any, dict[str, Any]]):
    """The runs' state, over the optimizer's."""

    def __init__(self, below: State) -> None:
        self._below = below

    def __missing__(self, parameter: Tensor) -> dict[str, Any]:
        return self._below[parameter]
