"""Times steps on a machine whose load may change."""

import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Step = Callable[[], Any]

_ROUND_SECONDS = 0.01
_PARTS_OF_A_ROUND = 5
_MIN_ROUNDS, _MAX_ROUNDS = 3, 41
_MIN_SECONDS = 0.5  # A shorter duel can fall within one burst of load.
_CLEAR_LEAD = 5  # Rounds won less rounds lost.
_CLEAR_RATIO = 1.25


def seconds_of(step: Step, number: int = 1) -> float:
    """Of one call, from about `number`, until any GPU has finished them.

    They run in parts and the fastest counts, since another process's turn can outlast them all.
    """
    parts = min(number, _PARTS_OF_A_ROUND)
    calls = number // parts

    def run() -> None:
        for _ in range(calls):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return min(timeit.repeat(run, number=1, repeat=parts)) / calls


def calls_per_round(step: Step) -> int:
    return max(int(_ROUND_SECONDS / seconds_of(step)), 1)


def median_seconds(step: Step, rounds: int = 9) -> float:
    step()
    number = calls_per_round(step)
    return statistics.median(seconds_of(step, number) for _ in range(rounds))


@dataclass(frozen=True)
class Duel:
    ratio: float  # The challenger's time over the holder's.
    holder_seconds: float


def duel(holder: Step, challenger: Step, deadline: float) -> Duel:
    """Runs them in turns until one clearly leads. Neighbours in time share the machine's load."""
    number = calls_per_round(challenger)
    earliest_end = time.monotonic() + _MIN_SECONDS
    times: list[float] = []
    ratios: list[float] = []
    while len(ratios) < _MAX_ROUNDS:
        order = -1 if len(ratios) % 2 else 1  # Whichever runs second finds other caches.
        old, new = [seconds_of(step, number) for step in (holder, challenger)[::order]][::order]
        times.append(old)
        ratios.append(new / old)
        lead = abs(sum(1 if ratio < 1 else -1 for ratio in ratios))
        is_far = min(ratios) > _CLEAR_RATIO or max(ratios) < 1 / _CLEAR_RATIO
        now = time.monotonic()
        is_over = is_far or lead >= _CLEAR_LEAD or now > deadline
        if is_over and len(ratios) >= _MIN_ROUNDS and now > earliest_end:
            break
    return Duel(statistics.median(ratios), statistics.median(times))
