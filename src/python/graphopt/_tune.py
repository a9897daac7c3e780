"""`tune`: times the alternatives to the cost model's decisions, and writes down the fastest."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from graphopt import _core
from graphopt._candidates import BACKENDS, Bench, Candidate
from graphopt._capture import Inputs
from graphopt._options import Options, parse_options
from graphopt._spelling import check_spelling
from graphopt._timing import duel, median_seconds

_POLICIES = ("estimate", "always", "never")
_MARGIN = 0.98  # A smaller gain may be noise.


def tune(
    model: Callable[..., Any],
    example_inputs: Inputs,
    table: str | os.PathLike[str] | None = None,
    *,
    seconds: float = 60,
    backend: str = "graphopt_eager",
    training: bool = False,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Measures which rewrites pay on this machine, and adds the decisions to a tuning table.

    Decisions that the table already holds are not measured again.

    Args:
        table: By default the option `tuning_table`, or else `graphopt-tuning.yaml`.
        seconds: No candidate starts after this time, except "rewrite everything" and "nothing".
        training: Time the forward and the backward. Otherwise gradients are off.

    Returns:
        `options` with the table among them, for `torch.compile` or `optimize`.
    """
    from tqdm.auto import tqdm

    check_spelling("backend", backend, BACKENDS)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and not negative, got {seconds!r}")
    options = dict(options or {})
    parsed, path, log = _core.guarding_files(lambda: _open_files(table, options, backend))
    files = _core.Files(parsed.plugins.context, [("tuning_table", path)])

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    bar_format = "{l_bar}{bar}| {n:.0f}/{total:.0f} s{postfix}"
    with (
        torch.random.fork_rng(gpus),
        tqdm(
            total=max(seconds, 1), desc="tuning", bar_format=bar_format, leave=False, disable=None
        ) as bar,
        contextlib.closing(
            Bench(model, example_inputs, backend, options, files, training)
        ) as bench,
    ):
        search = _Search(bench, files.decisions(), seconds, bar)
        search.run()
    _core.add_decisions(path, search.best.met)
    name = getattr(model, "__name__", type(model).__name__)
    print(log.record(search.describe(name), search.ranking()), end="", file=sys.stderr)
    return options | {"tuning_table": path}


def _open_files(
    table: str | os.PathLike[str] | None, options: dict[str, Any], backend: str
) -> tuple[Options, str, _core.TuningLog]:
    """A file that cannot or must not be written shows before any time is spent."""
    without_table = options | {"tuning_table": ""}  # It may not exist yet.
    parsed = parse_options(without_table, generates_code=backend == "graphopt")
    path = _choose_path(table or options.get("tuning_table"), parsed.pairs)
    if parsed.settings["profit"] == "always":
        raise ValueError("option 'profit' is 'always', which leaves nothing to tune")
    _core.add_decisions(path, {})
    return parsed, path, _core.TuningLog()


def _choose_path(table: str | os.PathLike[str] | None, pairs: list[tuple[str, str]]) -> str:
    configured = [value for key, value in pairs if key == "tuning_table" and value]
    path = os.fspath(table or ["graphopt-tuning.yaml", *configured][-1])
    if path.startswith("{") or "\n" in path:
        raise ValueError("tune writes to its table, so that must be a file's name, and not YAML")
    return os.path.abspath(path)


class _Search:
    """Climbs from the cost model's plan: all decisions at once, then each pass's, then each one."""

    def __init__(self, bench: Bench, known: dict[str, str], seconds: float, bar: Any) -> None:
        self._bench, self._known, self._bar = bench, known, bar
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self._tried: list[Candidate] = []
        self._was_cut_short = False
        self.best = Candidate("the cost model's choices", known, "estimate")
        self.choices: dict[Candidate, float] = {}  # Seconds a step, on the scale of the first.

    def run(self) -> None:
        self._compile(self.best)
        if not self._open_decisions():
            return
        for name, policy in (("rewrite everything", "always"), ("rewrite nothing", "never")):
            self._challenge(Candidate(name, self._known, policy))
        for candidate in self._variations():
            if time.monotonic() > self._deadline:
                self._was_cut_short = True
                break
            self._challenge(candidate)
        if not self.choices:  # Every policy gives the same graph.
            self.choices[self.best] = median_seconds(self._step_of(self.best), rounds=3)

    def describe(self, model: str) -> str:
        ending = "; the time ran out" if self._was_cut_short else ""
        return (
            f"{model}: {len(self._open_decisions())} of {len(self.best.met)} decisions are new; "
            f"{len(self.choices)} choices timed in {time.monotonic() - self._start:.0f} s{ending}"
        )

    def ranking(self) -> list[tuple[str, str, float | None]]:
        if not self.choices:
            return [("the table as it is", "nothing to measure", None)]
        best = self.choices[self.best]
        ranked = sorted(self.choices.items(), key=lambda each: (each[0] is not self.best, each[1]))
        return [
            (
                candidate.name,
                "chosen" if candidate is self.best else f"{each / best:.2f}x as long",
                each,
            )
            for candidate, each in ranked
        ]

    def _open_decisions(self) -> list[str]:
        return [name for name in self.best.met if name not in self._known]

    def _variations(self) -> Iterator[Candidate]:
        """Each starts from the best so far, which may have brought up further decisions."""
        done: set[str] = set()
        while True:
            names = self._open_decisions()
            passes = [name.partition(": ")[0] for name in names]
            subject = next((each for each in (*passes, *names) if each not in done), None)
            if subject is None:
                return
            done.add(subject)
            for policy in _POLICIES:
                changes = {n: policy for n in names if subject in (n, n.partition(": ")[0])}
                policies = self._known | self.best.met | changes
                yield Candidate(f"{policy} {subject}", policies, self.best.otherwise)

    def _challenge(self, candidate: Candidate) -> None:
        if any(self._bench.gives_the_same(candidate, earlier) for earlier in self._tried):
            return
        self._compile(candidate)
        result = duel(self._step_of(self.best), self._step_of(candidate), self._deadline)
        self.choices[candidate] = result.ratio * self.choices.setdefault(
            self.best, result.holder_seconds
        )
        loser = candidate
        if result.ratio < _MARGIN:
            loser, self.best = self.best, candidate
        loser.compiled.clear()

    def _compile(self, candidate: Candidate) -> None:
        self._bar.n = min(time.monotonic() - self._start, self._bar.total)
        self._bar.set_postfix_str(f"candidate {len(self._tried) + 1}: {candidate.name[:40]}")
        self._bench.start(candidate)
        self._tried.append(candidate)

    def _step_of(self, candidate: Candidate) -> Callable[[], None]:
        return functools.partial(self._bench.step, candidate)
