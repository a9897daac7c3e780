"""Stops an optimizer that would train nothing, or compute something else, on packed weights."""

import functools
import inspect
import warnings
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from graphopt._module.packs import Layout, Slice

_retired = WeakIdKeyDictionary()  # The path that each replaced parameter had.
_passed: "weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]" = weakref.WeakKeyDictionary()
_packings = 0


def retire(parameter: Parameter, path: str, view: Tensor) -> None:
    """Whoever still holds the parameter reads current values, and hears if they train it."""
    global _packings
    _packings += 1
    parameter.data, parameter.grad = view, None
    _retired[parameter] = path
    if parameter.requires_grad:
        parameter.register_hook(lambda _: _refuse_retired(path))


def _refuse_retired(path: str) -> NoReturn:
    raise RuntimeError(
        f"optimize_module replaced the parameter '{path}' with a slice of a pack, so training the "
        "old one has no effect; build the optimizer after that call, from the result's "
        "parameters(), or name the parameter in its exclude="
    )


@functools.cache
def check_optimizers() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_check))


def _check(optimizer: Optimizer, *_: Any) -> None:
    version = (_packings, len(optimizer.param_groups))
    if _passed.get(optimizer) == version:
        return
    packs = {id(pack.parameter) for layout in Layout.live for pack in layout.packs}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter in _retired:
                _refuse_retired(_retired[parameter])
            if isinstance(parameter, Slice):
                raise RuntimeError(
                    f"the optimizer holds '{parameter.member.path}', a slice of a pack; build it "
                    "from the whole model's parameters(), and keep groups apart with "
                    "optimize_module's group_by= or exclude="
                )
        if packed := [parameter for parameter in group["params"] if id(parameter) in packs]:
            _check_elementwise(optimizer, group, packed[0])
    _passed[optimizer] = version


def _check_elementwise(optimizer: Optimizer, group: dict[str, Any], pack: Tensor) -> None:
    name = type(optimizer).__name__
    try:
        joined, apart = (_try_out(optimizer, group, pack.device, parts) for parts in (1, 2))
    except Exception as error:  # An optimizer of any kind, built from a guess at its arguments.
        warnings.warn(
            f"cannot tell whether {name} treats each element alone ({error}); if it does not, it "
            "computes something else on packs: use weights='keep', or exclude= its parameters",
            stacklevel=1,
        )
        return
    if not torch.allclose(joined, apart, rtol=1e-4, atol=1e-5, equal_nan=True):
        raise RuntimeError(
            f"{name} is not elementwise, so it would compute something else on packed weights; "
            "use weights='keep', or name its parameters in optimize_module's exclude="
        )


def _try_out(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, parts: int
) -> Tensor:
    """Takes a few steps on two unlike matrices, with an optimizer of the same kind."""
    generator = torch.Generator().manual_seed(0)
    start, goal = torch.randn(2, 8, 4, generator=generator, device="cpu").to(device)
    start[:4] *= 5
    parameters = [Parameter(part.clone()) for part in start.chunk(parts)]
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {key: value for key, value in group.items() if key in accepted}
    settings |= {"lr": 0.05} if settings.get("lr") is not None else {}  # A warm-up starts at 0.
    settings.pop("params", None)
    trial = type(optimizer)(parameters, **settings)

    @torch.enable_grad()
    def closure() -> Any:
        trial.zero_grad()
        loss = (torch.cat([*parameters]) - goal).square().sum()
        loss.backward()
        return loss

    for _ in range(3):
        closure()
        trial.step(closure)
    return torch.cat([*parameters]).detach()
