"""`graphopt.tune`, its table and its log. A stand-in for the clock makes the winner certain."""

import copy
import functools
import gc
import json
import re
import resource
import sys
import timeit
import types
import warnings
from unittest import mock

import pytest
import torch

import graphopt
from compiling import watching
from graphopt import _candidates, _compat, _core, _timing
from support import read_json, run_command
from workloads.models import critics


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAPHOPT_OPTIONS", "fuse_tiles=false")  # Most of these count batched calls.


def time_by(monkeypatch, cost):
    """A step takes as long as `cost` says of the names of the ATen calls that it makes."""
    timed = {}

    def seconds_of(step, _number=1):
        if step not in timed:
            with torch.autograd.profiler.profile() as profile:
                step()
            timed[step] = cost([event.name for event in profile.function_events])
        return timed[step]

    monkeypatch.setattr(_timing, "seconds_of", seconds_of)
    return timed


def products(calls):
    return sum(bool(re.search(r"mm\b", str(call))) for call in calls)


def products_under(options, model, inputs):
    torch.compiler.reset()
    with watching() as seen, torch.no_grad():
        result = torch.compile(model, backend="graphopt_eager", options=options)(*inputs)
        torch.testing.assert_close(result, model(*inputs))
    return products(seen[-1].after)


def test_the_faster_choice_is_obeyed_and_not_measured_again(tmp_path, monkeypatch):
    model, inputs = critics(width=4, batch=8)
    assert products_under({}, model, inputs) == 3
    timed = time_by(monkeypatch, lambda calls: 100 - products(calls))  # Batching is slow here.
    options = graphopt.tune(model, inputs, "t.yaml", options={"strict": True})
    assert timed and options == {"strict": True, "tuning_table": str(tmp_path / "t.yaml")}
    assert products_under(options, model, inputs) == 12

    with torch.no_grad():
        graphopt.capture(model, inputs).save("model.json")
    run = run_command("opt", "model.json", "--table", "t.yaml", "--check")
    assert re.search(r"batch_linear +0 applied; declined \d+ tuned-off", run.stderr)

    table = (tmp_path / "t.yaml").stat()
    timed.clear()
    graphopt.tune(model, inputs, "t.yaml")
    assert not timed and (tmp_path / "t.yaml").stat().st_ino == table.st_ino

    text = (tmp_path / "t.yaml").read_text()
    graphopt.tune(*critics(width=4, batch=16), "t.yaml", seconds=0)
    assert timed and set(text.splitlines()) < set((tmp_path / "t.yaml").read_text().splitlines())


@pytest.mark.parametrize("weights", ["keep", "packed"])
def test_optimize_module_obeys_the_table_and_the_configuration(weights, tmp_path, monkeypatch):
    def products_in_module(options):
        model, inputs = critics(width=4, batch=8)
        with torch.no_grad():
            expected = model(*inputs)
            fast = graphopt.optimize_module(model, inputs, weights=weights, options=options)
            with torch.autograd.profiler.profile() as profile:
                torch.testing.assert_close(fast(*inputs), expected)
        return products(event.name for event in profile.function_events)

    time_by(monkeypatch, lambda calls: 100 - products(calls))
    options = graphopt.tune(*critics(width=4, batch=8), "t.yaml", options={"strict": True})
    assert (products_in_module({}), products_in_module(options)) == (3, 12)
    (tmp_path / "site.yaml").write_text("tuning_table: t.yaml")
    monkeypatch.setenv("GRAPHOPT_CONFIG", "site.yaml")
    assert products_in_module({}) == 12


def test_it_finds_that_batching_beats_a_region(monkeypatch):
    monkeypatch.delenv("GRAPHOPT_OPTIONS")
    model, inputs = critics(width=4, batch=8)
    assert products_under({}, model, inputs) == 0
    time_by(monkeypatch, lambda calls: 10 + products(calls) + 5 * (products(calls) == 0))
    assert products_under(graphopt.tune(model, inputs, "t.yaml"), model, inputs) == 3


