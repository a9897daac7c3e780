"""Registers `torch.ops.graphopt.region`, and the two ops that a compiler traces it into."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graphopt._regions.autograd import RegionCall
from graphopt._regions.region import Flags, compile_region

_library = torch.library.Library("graphopt", "FRAGMENT")


def _region(
    operands: Sequence[Tensor], body: str, parameters: Sequence[int] | None = None
) -> list[Tensor]:
    return list(RegionCall(compile_region(body), operands, parameters).run(operands))


def _forward(is_real: bool, operands: Sequence[Tensor], body: str, wanted: str) -> list[Tensor]:
    region = compile_region(body)
    return region.forward(operands, region.training(_parse(wanted)) if wanted else None, is_real)


def _backward(
    is_real: bool,
    snapshot: Tensor,
    saved: Sequence[Tensor],
    gradients: Sequence[Tensor],
    body: str,
    wanted: str,
    given: str,
) -> list[Tensor]:
    training = compile_region(body).training(_parse(wanted))
    adjoint = training.adjoint(_parse(given))
    rows = adjoint.count_rows(gradients)
    if not is_real:
        return adjoint.allocator.fake(snapshot, rows)
    found = adjoint.allocator.real(rows)
    adjoint.run(snapshot, saved, gradients, found)
    return found


@functools.lru_cache(maxsize=1024)
def _parse(flags: str) -> Flags:
    return tuple(flag == "1" for flag in flags)


def _define_kernel(schema: str, function: Callable[..., list[Tensor]]) -> None:
    name = _library.define(schema)
    _library.impl(name, functools.partial(function, True), "CPU")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(
        f"graphopt::{name}", functools.partial(function, False), lib=_library
    )


_library.define("region(Tensor[] operands, str body, int[]? parameters=None) -> Tensor[]")
_library.impl("region", _region, "CompositeImplicitAutograd")
_define_kernel("region_forward(Tensor[] operands, str body, str wanted) -> Tensor[]", _forward)
_define_kernel(
    "region_backward(Tensor snapshot, Tensor[] saved, Tensor[] gradients, str body, str wanted, "
    "str given) -> Tensor[]",
    _backward,
)

REGION = torch.ops.graphopt.region.default
