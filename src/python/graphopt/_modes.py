"""Grad mode and autocast: nodes that switch them in FX, and an attribute of each node in a file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from graphopt._torch import (
    enter_autocast,
    enter_inference_mode,
    exit_autocast,
    exit_inference_mode,
    switch_grad_mode,
    wrap_with_autocast,
    wrap_with_set_grad_enabled,
)

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


@dataclass(frozen=True)
class ModeState:
    grad: bool = True
    autocast: dict[str, torch.dtype] = field(default_factory=dict)  # By device type.

    @staticmethod
    def ambient() -> "ModeState":
        enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
        return ModeState(torch.is_grad_enabled(), {d: torch.get_autocast_dtype(d) for d in enabled})


class ModeTracker:
    """Follows the switches of an FX graph, in order."""

    def __init__(self, state: ModeState) -> None:
        self.state = state
        self._outer: dict[Any, ModeState] = {}

    def absorb(self, node: Node) -> bool:
        """Applies `node` to the state if it is a switch, and returns whether it was."""
        args: Any = node.args
        state = self.state
        if node.target is switch_grad_mode:
            self.state = replace(state, grad=args[0])
        elif node.target is enter_inference_mode:
            self._outer[node] = state
            self.state = replace(state, grad=not args[0])
        elif node.target is exit_inference_mode:
            self.state = replace(state, grad=self._outer[args[0]].grad)
        elif node.target is enter_autocast:
            self._outer[node] = state
            self.state = replace(state, autocast=self._autocast_inside(*args))
        elif node.target is exit_autocast:
            self.state = replace(state, autocast=self._outer[args[0]].autocast)
        else:
            return False
        return True

    def state_inside(self, call: Node) -> ModeState:
        """The state in which a higher-order op runs its subgraph."""
        args: Any = call.args
        if call.target is wrap_with_set_grad_enabled:
            return replace(self.state, grad=args[0])
        if call.target is wrap_with_autocast:
            return replace(self.state, autocast=self._autocast_inside(*args[:4]))
        return self.state

    def _autocast_inside(
        self, device: str, dtype: torch.dtype | None, *options: Any
    ) -> dict[str, torch.dtype]:
        outer = self.state.autocast
        # The constructor picks the default dtype, and turns a region off if the device lacks it.
        region = torch.autocast(device, dtype or outer.get(device), *options)
        others = {d: outer[d] for d in outer if d != device}
        return {**others, device: region.fast_dtype} if region._enabled else others


class ModeSwitcher:
    """Emits the switches that put each run of nodes in its mode."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._callers_grad: Node | None = None  # Set while grad mode is off.
        self._autocast: tuple[str, torch.dtype] | None = None
        self._region: Node | None = None

    def switch(self, grad: bool = True, autocast: tuple[str, torch.dtype] | None = None) -> None:
        """`grad=True` goes back to the caller's grad mode, so `no_grad` around a call works."""
        call = self._graph.call_function
        if not grad and self._callers_grad is None:
            self._callers_grad = call(torch.is_grad_enabled)
            call(switch_grad_mode, (False,))
        elif grad and self._callers_grad is not None:
            call(switch_grad_mode, (self._callers_grad,))
            self._callers_grad = None
        if autocast != self._autocast:
            if self._region is not None:
                call(exit_autocast, (self._region,))
            self._region = call(enter_autocast, (*autocast, True, None)) if autocast else None
            self._autocast = autocast


@contextlib.contextmanager
def preserve_modes() -> Iterator[None]:
    """Restores both modes, even if an exception skipped the switches that would have."""
    grad = torch.is_grad_enabled()
    autocast = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _AUTOCAST_DEVICES
    ]
    depth = _autocast_depth()
    try:
        yield
    finally:
        switch_grad_mode(grad)
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        # A region left open would keep stale casts of the weights in autocast's cache.
        for _ in range(_autocast_depth() - depth):
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()


def disable_autocast() -> None:
    for device in _AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, False)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