def test_a_table_for_other_shapes_is_not_passed_over_in_silence():
    table = '{decisions: {"batch: 2 x exp(f32[4])": never}}'
    fast = torch.compile(
        lambda x, y: x.exp() * y.exp(),
        backend="graphopt_eager",
        options={"tuning_table": table},
        dynamic=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphopt")
        fast(torch.ones(4), torch.ones(4))
    with pytest.warns(UserWarning, match=re.escape('such as "batch: 2 x exp(f32[5])"')):
        fast(torch.ones(5), torch.ones(5))


@pytest.mark.filterwarnings("ignore:.*generates no kernels")
def test_it_adds_to_the_table_in_force_and_runs_with_its_settings(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text("matmuls:\n- {op: mm, BLOCK_M: 32}\n")
    monkeypatch.setenv("GRAPHOPT_OPTIONS", "tuning_table=mine.yaml fuse_tiles=false")
    backend = mock.Mock(wraps=_candidates.compile_eagerly)
    monkeypatch.setitem(_candidates.BACKENDS, "graphopt_eager", backend)
    graphopt.tune(*critics(width=2, batch=2), seconds=0)
    assert [each.name for each in tmp_path.iterdir()] == ["mine.yaml"]
    assert '\nversion: 1\ndecisions:\n  "batch: ' in (tmp_path / "mine.yaml").read_text()
    tables = [call.args[2]["tuning_table"] for call in backend.call_args_list]
    assert len(tables) > 1 and all("{op: mm, BLOCK_M: 32}" in table for table in tables)


def test_it_creates_the_table_that_a_configuration_names(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/all.yaml").write_text("tuning_table: new.yaml")
    graphopt.tune(*critics(width=2, batch=2), seconds=0, options={"config": "site/all.yaml"})
    assert '"batch: ' in (tmp_path / "site/new.yaml").read_text()


def test_a_terminal_shows_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    graphopt.tune(*critics(width=2, batch=2), seconds=0)
    assert re.search(r"\rtuning: +\d+%.*candidate 2: rewrite", capsys.readouterr().err)


def two_kinds(x, y, u, v):
    torch._dynamo.graph_break()
    waves = x.sin() + (x + 1).sin()
    torch._dynamo.graph_break()
    return waves, y.exp() * u.exp() * v.exp()


def test_it_finds_a_mixture_that_beats_everything_and_nothing(tmp_path, monkeypatch, capsys):
    time_by(monkeypatch, lambda calls: 10 + calls.count("aten::exp") - calls.count("aten::sin"))
    monkeypatch.setenv("GRAPHOPT_TUNING_LOG", "log.json")
    monkeypatch.setenv("GRAPHOPT_TUNING_CHOICES", "2")
    inputs = [torch.randn(4) for _ in range(4)]
    graphopt.tune(two_kinds, inputs, "t.yaml")
    table = (tmp_path / "t.yaml").read_text()
    assert '"batch: 3 x exp(f32[4])": always\n' in table
    assert re.search(r'"batch: 2 x sin\(f32\[4\]\)": (never|estimate)\n', table)

    (contest,) = read_json(tmp_path / "log.json")["contests"]
    chosen, *others = contest["choices"]
    assert chosen["outcome"] == "chosen" and len(others) >= 2
    assert all(chosen["seconds"] < other["seconds"] for other in others)
    shown = capsys.readouterr().err
    assert shown.count(" ms  ") == 2 and f"and {len(others) - 1} more" in shown

    graphopt.tune(two_kinds, inputs, "hurried.yaml", seconds=0)
    hurried = read_json(tmp_path / "log.json")["contests"][1]
    assert hurried["subject"].endswith("the time ran out")
    assert len(hurried["choices"]) < len(contest["choices"])


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        hidden = torch.dropout(self.norm(x.add_(1)), 0.5, True)
        return sum(head(hidden) for head in self.heads)


def test_tuning_a_training_step_leaves_the_model_as_it_was(tmp_path):
    model, x = Stateful(), torch.randn(8, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    options = graphopt.tune(model, {"x": x}, training=True, seconds=0)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert re.search(r'linear.* for training": ', (tmp_path / "graphopt-tuning.yaml").read_text())
    torch.compile(model, backend="graphopt_eager", options=options)(x).sum().backward()


def test_a_tensor_that_is_passed_twice_is_tuned_as_one(tmp_path):
    def waves(x, y, z):
        return x.sin() * y.sin() * z.sin()

    x, z = torch.randn(4, requires_grad=True).exp(), torch.randn(4, requires_grad=True)
    options = graphopt.tune(waves, (x, x, z), "t.yaml", training=True, seconds=0)
    assert '"batch: 2 x sin(f32[4]) for training": ' in (tmp_path / "t.yaml").read_text()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "graphopt")
        torch.compile(waves, backend="graphopt_eager", options=options)(x, x, z)


def test_it_copies_what_an_object_or_a_module_holds():
    class Counting(torch.nn.Linear):
        def forward(self, state):
            return super().forward(state.steps.add_(1)) * self.scale

    model, state = Counting(4, 4), types.SimpleNamespace(steps=torch.zeros(4))
    model.scale = model.bias.exp()  # No leaf, as with `weight_norm`.
    graphopt.tune(model, (state,), seconds=0)
    assert not state.steps.any()


@pytest.mark.parametrize("training", [False, True])
def test_it_restores_what_a_function_reaches(training):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    graphopt.tune(lambda x: model(x), torch.randn(8, 4), training=training, seconds=0)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_it_keeps_no_copy_of_the_weights(training):
    def count():
        gc.collect()
        weights = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
        return sum(each.shape == (4, 4) for each in weights)

    model = Stateful()
    before = count()
    graphopt.tune(model, torch.randn(8, 4), training=training, seconds=0)
    assert count() == before >= 3


@pytest.mark.skipif(not _compat.OWN_RECOMPILE_LIMIT, reason="this PyTorch has one limit for all")
def test_it_uses_up_none_of_the_users_recompilations():
    inputs = [torch.randn(4) for _ in range(4)]
    options = graphopt.tune(two_kinds, inputs, seconds=0)
    with torch._dynamo.config.patch(recompile_limit=1, fail_on_recompile_limit_hit=True):
        fast = torch.compile(two_kinds, backend="graphopt_eager", options=options)
        torch.testing.assert_close(fast(*inputs), two_kinds(*inputs))


def test_the_turn_of_another_process_is_not_counted(monkeypatch):
    delays = iter([0.004, 0, 0, 0, 0, 0, 0, 0.004, 0, 0])
    clock = types.SimpleNamespace(now=0.0)

    def step():
        clock.now += 0.001 + next(delays)

    monkeypatch.setattr(timeit, "repeat", functools.partial(timeit.repeat, timer=lambda: clock.now))
    assert _timing.seconds_of(step, 10) == pytest.approx(0.001)


def test_it_tunes_under_inductor(tmp_path):
    def pair(x, u, v):
        return x @ u + x @ v

    graphopt.tune(pair, torch.randn(3, 8, 8).unbind(), "t.yaml", backend="graphopt", seconds=0)
    assert '"batch: 2 x matmul(f32[8, 8], f32[8, 8])": ' in (tmp_path / "t.yaml").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "# Mine.\nmatmuls:\n- op: mm  # Any size.",
        "\ufeff# Mine.\r\ndecisions:\r\n    # Old.\r\n    old: never\r\nmatmuls: [{op: mm}]\r\n",
        "decisions:  # Mine.\nmatmuls: [{op: mm}]\n",
    ],
)
def test_adding_to_a_table_keeps_its_lines(text, tmp_path):
    path = tmp_path / "t.yaml"
    path.write_bytes(text.encode())
    _core.add_decisions(str(path), {'a: "b" #c': "always"})
    assert set(text.splitlines()) < set(path.read_text().splitlines())
    files = _core.Files(_core.Context([]), [("tuning_table", str(path))])
    assert files.decisions()['a: "b" #c'] == "always" and files.has_matmuls()
    assert [each.name for each in tmp_path.iterdir()] == ["t.yaml"]


def test_a_full_disk_leaves_the_table_as_it_was(tmp_path):
    text = "version: 1\ndecisions:\n  old: never\n"
    (tmp_path / "t.yaml").write_text(text)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ValueError, match=r"cannot write t\.yaml: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(text) + 1, limits[1]))
        try:
            _core.add_decisions("t.yaml", {"new": "always"})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == [text]


def test_a_table_in_flow_style_is_written_anew(tmp_path):
    (tmp_path / "t.yaml").write_text(json.dumps({"decisions": {"a": "never"}}))
    _core.add_decisions("t.yaml", {"a": "always", "b": "always"})
    assert (tmp_path / "t.yaml").read_text() == "version: 1\ndecisions:\n  a: never\n  b: always\n"
    assert not (tmp_path / "t.yaml.old").exists()
    (tmp_path / "t.yaml").write_text("decisions: {}  # Mine.")
    _core.add_decisions("t.yaml", {"a": "always"})
    assert (tmp_path / "t.yaml").read_text() == "version: 1\ndecisions:\n  a: always\n"
    assert (tmp_path / "t.yaml.old").read_text() == "decisions: {}  # Mine."


@pytest.mark.parametrize(
    ("settings", "variables", "message"),
    [
        ({"table": "notes.txt"}, {}, "notes.txt:1: version: this graphopt reads version 1, not 2"),
        ({"table": "gone/t.yaml"}, {}, "cannot write .*gone/t.yaml"),
        ({"backend": "graphopt_eagre"}, {}, "did you mean 'graphopt_eager'"),
        ({"options": {"tuning_table": "{}"}}, {}, "must be a file's name"),
        ({"seconds": -1}, {}, "must be finite and not negative"),
        ({"seconds": float("inf")}, {}, "must be finite and not negative"),
        ({"options": {"profit": "always"}}, {}, "nothing to tune"),
        ({"training": True}, {}, "no result of the model requires a gradient"),
        ({}, {"GRAPHOPT_TUNING_CHOICES": "few"}, "expected a count or 'all'"),
        ({}, {"GRAPHOPT_TUNING_LOG": "notes.txt"}, "notes.txt is not a tuning log"),
    ],
)
def test_a_mistake_stops_it_and_loses_nothing(settings, variables, message, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("version: 2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        graphopt.tune(torch.exp, torch.ones(1), **settings)
    assert (tmp_path / "notes.txt").read_text() == "version: 2"
