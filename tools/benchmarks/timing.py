"""Times several steps side by side."""

import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any

_ROUNDS = 9


def take_turns(steps: Sequence[Callable[[], Any]], budget: float, rounds: int) -> list[list[float]]:
    """Each step's seconds in each round, so that a change in the machine's load hits them alike."""
    # Each gets an equal time, or a fast one would run only on the cold caches that another left.
    share = budget / (rounds * len(steps))
    counts = [max(int(share / min(timeit.repeat(step, number=1, repeat=3))), 1) for step in steps]
    pairs = list(zip(steps, counts, strict=True))
    return [[timeit.timeit(step, number=n) / n for step, n in pairs] for _ in range(rounds)]


def median_seconds(steps: Sequence[Callable[[], Any]], budget: float) -> list[float]:
    rounds = take_turns(steps, budget, _ROUNDS)
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
