"""Whole models are captured, checked with every result compared, and trained as in eager."""

import pytest

import graphopt
from support import callable_like, run_command
from workloads.agreement import expect_agreement
from workloads.architectures import ARCHITECTURES
from workloads.other_architectures import OTHER_ARCHITECTURES

MODELS = ARCHITECTURES | OTHER_ARCHITECTURES


@pytest.mark.parametrize("name", MODELS)
def test_model_is_checked_and_has_pytorchs_gradients(name, tmp_path):
    def through_files(model, inputs):
        graph, optimized = tmp_path / "model.json", tmp_path / "optimized.json"
        program = graphopt.capture(model, inputs)
        program.save(graph)
        assert len(run_command("verify", graph).stdout.splitlines()) == 1
        for flags in ([], ["--training"]):
            report = run_command("opt", graph, "-o", optimized, "--check", *flags)
            assert "unchecked" not in report.stderr
        return callable_like(program, inputs, graphopt.load(optimized).to_fx())

    expect_agreement(MODELS[name], through_files)
