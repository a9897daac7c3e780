"""Moves parameters into packs, and lets the modules that had them answer as before.

Those modules, and the ones above them, get a subclass of their own class.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from graphopt._module.packs import REMEDY, Layout, Member, Pack
from graphopt._module.step_check import check_optimizers, retire


@dataclass(eq=False)
class Holding:
    layout: Layout
    order: list[str]  # Of the module's own parameters, before any were packed.
    members: dict[str, Member]


@dataclass(frozen=True)
class PackPlan:
    paths: list[str]
    shape: list[int]


class Holder(Module):
    _graphopt_holding: Holding

    def __getattr__(self, name: str) -> Any:
        holding = self.__dict__.get("_graphopt_holding")
        if holding is not None and name in holding.members:
            return holding.members[name].view()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        holding = self._graphopt_holding
        # While a checkpoint loads, the members are among the parameters.
        if name in holding.members and name not in self._parameters:
            if getattr(value, "member", None) is holding.members[name]:  # As after `+=`.
                return
            path = holding.members[name].path
            raise RuntimeError(f"'{path}' is packed, so it cannot be replaced; {REMEDY}")
        if hasattr(value, "device_mesh") and isinstance(value, Tensor) and name in _packs(self):
            raise RuntimeError(
                "FSDP and DTensor cannot shard packed weights, which would no longer be saved "
                "under their own names; use weights='keep'"
            )
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_holder, (plain_class(self),), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        vars(self)["_graphopt_holding"] = state["_graphopt_holding"]
        super().__setstate__(state)
        check_optimizers()

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Below the module that has the packs, these are the slices."""
        if not recurse or _packs(self):  # DDP asks each module for its own, and wants leaves.
            yield from super().named_parameters(prefix, recurse, remove_duplicate)
            return
        for path, value in original_parameters(self, prefix, remove_duplicate):
            yield path, cast(Parameter, value.view() if isinstance(value, Member) else value)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        save = functools.partial(super()._save_to_state_dict, destination, prefix, keep_vars)
        if keep_vars and torch.onnx.is_in_onnx_export():  # It finds the graph's inputs this way.
            save()
            return
        with _listing_members(self, Member.view if keep_vars else Member.detached):
            save()

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        members = self._graphopt_holding.members
        parameters = {name: member.pack.parameter for name, member in members.items()}
        views = {
            members[name]: Parameter(members[name].cut(whole.detach()), whole.requires_grad)
            for name, whole in parameters.items()
        }
        with _listing_members(self, views.__getitem__):
            super()._load_from_state_dict(*arguments, **keywords)
            loaded = {member: self._parameters[name] for name, member in members.items()}
        for member, value in loaded.items():
            if value is not None and value is not views[member]:
                _assign(member, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        layout = self._graphopt_holding.layout
        if not _packs(self):
            for member in self._graphopt_holding.members.values():
                if not layout.is_converting and _changes(fn, member.pack.parameter):
                    raise RuntimeError(
                        f"'{member.path}' is packed, so convert the whole model; or {REMEDY}"
                    )
            return super()._apply(fn, recurse)
        packed = {id(t) for pack in layout.packs for t in (pack.parameter, pack.parameter.grad)}

        def convert(tensor: Tensor) -> Tensor:
            # A memory format would apply to the pack's axes, which are not its members'.
            return fn(tensor.flatten()).view(tensor.shape) if id(tensor) in packed else fn(tensor)

        layout.is_converting = True
        try:
            return super()._apply(convert, recurse)
        finally:
            layout.is_converting = False


def _changes(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> bool:
    converted = convert(tensor.new_empty(0))
    return (converted.dtype, converted.device) != (tensor.dtype, tensor.device)


def _assign(member: Member, value: Tensor) -> None:
    """With `assign=True`, a parameter takes the checkpoint's dtype and device."""
    pack = member.pack
    whole = pack.parameter
    if (whole.dtype, whole.device) != (value.dtype, value.device):
        data = value.new_zeros(whole.shape) if whole.is_meta else whole.detach().to(value)
        pack.layout.home._parameters[pack.name] = Parameter(data, whole.requires_grad)
    member.cut(pack.parameter.detach()).copy_(value.detach())


@functools.cache
def _holder_class(base: Any) -> type[Module]:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base.__name__, (Holder, base), names)


def _new_holder(base: Any) -> Module:
    return object.__new__(_holder_class(base))


def plain_class(module: Module) -> type[Module]:
    kinds: Any = type(module).__mro__
    return next(kind for kind in kinds if not issubclass(kind, Holder))


def layout_of(module: Module) -> Layout | None:
    """That of the packs which are registered on this very module."""
    holding: Holding | None = vars(module).get("_graphopt_holding")
    return holding.layout if holding and vars(holding.layout.home) is vars(module) else None


def _packs(module: Module) -> list[str]:
    layout = layout_of(module)
    return [pack.name for pack in layout.packs] if layout else []


def _own_parameters(module: Module) -> dict[str, Parameter | Member | None]:
    """As they were before packing."""
    holding: Holding | None = vars(module).get("_graphopt_holding")
    if holding is None:
        return dict(module._parameters)
    packs = _packs(module)
    own = {name: p for name, p in module._parameters.items() if name not in packs} | holding.members
    return {name: own[name] for name in (*holding.order, *own) if name in own}


def original_parameters(
    root: Module, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, Parameter | Member]]:
    """In the order of the original model's `named_parameters`."""
    return root._named_members(
        lambda module: _own_parameters(module).items(), prefix, True, remove_duplicate
    )


