"""Grows a program one call at a time. Eager PyTorch runs each, so that only valid ones stay."""

import bisect
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from generator.program import ROWS, Input, Mode, Name, Program, Rows, Size, Statement, elements

T = TypeVar("T")

_MAX_ELEMENTS = 3000
_MAX_RANK = 5
_HALVES = (torch.bfloat16, torch.float16)


class UnfitError(Exception):
    """The call does not suit its operands."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    shape: tuple[Size, ...]
    example: Tensor

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    def length(self, axis: int) -> int:
        if not -self.rank <= axis < self.rank or not isinstance(size := self.shape[axis], int):
            raise UnfitError
        return size

    def shares_memory(self, other: "Value") -> bool:
        return self.example.untyped_storage() is other.example.untyped_storage()


class Builder:
    def __init__(self, seed: int, draws: bool) -> None:
        self.random = random.Random(seed)
        self.draws = draws  # Whether the program may use random numbers.
        self.mode = Mode()
        self.values: list[Value] = []
        self.unread: dict[str, Value] = {}
        self._script: Iterator[float] = iter(())
        self.program = Program(min_rows=self.weighted({None: 7, 2: 2, 0: 1}))
        self.dtype = self.weighted(
            {torch.float32: 16, torch.float64: 2, **dict.fromkeys(_HALVES, 1)}
        )
        self.grad_chance = self.weighted({0.0: 3, 0.8: 2, 1.0: 2})
        self._scopes: list[dict[str, Any]] = [{} for _ in ROWS[: 1 + self.is_symbolic]]

    @property
    def is_symbolic(self) -> bool:
        return self.program.min_rows is not None

    def _draw(self) -> float:
        return next(self._script, None) or self.random.random()

    def chance(self, probability: float) -> bool:
        return self._draw() < probability

    def choose(self, options: Sequence[T]) -> T:
        if not options:
            raise UnfitError
        return options[int(self._draw() * len(options))]

    def weighted(self, weights: dict[T, int]) -> T:
        ends = list(itertools.accumulate(weights.values()))
        return list(weights)[bisect.bisect(ends, self._draw() * ends[-1])]

    def axis(self, rank: int) -> int:
        return self.choose(range(-rank, rank))

    @contextlib.contextmanager
    def following(self, script: Sequence[float]) -> Iterator[None]:
        """Siblings follow one script of choices, so a change to it can make any detail odd."""
        self._script = iter(script)
        try:
            yield
        finally:
            self._script = iter(())

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Runs its body in some mode, as far as it goes."""
        outer, draw = self.mode, self._draw()
        self.mode = Mode(outer.grad and draw > 0.03, outer.autocast or draw > 0.98)
        with contextlib.suppress(UnfitError):
            yield
        self.mode = outer

    def add_input(self, shape: Sequence[Size], dtype: torch.dtype, **traits: Any) -> Value:
        if elements(shape) > _MAX_ELEMENTS:
            raise UnfitError
        layout = self.weighted({"dense": 26, "reversed": 2, "gapped": 1, "expanded": 1})
        wants_grad = self.chance(self.grad_chance) and dtype.is_floating_point
        traits = {"layout": layout, "requires_grad": wants_grad, **traits}
        return self._declare(Input(f"x{len(self.program.inputs)}", tuple(shape), dtype, **traits))

    def repeat_input(self) -> Value:
        """Another input that is the very same tensor as an earlier one."""
        first = self.choose([each for each in self.program.inputs if not each.same_as])
        name = f"x{len(self.program.inputs)}"
        return self._declare(dataclasses.replace(first, name=name, same_as=first.name))

    def _declare(self, given: Input) -> Value:
        self.program.inputs.append(given)
        for scope, rows in zip(self._scopes, ROWS, strict=False):
            scope[given.name] = scope[given.same_as] if given.same_as else given.make(rows)
        value = Value(given.name, given.shape, self._scopes[0][given.name])
        self.values += [value] * (given.role == "input")
        self.program.has_halves |= given.dtype in _HALVES
        return value

    def call(self, target: str, /, *args: Any, **kwargs: Any) -> Any:
        """Returns a Value for each tensor, a list for several, and a Name for anything else."""
        read: list[str] = []

        def name_of(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            read.append(leaf.name)
            return Name(leaf.name)

        name = f"v{len(self.program.statements)}"
        args, kwargs = map_aggregate((args, kwargs), name_of)
        statement = Statement(name, target, args, kwargs, self.mode)
        try:
            results = [statement.run(scope) for scope in self._scopes]
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            raise UnfitError from error
        first, last = results[0], results[-1]
        if isinstance(first, tuple | list) and len(first) != len(last):
            raise UnfitError
        value = Value(name, _shape(first, last), first) if isinstance(first, Tensor) else None
        self.program.statements.append(statement)
        for scope, result in zip(self._scopes, results, strict=True):
            scope[name] = result
        for operand in read:
            self.unread.pop(operand, None)
        if isinstance(first, tuple | list):
            return [self.call("operator.getitem", Name(name), i) for i in range(len(first))]
        if value is None:
            return Name(name)
        self.program.has_halves |= value.dtype in _HALVES
        self.program.has_untracked_views |= first.requires_grad and not self.mode.grad
        self.values.append(value)
        self.unread[name] = value
        return value

    def sizes(self, value: Value) -> list[Any]:
        """As a model reads them."""
        shape = enumerate(value.shape)
        return [n if isinstance(n, int) else self.call(".size", value, i) for i, n in shape]

    def any_value(self) -> Value:
        """Mostly a recent one, which makes the program deep."""
        return self.choose(self.values[-6:] if self.chance(0.6) else self.values)

    def operand(self, shape: Sequence[Size], dtype: torch.dtype, **traits: Any) -> Value:
        """A new weight, or now and then one that is there already."""
        wanted = (tuple(shape), dtype)
        alike = [value for value in self.values if (value.shape, value.dtype) == wanted]
        if self.chance(0.15) and not traits.keys() & {"bound", "role"}:
            if not alike:
                return self.add_input(shape, dtype, **traits)
            return alike[0] if self.random.random() < 0.6 else self.random.choice(alike)
        is_static = all(isinstance(size, int) for size in shape)
        traits.setdefault("role", "parameter" if is_static else "input")
        return self.add_input(shape, dtype, **traits)

    def any_shape(self) -> list[Size]:
        rank = self.weighted({0: 1, 1: 2, 2: 14, 3: 9, 4: 3})
        lengths = {0: 1, 1: 4, 2: 12, 3: 10, 4: 12, 6: 6 * (rank < 4), 8: 5 * (rank < 3)}
        shape: list[Size] = [self.weighted(lengths) for _ in range(rank)]
        return [Rows(), *shape[1:]] if shape and self.is_symbolic and self.chance(0.8) else shape


def _shape(first: Tensor, last: Tensor) -> tuple[Size, ...]:
    pairs = list(zip(first.shape, last.shape, strict=False))
    is_known = all(a == b or a * ROWS[1] == b * ROWS[0] for a, b in pairs)
    if not is_known or last.numel() > _MAX_ELEMENTS or not first.ndim == last.ndim <= _MAX_RANK:
        raise UnfitError
    return tuple(a if a == b else Rows(a // ROWS[0]) for a, b in pairs)
