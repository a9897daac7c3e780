"""Parameters that are stored end to end in one, and the views that stand for them."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from graphopt._module.coverage import Coverage
from graphopt._module.write_watch import lend

REMEDY = "name it in optimize_module's exclude= to leave it unpacked"


@dataclass(eq=False)
class Pack:
    layout: "Layout" = field(repr=False)
    name: str
    members: list["Member"] = field(default_factory=list, repr=False)
    # Members that were frozen or thawed ahead of the rest, as a loop over them does.
    dissenters: set[str] = field(default_factory=set)

    @property
    def parameter(self) -> Parameter:
        return self.layout.home._parameters[self.name]  # type: ignore[return-value]

    def set_requires_grad(self, member: "Member", wanted: bool) -> None:
        if wanted == self.parameter.requires_grad:
            self.dissenters.discard(member.path)
            return
        self.dissenters.add(member.path)
        if len(self.dissenters) == len(self.members):
            self.parameter.requires_grad_(wanted)
            self.dissenters.clear()

    def check_unanimous(self) -> None:
        if self.dissenters:
            raise RuntimeError(
                f"'{min(self.dissenters)}' was frozen or thawed without the rest of its pack; do "
                "that before optimize_module, or keep them apart with its group_by= or exclude="
            )


@dataclass(eq=False)
class Member:
    pack: Pack = field(repr=False)
    path: str  # From the module that has the pack.
    index: int  # Among all the members of the layout.
    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def cut(self, whole: Tensor) -> Tensor:
        """This member's part of the pack, or of anything that has the pack's shape."""
        return whole.reshape(-1)[self.start : self.stop].view(self.shape)

    def view(self) -> Tensor:
        view = self.cut(self.pack.parameter)
        if torch.compiler.is_compiling() or type(view) is not Tensor or torch.jit.is_tracing():
            return view
        if view.grad_fn is not None:
            self.pack.layout.coverage.watch(view, 1 << self.index)
        return Slice.of(view, self)

    def detached(self, may_be_written: bool = True) -> Tensor:
        """The same memory as a storage of its own, which is saved without the rest of the pack."""
        whole = self.pack.parameter.detach()
        if type(whole) is not Tensor or whole.is_meta:
            return torch.empty(self.shape, dtype=whole.dtype, device=whole.device)
        size, offset = whole.element_size(), int(whole.storage_offset())
        storage = whole.untyped_storage()[
            (offset + self.start) * size : (offset + self.stop) * size
        ]
        if may_be_written:
            lend(whole.untyped_storage(), storage)
        return whole.new_empty(0).set_(storage).view(self.shape)


class Layout:
    """The packs that are registered on one module."""

    live: ClassVar["weakref.WeakSet[Layout]"] = weakref.WeakSet()

    def __init__(self, home: Module) -> None:
        self.home = home
        self.packs: list[Pack] = []
        self.coverage = Coverage(self)
        self.is_converting = False
        Layout.live.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Layout.live.add(self)

    def members(self) -> Iterator[Member]:
        return (member for pack in self.packs for member in pack.members)


class Slice(Tensor):
    """What a packed parameter's attribute gives: a view that answers as the parameter did."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True
    retains_grad = True  # An optimizer then takes it, and our check can name the remedy.
    member: Member

    @staticmethod
    def of(view: Tensor, member: Member) -> "Slice":
        result = view.as_subclass(Slice)
        result.member = member
        return result

    @property
    def grad(self) -> Tensor | None:
        whole = self.member.pack.parameter.grad
        return None if whole is None else self.member.cut(whole)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        pack = self.member.pack.parameter
        if pack.grad is None and value is not None:
            pack.grad = torch.zeros_like(pack)
        if pack.grad is not None:
            self.member.cut(pack.grad.detach())[...] = 0 if value is None else value.detach()

    @property
    def data(self) -> Tensor:
        return self.member.cut(self.member.pack.parameter.data)

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            self._refuse("change its shape, dtype or device alone")
        self.data.copy_(value.detach())

    @property
    def requires_grad(self) -> bool:
        pack = self.member.pack
        return pack.parameter.requires_grad != (self.member.path in pack.dissenters)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.member.pack.set_requires_grad(self.member, wanted)

    def requires_grad_(self, mode: bool = True) -> "Slice":
        self.requires_grad = mode
        return self

    def register_hook(self, hook: Any) -> NoReturn:
        self._refuse("have a hook of its own")

    register_post_accumulate_grad_hook = register_hook

    def __deepcopy__(self, memo: Any) -> Parameter:
        return Parameter(self.data.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def _refuse(self, what: str) -> NoReturn:
        raise RuntimeError(f"'{self.member.path}' is packed, so it cannot {what}; {REMEDY}")
