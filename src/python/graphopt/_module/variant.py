"""One graph of a model, and the conditions under which it is the right one."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.nn import Module, Parameter

from graphopt._module.arguments import Call
from graphopt._module.capture import Capture, capture_call
from graphopt._module.coverage import members_reaching_outputs
from graphopt._module.executable import Executable
from graphopt._module.graphs import optimize_capture
from graphopt._module.holders import layout_of, unpacked
from graphopt._module.packs import Member
from graphopt._module.reads import Places, Snapshot
from graphopt._options import Options


class Refusal:
    """Remembers that a kind of call runs eagerly, for as long as the model is built this way."""

    def __init__(self, model: Module) -> None:
        places = Places(model)
        places.add_structure()
        self.holds = Snapshot(places).holds

    def renew(self) -> bool:
        return self.holds()


class Variant:
    """Raises ValueError where the call cannot be captured."""

    def __init__(
        self, model: Module, call: Call, options: Options, *, dynamic: bool, folds: bool = True
    ) -> None:
        members: dict[int, Member] = {}
        stand_ins: list[Parameter] = []

        def stand_in(member: Member) -> Parameter:
            data = member.detached(may_be_written=False)  # Tracing works on fake tensors.
            stand_ins.append(Parameter(data, member.pack.parameter.requires_grad))
            members[id(stand_ins[-1])] = member
            return stand_ins[-1]

        grad = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            with unpacked(model, stand_in):
                capture = capture_call(model, call, dynamic=dynamic)
            self.executable = Executable(optimize_capture(capture, members, options, folds))
        self.assemble = capture.assemble
        self.admits = _size_guard(capture) if dynamic else None
        self._layout = layout_of(model)
        self._reach = _partial_reach(capture, members) if grad and members else []
        self._returned = capture.returned
        places = capture.places
        places.objects.clear()
        for pack in self._layout.packs if self._layout else ():
            places.containers[id(pack.dissenters)] = pack.dissenters
        self._adopt(Snapshot(places))

    def _adopt(self, snapshot: Snapshot) -> None:
        self._snapshot, weights = snapshot, self.executable.weights
        self._types = list(map(_type, weights))
        guards = TensorGuards(*weights, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._weights_hold = functools.partial(guards.check, *weights)

    def holds(self) -> bool:
        return self._snapshot.holds() and self._weights_hold()

    def renew(self) -> bool:
        """Whether the graph still serves, perhaps with other tensors as its weights."""
        weights = self.executable.weights
        renewed = self._snapshot.renew(set(map(id, weights)) - self._returned)
        if renewed is None:
            return False
        snapshot, replaced = renewed
        weights = [replaced.get(id(weight), weight) for weight in weights]
        if list(map(_type, weights)) != self._types or len(set(map(id, weights))) < len(weights):
            return False
        self.executable.bind(weights)
        self._adopt(snapshot)
        return True

    def run(self, tensors: Sequence[Tensor]) -> Any:
        outputs = self.executable(tensors)
        if self._reach and self._layout:
            for output, members in zip(outputs, self._reach, strict=True):
                self._layout.coverage.watch(output, members)
        return self.assemble(outputs, tensors)


def _type(tensor: Tensor) -> Hashable:
    sizes = (tensor.shape, tensor.stride()) if tensor.layout is torch.strided else tensor.shape
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, sizes


def _size_guard(capture: Capture) -> Callable[[Sequence[Tensor]], bool]:
    trace, positions = capture.trace, capture.positions
    assert trace.fake_mode.shape_env is not None
    fakes: Any = trace.fake_inputs[len(trace.fake_inputs) - len(positions) :]
    text = trace.fake_mode.shape_env.produce_guards_expression(fakes, ignore_static=False)
    code = compile(text or "True", "<size guards>", "eval")  # PyTorch wrote it, to be evaluated.

    def admits(tensors: Sequence[Tensor]) -> bool:
        scope = {f"t{i}": tensors[position] for i, position in enumerate(positions)}
        return bool(eval(code, SYMPY_INTERP, {"L": scope}))

    return admits


def _partial_reach(capture: Capture, members: dict[int, Member]) -> list[int]:
    """The members that each output reaches, or nothing if no loss could leave one out."""
    graph = capture.trace.module.graph
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    bits = {
        node: 1 << members[id(source.tensor)].index
        for node, source in zip(placeholders, capture.trace.inputs, strict=True)
        if id(source.tensor) in members
    }
    trainable = sum(1 << m.index for m in members.values() if m.pack.parameter.requires_grad)
    reach = members_reaching_outputs(graph, bits)
    return [] if set(reach) <= {0, trainable} and any(reach) else reach
