"""Puts the nodes that switch grad mode and autocast back among reordered calls."""

import collections
from typing import Any

from torch.fx import Graph, Node

from graphopt._modes import ModeState, ModeTracker
from graphopt._torch import enter_autocast, exit_autocast, switch_grad_mode


class Switches:
    """The graph's own switches keep their order, so it ends in the state that it did.

    A call that has moved past one gets a detour: switches of its own, which are undone after it.
    """

    def __init__(
        self, graph: Graph, state: ModeState, switches: list[Node], order: dict[Node, None]
    ) -> None:
        self._graph = graph
        self._order = order  # The new order of the graph, to which this adds.
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._pending = collections.deque(switches)
        self._own = ModeTracker(state)
        self._state = state
        self._regions: list[Node] = []  # The detour's autocast regions.

    def advance(self, home: Node) -> None:
        """Places the switches that stood before `home`."""
        while self._pending and self._positions[self._pending[0]] < self._positions[home]:
            self.end_detour()
            switch = self._pending.popleft()
            self._order[switch] = None
            self._own.absorb(switch)
            self._state = self._own.state

    def enter(self, state: ModeState) -> None:
        if state == self._state:
            return
        self.end_detour()
        own = self._own.state
        if state.grad != own.grad:
            self._add(switch_grad_mode, state.grad)
        for device in sorted(state.autocast.keys() | own.autocast.keys()):
            if (dtype := state.autocast.get(device)) != own.autocast.get(device):
                self._regions.append(self._add(enter_autocast, device, dtype, bool(dtype), None))
        self._state = state

    def end_detour(self) -> None:
        while self._regions:
            self._add(exit_autocast, self._regions.pop())
        if self._state.grad != self._own.state.grad:
            self._add(switch_grad_mode, self._own.state.grad)
        self._state = self._own.state

    def _add(self, switch: Any, *args: Any) -> Node:
        node = self._graph.call_function(switch, args)
        self._order[node] = None
        return node
