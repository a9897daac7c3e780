"""Judges a generated model under `torch.compile` and `optimize_module`, beside eager PyTorch."""

import functools
import random
from typing import Any

import torch

import graphopt
from generator.model import as_model
from generator.motifs import generate
from generator.oracles import Finding, backward_runs
from generator.program import ROWS, Program
from workloads.agreement import Rewrite, expect_agreement


def choose_tree(seed: int) -> dict[str, Any]:
    rng = random.Random(f"tree {seed}")
    chances = {("profit", "always"): 0.5, ("memory_budget", "min"): 0.2}
    return dict(pair for pair, chance in chances.items() if rng.random() < chance)


def _compare(program: Program, rewrite: Rewrite, gradients: bool) -> str | None:
    torch.compiler.reset()
    try:
        expect_agreement(
            functools.partial(as_model, program, ROWS[0]),
            rewrite,
            gradients=gradients,
            autocast=program.has_halves,
            shakes=program.has_halves,
        )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _judge(seed: int, ours: Rewrite, stock: Rewrite) -> Finding:
    finding, program = Finding(seed), generate(seed, for_evaluator=False)
    gradients = seed % 4 > 0 and backward_runs(program(*program.make_inputs(ROWS[0])))
    if fault := _compare(program, ours, gradients):
        if _compare(program, stock, gradients):
            finding.skipped = "it differs without graphopt too"
        else:
            finding.faults.append(fault)
    return finding


def judge_backend(seed: int) -> Finding:
    def compiling(**settings: Any) -> Rewrite:
        return lambda model, _: torch.compile(model, dynamic=seed % 5 == 0, **settings)

    ours = compiling(backend="graphopt_eager", options=choose_tree(seed) | {"strict": True})
    return _judge(seed, ours, compiling(backend="aot_eager"))


def judge_module(seed: int) -> Finding:
    def optimize(model: Any, inputs: tuple[Any, ...]) -> Any:
        settings: Any = {"weights": "packed" if seed % 3 == 0 else "keep"}
        return graphopt.optimize_module(model, inputs, options=choose_tree(seed), **settings)

    return _judge(seed, optimize, lambda model, _: model)