@contextlib.contextmanager
def _listing_members(module: Module, make: Callable[[Member], Tensor]) -> Iterator[None]:
    """Within this, the module's parameters are the original ones."""
    parameters: dict[str, Any] = module._parameters
    members, before = cast(Holder, module)._graphopt_holding.members, dict(parameters)
    own = {k: make(v) if isinstance(v, Member) else v for k, v in _own_parameters(module).items()}
    parameters.clear()
    parameters.update(own)
    try:
        yield
    finally:
        before |= {name: value for name, value in parameters.items() if name not in members}
        parameters.clear()
        parameters.update(before)


@contextlib.contextmanager
def unpacked(root: Module, make: Callable[[Member], Tensor]) -> Iterator[None]:
    """Within this, the model is the original one, with what `make` gives as its parameters."""
    layout = layout_of(root)
    holders = [m for m in root.modules() if isinstance(m, Holder)]
    holders = [holder for holder in holders if holder._graphopt_holding.layout is layout]
    values = {member: make(member) for member in layout.members()} if layout else {}
    with contextlib.ExitStack() as stack:
        for holder in holders:
            stack.enter_context(_listing_members(holder, values.__getitem__))
        for holder in holders:
            state, kind = vars(holder), type(holder)
            stack.callback(state.update, _graphopt_holding=state.pop("_graphopt_holding"))
            stack.callback(object.__setattr__, holder, "__class__", kind)
            object.__setattr__(holder, "__class__", plain_class(holder))
        yield


def plain_copy(root: Module, memo: dict[int, Any]) -> Module:
    def make(member: Member) -> Parameter:
        return Parameter(member.detached(), member.pack.parameter.requires_grad)

    with unpacked(root, make):
        return copy.deepcopy(root, memo)


def install_packs(root: Module, plans: Sequence[PackPlan]) -> None:
    if not plans:
        return
    layout, count = Layout(root), 0
    for number, plan in enumerate(plans):
        originals = [root.get_parameter(path) for path in plan.paths]
        pack = Pack(layout, f"pack{number}_{_shared_name(plan.paths)}")
        whole = Parameter(_join(originals).view(plan.shape), originals[0].requires_grad)
        if any(original.grad is not None for original in originals):
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in originals]
            whole.grad = _join(gradients).view(plan.shape)
        for path, original in zip(plan.paths, originals, strict=True):
            start = pack.members[-1].stop if pack.members else 0
            pack.members.append(Member(pack, path, count, start, tuple(original.shape)))
            count += 1
            _move(root, pack.members[-1])
            retire(original, path, pack.members[-1].cut(whole.detach()))
        root._parameters[pack.name] = whole
        layout.packs.append(pack)
    check_optimizers()


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _shared_name(paths: list[str]) -> str:
    """What the members' names have in common, so that tests such as `"bias" in name` still hold."""
    first, *others = (path.split(".") for path in paths)
    shared = [part for part in first if not part.isdigit() and all(part in o for o in others)]
    return "_".join(shared) or "parameters"


def _move(root: Module, member: Member) -> None:
    *parents, name = member.path.split(".")
    for depth in range(len(parents) + 1):
        module = root.get_submodule(".".join(parents[:depth]))
        if not isinstance(module, Holder):
            holding = Holding(member.pack.layout, list(module._parameters), {})
            vars(module)["_graphopt_holding"] = holding
            module.__class__ = _holder_class(cast(Any, type(module)))
    cast(Holder, module)._graphopt_holding.members[name] = member
    del module._parameters[name]
