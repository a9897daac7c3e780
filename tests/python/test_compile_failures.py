"""An internal error costs the optimization and nothing else. A user's error always raises."""

import subprocess
import warnings

import pytest
import torch
import torch.nn.functional as F

import build_tree
import graphopt
from compiling import ALWAYS, BACKENDS, compiled, watching
from graphopt import _core
from graphopt._live import editor, optimizer
from workloads.agreement import expect_agreement
from workloads.models import MODELS

LENIENT = {"profit": "always"}


def towers():
    return MODELS["towers"](width=3)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(optimizer, "_has_warned", False)


@pytest.fixture
def broken_core(monkeypatch):
    def run(*_):
        raise RuntimeError("a fault for the test")

    monkeypatch.setattr(_core.Document, "run", run)


@pytest.mark.parametrize("backend", BACKENDS)
def test_failure_warns_once_and_the_model_still_runs(backend, broken_core):
    with warnings.catch_warnings(record=True) as caught, watching() as seen:
        warnings.simplefilter("always")
        expect_agreement(towers, compiled(backend, LENIENT))
    (message,) = [str(w.message) for w in caught if "graphopt" in str(w.message)]
    assert "a fault for the test" in message
    assert "GRAPHOPT_ARTIFACTS" in message
    assert [graph.after == graph.before for graph in seen] == [True, True]


@pytest.mark.parametrize("backend", BACKENDS)
def test_strict_raises(backend, broken_core):
    model, inputs = towers()
    with pytest.raises(RuntimeError, match="a fault for the test"), watching():
        compiled(backend, ALWAYS)(model)(*inputs)


def test_failure_half_way_through_the_edits_leaves_no_trace(monkeypatch):
    def find_target(name, find=editor.find_target):
        assert "tanh" not in name and "relu" not in name, "a fault for the test"
        return find(name)

    monkeypatch.setattr(editor, "find_target", find_target)
    original = torch.export.export(*towers())
    with pytest.warns(RuntimeWarning, match="a fault for the test"):
        result = graphopt.optimize(original, LENIENT)
    assert str(result.graph) == str(original.graph)


def test_reproducer_repeats_the_run_without_the_model(broken_core, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHOPT_ARTIFACTS", str(tmp_path))
    model, inputs = towers()
    with pytest.warns(RuntimeWarning, match=f"A reproducer is in {tmp_path}"):
        compiled(options=LENIENT | {"passes": ["cleanup", "batch"]})(model)(*inputs)
    for stage in ("pre_grad", "post_grad"):
        (folder,) = tmp_path.glob(f"rank0/*/{stage}")
        assert "a fault for the test" in (folder / "error.txt").read_text()
        path = {"PATH": str(build_tree.COMMAND.parent)}
        run = subprocess.run(["/bin/sh", "command.sh"], cwd=folder, env=path, capture_output=True)
        assert run.returncode == 0, run.stderr
        assert (b"batch_linear" in run.stderr) == (stage == "pre_grad")


def test_artifacts_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match=f"{tmp_path}/file"):
        compiled(options={"artifacts": tmp_path / "file"})(F.relu)(torch.ones(1))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"batch_liner": False}, "did you mean 'batch_linear'"),
        ({"strcit": True}, "did you mean 'strict'"),
        ({"profit": "allways"}, "always"),
        ({"passes": ["normalise"]}, "did you mean 'normalize'"),
        ({"activation_quantization": {"size_mb": 0}}, "did you mean '.*size_in_mb'"),
        ({"pre_grad_fusion_options": {"batch_lineer": {}}}, "did you mean 'batch_linear'"),
        ({"max_rounds": None}, "option 'max_rounds'"),
    ],
)
def test_bad_option_raises_without_strict(backend, options, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        compiled(backend, options)(F.relu)(torch.ones(1))


def test_misspelt_option_of_inductors_gets_a_suggestion_too():
    with pytest.raises(ValueError, match="did you mean 'max_autotune'"):
        graphopt.inductor_options({"max_autotun": True})


def test_inductors_options_are_checked_as_it_checks_them():
    assert graphopt.inductor_options({"max-autotune": True})["max_autotune"] is True
    with pytest.raises(RuntimeError, match="max_autotune"):
        graphopt.inductor_options({"max_autotune": "false"})


@pytest.mark.parametrize("settings", [{"mode": "max-autotune"}, {"options": {"freezing": True}}])
def test_eager_backend_says_what_is_inductors(settings):
    with pytest.raises(RuntimeError, match="is Inductor's"):
        torch.compile(F.relu, backend="graphopt_eager", **settings)(torch.ones(1))
