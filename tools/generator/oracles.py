"""Two judges of an optimized program: the reference evaluator, and eager PyTorch."""

import copy
import hashlib
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import graphopt
from generator.motifs import generate
from generator.options import Pairs, choose_options
from generator.pairs import with_a_value_saved_twice
from generator.program import ROWS, Program, Statement
from graphopt import _core
from workloads.agreement import expect_agreement

Function = Callable[..., Sequence[Tensor]]
_CONTEXT = _core.Context([])


@dataclass
class Finding:
    seed: int
    faults: list[str] = field(default_factory=list)
    skipped: str | None = None  # Why nothing could be compared.
    remarks: list[tuple[str, str, bool]] = field(default_factory=list)  # Pass, code, applied.
    digest: str = ""  # Of the optimized graph.


def _try_rewrite(text: str, options: Pairs, seed: int) -> _core.RewriteTrial:
    try:
        if dict(options).get("training") == "true" and seed % 3 == 0:
            pair = _CONTEXT.try_rewrite(text, [("passes", "differentiate")]).graph()
            return _CONTEXT.try_rewrite(with_a_value_saved_twice(pair, seed), options)
        return _CONTEXT.try_rewrite(text, options)
    except ValueError as error:
        if str(error).startswith("cannot legalize"):
            return _try_rewrite(text, [*options, ("legalize", "")], seed)
        if not str(error).startswith("cannot differentiate"):
            raise
        return _try_rewrite(text, [*options, ("training", "false")], seed)


def _optimize(finding: Finding, program: Program, for_evaluator: bool) -> _core.RewriteTrial | None:
    options = choose_options(finding.seed, for_evaluator)
    try:
        trial = _try_rewrite(program.to_json(), options, finding.seed)
    except (ValueError, RuntimeError) as error:
        finding.faults.append(f"optimizing raised: {error}")
        return None
    # Only the passes of `settle` run until nothing is left.
    settles = not dict(options).keys() & {
        "passes",
        "pack_weights",
        "fp8_linear.size_in_mb",
        "fuse_tiles",
        "legalize",
        "memory_budget",
    }
    finding.remarks = trial.remarks()
    # Each run may raise the peak of memory by the same share.
    settles &= all(code != "needs-memory" for _, code, _ in finding.remarks)
    finding.faults += [f for f in trial.flaws() if settles or not f.startswith("a second run")]
    finding.digest = hashlib.sha256(trial.graph().encode()).hexdigest()
    return trial


def judge_by_evaluator(seed: int) -> Finding:
    finding = Finding(seed)
    if trial := _optimize(finding, generate(seed, for_evaluator=True), for_evaluator=True):
        finding.faults += trial.differences()
        finding.skipped = None if trial.compared() else "the evaluator compared nothing"
    return finding


def judge_by_eager(seed: int) -> Finding:
    finding, program = Finding(seed), generate(seed, for_evaluator=False)
    trial = _optimize(finding, program, for_evaluator=False)
    if trial is None:
        return finding
    text = trial.graph()
    optimized, is_pair = _as_function(program, text), '"backward"' in text
    # A pack and a pair send back zeros for the results that a loss leaves out.
    losses: list[int | None] = [None] if is_pair or '"members"' in text else [None, seed]
    sizes = {None: ROWS[:1], 2: (*ROWS, 2), 0: (*ROWS, 1, 0)}[program.min_rows]
    if is_pair and any(map(_is_special_at_0_or_1, program.statements)):
        sizes = tuple(rows for rows in sizes if rows > 1)
    if is_pair and program.has_untracked_views:
        optimized = _with_eager_flags(program, optimized)
    finding.skipped = "eager PyTorch raises"
    for rows in sizes:
        for loss in losses:
            try:
                if _compare(program, optimized, rows, loss):
                    finding.skipped = None
            except Exception as error:
                finding.faults.append(f"with {rows} rows: {type(error).__name__}: {error}")
                return finding
    return finding


def _is_special_at_0_or_1(statement: Statement) -> bool:
    """docs/training.md lists how a pair differs at those sizes."""
    if statement.target == "torch.nn.functional.dropout":
        return not statement.mode.grad
    return statement.target in (".contiguous", "torch.nn.functional.batch_norm")


def backward_runs(results: Sequence[Tensor]) -> bool:
    roots = [result for result in results if result.requires_grad]
    try:
        torch.autograd.backward(roots, [*map(torch.ones_like, roots)])
    except RuntimeError:  # A write has spoilt what it needs, or a root is a view under no_grad.
        return False
    return True


def _compare(program: Program, optimized: Function, rows: int, loss: int | None) -> bool:
    """False if the original does not run."""
    original, optimized = _for_loss(program, loss), _for_loss(optimized, loss)
    try:
        results = original(*program.make_inputs(rows))
    except (RuntimeError, IndexError, ValueError):
        return False
    if not backward_runs(results):
        original, optimized = _without_backward(original), _without_backward(optimized)
    expect_agreement(
        lambda: (original, program.make_inputs(rows)),
        lambda *_: optimized,
        autocast=program.has_halves,
        shakes=program.has_halves,
    )
    return True


def _for_loss(function: Function, loss: int | None) -> Function:
    """Detaches the results that this loss leaves out."""

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        rng = random.Random(loss)
        return [x.detach() if rng.random() < 0.5 else x for x in function(*inputs)]

    return function if loss is None else call


def _with_eager_flags(program: Program, pair: Function) -> Function:
    """A pair's result requires no gradient where it would pass none on: docs/training.md."""

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        flags = [result.requires_grad for result in program(*copy.deepcopy(inputs))]
        results = zip(pair(*inputs), flags, strict=True)
        return [x.detach().requires_grad_() if f and not x.requires_grad else x for x, f in results]

    return call


def _without_backward(function: Function) -> Function:
    return lambda *inputs: [result.detach() for result in function(*inputs)]


def _as_function(program: Program, text: str) -> Function:
    """Takes the original's inputs."""
    document, module = json.loads(text), graphopt.Program(text).to_fx()
    nodes = [n for n in document.get("forward", document)["nodes"] if n["op"] == "placeholder"]

    def call(*inputs: Tensor) -> Any:
        given = {each.name: x for each, x in zip(program.inputs, inputs, strict=True)}

        def pack(node: Any) -> Tensor:
            members = [given[name].flatten() for name in node["members"]]
            return torch.cat(members).view(node["type"]["shape"])

        return module(*(pack(n) if "members" in n else given[n["name"]] for n in nodes))

    return call
