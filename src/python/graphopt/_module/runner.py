"""Finds or makes the graph for each call, and runs the model eagerly where there is none."""

import concurrent.futures
import contextlib
import threading
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.nn import Module
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from graphopt._modes import ModeState
from graphopt._module.arguments import Call, describe, flatten, repeats
from graphopt._module.holders import layout_of
from graphopt._module.variant import Refusal, Variant
from graphopt._options import parse_options

# After this many graphs that differ in sizes alone, the next has symbolic ones.
_STATIC_GRAPHS = 4
_MAX_GRAPHS = 32
# A symbolic graph serves inputs up to this much larger or smaller than those it was priced for.
_SIZE_RANGE = 4
_MAX_KEYS = 4096
# Only the graphs that ran last keep their folded weights.
_FOLDED_GRAPHS = 3

_C: Any = torch._C
# Tracing changes the model for a moment, and Dynamo's own state.
_lock = threading.RLock()


@dataclass(frozen=True)
class _Entry:
    variant: Variant | Refusal
    types: Hashable
    size: int


class _Habit:
    """A call on plain tensors, which one guard recognizes sooner than a key can be made."""

    def __init__(self, variant: Variant, tensors: Sequence[Tensor]) -> None:
        self.variant, self._count = variant, len(tensors)
        self._rest = _modes(), repeats(tensors)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def is_repeated_by(self, args: tuple[Any, ...]) -> bool:
        return (
            len(args) == self._count
            and self._guards.check(*args)
            and (_modes(), repeats(args) if len(args) > 1 else ()) == self._rest
            and self.variant.holds()
        )


