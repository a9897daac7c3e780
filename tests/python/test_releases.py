"""Each way in runs once on the oldest PyTorch too, and one that lacks a name is refused."""

import copy
import subprocess
import sys

import pytest
import torch

import build_tree
import graphopt
from modules import WEIGHTS, Heads, assert_close, assert_same_step, count_products, optimized, rows

pytestmark = pytest.mark.smoke


@pytest.mark.parametrize("backend", ["graphopt", "graphopt_eager"])
def test_a_backend_trains(backend):
    model = Heads()
    (ours := copy.deepcopy(model)).compile(backend=backend, options={"strict": True})
    assert_same_step(ours, model, rows())
    assert count_products(ours, rows()) <= 2


@WEIGHTS
def test_an_optimized_module_trains_at_many_sizes(weights):
    models = optimized(model := Heads(), weights=weights), model
    optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in models]
    for count in range(2, 9):
        assert_same_step(*models, rows(count))
        for optimizer in optimizers:
            optimizer.step()
    assert count_products(models[0], rows()) == 2


@pytest.mark.parametrize("training", [False, True])
def test_a_captured_program_runs(training):
    model, x = Heads(), rows()
    program = graphopt.optimize(graphopt.capture(model, (x,), training=training))
    assert_close(program.to_fx()(*program.example_inputs), (model(x),))


def test_an_exported_program_runs():
    model, x = Heads(), rows()
    ours = graphopt.optimize(torch.export.export(model, (x,)), {"strict": True}).module()
    assert_close(ours(x), model(x))
    assert count_products(ours, x) == 2


@pytest.mark.parametrize("name", ["torch._C._storage_id", "torch.nn.Module._compiled_call_impl"])
def test_a_release_that_lacks_a_private_name_is_refused(name):
    script = f"import build_tree, torch; del {name}; import graphopt"
    folder = build_tree.REPOSITORY / "tools"
    run = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    last = run.stderr.splitlines()[-1]
    assert last.startswith("ImportError: graphopt supports PyTorch 2.11 to 2.16")
    assert name.rpartition(".")[2] in last
