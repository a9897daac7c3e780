"""A compiled body, and the tensors that its forward and backward make."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphopt import _core
from graphopt._thread_pool import parallel_for_address
from graphopt._to_fx import build_module
from graphopt._torch import empty_strided_cpu

Flags = tuple[bool, ...]  # One for each operand, or for each result.

_MAX_ADJOINTS = 64  # A loop may draw another subset of the results on each step.
_MAX_BATCH_SIZES = 8


@functools.cache
def runner() -> _core.Runner:
    return _core.Runner(Tensor.__dlpack_c_exchange_api__, parallel_for_address())


@dataclass(frozen=True)
class Signature:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    row_axis: int | None

    @staticmethod
    def of(dtype: str, sizes: list[int]) -> "Signature":
        return Signature(getattr(torch, dtype), (*sizes,), sizes.index(-1) if -1 in sizes else None)

    def shape(self, rows: int) -> tuple[int, ...]:
        axis, sizes = self.row_axis, self.sizes
        return sizes if axis is None else (*sizes[:axis], rows, *sizes[axis + 1 :])

    def count_rows(self, tensor: Tensor) -> int:
        if tensor.ndim != len(self.sizes):
            raise ValueError(f"the region needs {len(self.sizes)} axes, not {list(tensor.shape)}")
        return tensor.size(self.row_axis or 0)

    def layout(self, rows: int) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        shape = self.shape(rows)
        strides = (math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))
        return shape, tuple(strides), self.dtype


class Allocator:
    """Makes a contiguous tensor for each signature."""

    def __init__(self, signatures: Sequence[Signature]) -> None:
        self._signatures = signatures
        self._layouts = functools.lru_cache(_MAX_BATCH_SIZES)(
            lambda rows: [each.layout(rows) for each in signatures]
        )

    def real(self, rows: int) -> list[Tensor]:
        """In a third of the time that the dispatcher takes."""
        return list(itertools.starmap(empty_strided_cpu, self._layouts(rows)))

    def fake(self, like: Tensor, rows: int) -> list[Tensor]:
        return [like.new_empty(each.shape(rows), dtype=each.dtype) for each in self._signatures]


class Compiled:
    """Raises ValueError unless the runtime takes the body."""

    def __init__(self, text: str) -> None:
        self.text, self.body = text, _core.Body(text)
        self.operands = list(itertools.starmap(Signature.of, self.body.operands()))
        self.results = list(itertools.starmap(Signature.of, self.body.results()))
        self.row_operands = [i for i, each in enumerate(self.operands) if each.row_axis is not None]
        self._allocator = Allocator(self.results)
        self._trainings: dict[Flags, Training] = {}

    @functools.cached_property
    def plain(self) -> Callable[..., Sequence[Tensor]]:
        """The same calls, on PyTorch's kernels."""
        return build_module(json.loads(self.body.graph()), {})

    def training(self, is_wanted: Flags) -> "Training":
        if (training := self._trainings.get(is_wanted)) is None:
            training = self._trainings[is_wanted] = Training(self, is_wanted)
        return training

    def forward(
        self, operands: Sequence[Tensor], training: "Training | None", is_real: bool = True
    ) -> list[Tensor]:
        """For training, the snapshot follows the results. For fake tensors it only allocates."""
        if len(operands) != len(self.operands):
            raise ValueError(f"the region has {len(self.operands)} operands, not {len(operands)}")
        first = operands[self.row_operands[0]]
        rows = self.operands[self.row_operands[0]].count_rows(first)
        results = self._allocator.real(rows) if is_real else self._allocator.fake(first, rows)
        if training:
            results.append(first.new_empty(training.snapshot_size(rows), dtype=torch.float32))
        if is_real:
            stashing = training.stashing if training else None
            runner().forward(self.body, stashing, operands, results, torch.get_num_threads())
        return results


class Training:
    """What a region keeps and computes for the gradients of some operands.

    Its backward repeats the forward from a snapshot, which has the operands and the dearest
    activations. So a later write changes no more than it does in eager PyTorch.
    """

    def __init__(self, region: Compiled, is_wanted: Flags) -> None:
        self.region, self.is_wanted = region, is_wanted
        self.stashing = region.body.train(is_wanted)
        self.adjoint = functools.lru_cache(_MAX_ADJOINTS)(functools.partial(Adjoint, self))
        whole = self.stashing.whole
        self.is_saved, self.is_result_saved = whole.is_saved, whole.is_result_saved
        self.takes_gradient = whole.takes_gradient
        pairs = zip(is_wanted, self.is_saved, strict=True)
        self.is_wanted_but_unsaved = [wanted and not saved for wanted, saved in pairs]
        self._stash_floats = self.stashing.stash_floats
        self._weight_floats = sum(math.prod(o.sizes) for o in region.operands if o.row_axis is None)

    def snapshot_size(self, rows: int) -> int:
        return self._stash_floats * _count_tiles(rows) + self._weight_floats

    def copies(self, snapshot: Tensor, rows: int) -> list[Tensor]:
        """Of the operands."""
        tiles, copies = _count_tiles(rows), []
        start = self._stash_floats * tiles
        elements = self._stash_floats // _core.TILE_ROWS
        stash = snapshot[:start].view(tiles, elements, _core.TILE_ROWS)
        for i, each in enumerate(self.region.operands):
            row_shape = [size for size in each.sizes if size != -1]
            count = math.prod(row_shape)
            if each.row_axis is None:
                copy, start = snapshot[start : start + count].view(row_shape), start + count
            elif (place := self.stashing.place_of(i)) is None:  # Nothing reads it.
                copy = snapshot.new_zeros(each.shape(rows))
            else:
                padded = stash[:, place : place + count].mT.flatten(0, 1)
                copy = padded[:rows].unflatten(1, [*row_shape, 1])[..., 0].movedim(0, each.row_axis)
            copies.append(copy.to(each.dtype).contiguous())
        return copies


class Adjoint:
    """The backward from the gradients of some results."""

    def __init__(self, training: Training, is_given: Flags) -> None:
        region = training.region
        self._body, self._training = region.body, training.stashing
        self.compiled = region.body.differentiate(training.is_wanted, is_given)
        self.is_reached = self.compiled.is_reached
        self._first_given = region.results[is_given.index(True)]
        self.allocator = Allocator(list(itertools.compress(region.operands, self.is_reached)))

    def count_rows(self, gradients: Sequence[Tensor]) -> int:
        return self._first_given.count_rows(gradients[0])

    def run(
        self,
        snapshot: Tensor,
        saved: Sequence[Tensor],
        gradients: Sequence[Tensor],
        found: Sequence[Tensor],
    ) -> None:
        rows, tensors = self.count_rows(gradients), (snapshot.contiguous(), saved, gradients, found)
        threads = torch.get_num_threads()
        runner().backward(self._body, self._training, self.compiled, rows, *tensors, threads)


def _count_tiles(rows: int) -> int:
    return (rows + _core.TILE_ROWS - 1) // _core.TILE_ROWS


compile_region = functools.lru_cache(maxsize=1024)(Compiled)