class Runner:
    def __init__(self, model: Module, options: Mapping[str, Any] | None) -> None:
        self.model, self.tree = model, options
        self.options = parse_options(options)
        self.reasons: list[str] = []
        self._by_key: dict[Hashable, list[Variant | Refusal]] = {}
        self._families: dict[Hashable, list[_Entry]] = {}  # Calls that differ in sizes at most.
        self._recent: list[Variant] = []
        self._last: _Habit | None = None
        self._scripted: tuple[Hashable, Variant] | None = None

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or _C._get_tracing_state():
            return self._run_traced(Call(args, kwargs))
        if (last := self._last) and not kwargs and last.is_repeated_by(args):
            return last.variant.run(args)
        tensors: list[Tensor] = []
        try:
            variant = self._find(args, kwargs, tensors)
        except (ValueError, RecursionError) as error:
            self._give_reason(error)
            variant = None
        if not isinstance(variant, Variant):
            return self._run_eagerly(args, kwargs)
        if not self._recent or self._recent[0] is not variant:
            self._recent = [variant, *(other for other in self._recent if other is not variant)]
            for other in self._recent[_FOLDED_GRAPHS:]:
                other.executable.forget()
            self._last = None
        elif not kwargs and all(type(argument) is Tensor for argument in args):
            self._last = _Habit(variant, args)
        return variant.run(tensors)

    def prepare(self, call: Call) -> None:
        """Raises ValueError where the call cannot be captured."""
        self._find(call.args, call.kwargs, [])

    def sync(self) -> None:
        for variant in self._recent:
            variant.executable.forget()

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return type(self.model).forward(self.model, *args, **kwargs)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Variant | Refusal | None:
        modes = _modes()
        if modes is None:
            return None
        rest = (
            flatten(args, tensors),
            flatten(kwargs, tensors) if kwargs else (),
            repeats(tensors) if len(tensors) > 1 else (),
            modes,
        )
        key = (rest, tuple(map(describe, tensors)))
        for variant in self._by_key.get(key, ()):
            if variant.holds():
                return variant
        with _lock:
            return self._search(key, Call(args, kwargs), tensors)

    def _search(self, key: Any, call: Call, tensors: list[Tensor]) -> Variant | Refusal:
        layout = layout_of(self.model)
        for pack in layout.packs if layout else ():
            pack.check_unanimous()
        if len(self._by_key) > _MAX_KEYS:
            self._by_key.clear()
        known = self._by_key.setdefault(key, [])
        rest, types = key
        kinds = tuple((t.dtype, t.device, t.requires_grad, t.ndim) for t in tensors)
        family = self._families.get((rest, kinds), [])
        size = sum(tensor.numel() for tensor in tensors)
        current = [entry for entry in family if entry.variant.holds() or entry.variant.renew()]
        for entry in current:
            if entry.types == types or self._stretches(entry, size, tensors):
                known += [entry.variant] * (entry.variant not in known)
                return entry.variant

        if sum(map(len, self._families.values())) >= _MAX_GRAPHS:
            raise ValueError(
                f"it already has {_MAX_GRAPHS} graphs; an argument or attribute that changes from "
                "call to call needs one for each value, unless it is a tensor"
            )
        variant: Variant | Refusal = Refusal(self.model)
        try:
            if len(current) >= _STATIC_GRAPHS:
                with contextlib.suppress(ValueError):
                    variant = self._compile(call, dynamic=True)
            if isinstance(variant, Refusal):
                variant = self._compile(call, dynamic=False)
        finally:
            self._families.setdefault((rest, kinds), []).append(_Entry(variant, types, size))
            known.append(variant)
        return variant

    @staticmethod
    def _stretches(entry: _Entry, size: int, tensors: list[Tensor]) -> bool:
        admits = getattr(entry.variant, "admits", None)
        is_near = max(size, entry.size) <= _SIZE_RANGE * min(size, entry.size)
        return admits is not None and is_near and admits(tensors)

    def _compile(self, call: Call, *, dynamic: bool, folds: bool = True) -> Variant:
        with as_reason():
            return Variant(self.model, call, self.options, dynamic=dynamic, folds=folds)

    def _give_reason(self, error: Exception) -> None:
        if self.options.strict:
            raise error
        if (reason := str(error)) not in self.reasons:
            self.reasons.append(reason)
            name = type(self.model).__name__
            warnings.warn(f"graphopt runs this call of {name} eagerly: {reason}", stacklevel=6)

    def _run_traced(self, call: Call) -> Any:
        """Lets an exporter record the optimized graph. Dynamo gets the model's own code."""
        if not torch.compiler.is_dynamo_compiling():
            state, is_script = ModeState.ambient(), bool(_C._get_tracing_state())
            # Most of an exporter's modes belong to its thread.
            with _disable_current_modes(), concurrent.futures.ThreadPoolExecutor(1) as pool:
                attempt = pool.submit(self._compile_for_export, call, state, is_script)
            try:
                variant, tensors = attempt.result(), call.tensors()
            except ValueError as error:
                self._give_reason(error)
            else:
                if is_script or variant.admits is None or variant.admits(tensors):
                    return variant.assemble(variant.executable.run_once(tensors), tensors)
        return self._run_eagerly(call.args, call.kwargs)

    def _compile_for_export(self, call: Call, state: ModeState, is_script: bool) -> Variant:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(state.grad))
            for device, dtype in state.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            if is_script:
                return self._compile_for_script(call)
            sizes = (size for tensor in call.tensors() for size in tensor.shape)
            dynamic = not all(isinstance(size, int) for size in sizes)
            return self._compile(call, dynamic=dynamic, folds=False)

    def _compile_for_script(self, call: Call) -> Variant:
        """TorchScript traces again under `no_grad`, and compares even the names of the files."""
        tensors: list[Tensor] = []
        rest = flatten((call.args, call.kwargs), tensors)
        with torch.enable_grad():
            key = rest, repeats(tensors), tuple(map(describe, tensors)), _modes()
        known = self._scripted
        if known is None or known[0] != key or torch.is_grad_enabled() or not known[1].holds():
            # Its tracer follows sizes that are read from tensors, and may get others later.
            known = self._scripted = key, self._compile(call, dynamic=True, folds=False)
        return known[1]


def _modes() -> Hashable:
    """None where something watches or transforms each op, and should see the model's own."""
    if _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active():
        return None
    device = None
    if _C._len_torch_function_stack():
        *others, last = torch.overrides._get_current_function_mode_stack()
        if others or not isinstance(last, DeviceContext):
            return None
        device = last.device
    autocast = _C._is_any_autocast_enabled() and tuple(ModeState.ambient().autocast.items())
    grad = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return grad, autocast, device, torch.get_default_dtype()


@contextlib.contextmanager
def as_reason() -> Iterator[None]:
    """Words a failure to capture as a short ValueError. Dynamo raises many kinds, at length."""
    try:
        yield
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
        places = [line for line in lines if line.startswith('File "') and "/torch/" not in line]
        raise ValueError(lines[0] + (f" ({places[-1]})" if places else "")) from error
