"""Our hooks inside Inductor: beside its options and other people's hooks, and in its cache keys."""

import shutil

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache

import graphopt
from compiling import ALWAYS, compiled, watching
from graphopt import _core
from graphopt._inductor import hook
from workloads.models import MODELS


@pytest.fixture
def towers():
    model, (x,) = MODELS["towers"](width=3)
    return model, x


def shrank(seen):
    return len(seen[0].after) < len(seen[0].before)


def test_options_make_plain_inductor_run_our_passes(towers):
    model, x = towers
    with watching() as seen:
        got = torch.compile(model, options=graphopt.inductor_options(ALWAYS))(x)
    torch.testing.assert_close(got, model(x))
    assert [graph.stage for graph in seen] == ["pre_grad", "pair"]
    assert shrank(seen)


def test_a_batched_relu_saves_no_mask_beside_its_result():
    model, inputs = MODELS["critics"](width=4)
    weights = list(model.parameters())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled("graphopt", {"strict": True})(model)(*inputs)
    assert [t.shape for t in saved if t.dtype == torch.bool and 64 in t.shape] == []
    got, want = (torch.autograd.grad(each.sum(), weights) for each in (y, model(*inputs)))
    torch.testing.assert_close(got, want)


@pytest.mark.slow
def test_aot_inductor_runs_our_passes(towers, tmp_path):
    model, x = towers
    exported = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    with watching() as seen:
        package = torch._inductor.aoti_compile_and_package(
            exported,
            package_path=str(tmp_path / "model.pt2"),
            inductor_configs=graphopt.inductor_options(ALWAYS),
        )
    assert shrank(seen)
    for batch in (x, x[:1]):
        torch.testing.assert_close(torch._inductor.aoti_load_package(package)(batch), model(batch))


def test_inductors_own_options_and_modes_take_effect(towers):
    model, x = towers
    settings = []

    def note(_graph):
        settings.append((config.freezing, config.triton.cudagraphs))

    with torch.no_grad(), config.patch(post_grad_custom_post_pass=note), watching() as seen:
        frozen = compiled("graphopt", ALWAYS | {"freezing": True})(model)(x)
        torch.compiler.reset()
        torch.compile(torch.sin, backend="graphopt", mode="reduce-overhead")(x)
    torch.testing.assert_close(frozen, model(x))
    assert settings == [(True, False), (False, True)]
    assert shrank(seen)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_batched_results_own_their_storage(count, training):
    weight = torch.randn(4, requires_grad=training)

    def function(*xs):
        ys = [x.tanh() for x in xs]
        return *ys[-count:], sum(ys) * weight

    xs = [torch.randn(3, 4) for _ in range(3)]
    with watching() as seen:
        results = compiled("graphopt")(function)(*xs)
    assert "tanh" not in seen[0].after
    torch.testing.assert_close(results, function(*xs))
    assert [y.untyped_storage().nbytes() for y in results] == [y.nbytes for y in results]


def test_hooks_that_were_there_still_run(towers):
    model, x = towers
    ran = []

    def partition(*args, **kwargs):
        ran.append("partition")
        return torch._functorch.partitioners.min_cut_rematerialization_partition(*args, **kwargs)

    given = {"post_grad_custom_pre_pass": lambda _: ran.append("post")}
    given["custom_partitioner_fn"] = partition
    with config.patch(pre_grad_custom_pass=lambda _: ran.append("pre")), watching() as seen:
        torch.testing.assert_close(compiled("graphopt", ALWAYS | given)(model)(x), model(x))
    assert ran == ["pre", "partition", "post"]
    assert shrank(seen)


def test_cache_hits_until_something_changes(towers, monkeypatch):
    model, x = towers

    def hits(options):
        torch.compiler.reset()
        counters.clear()
        got = compiled("graphopt", options)(model)(x)
        got.sum().backward()
        torch.testing.assert_close(got, model(x))
        return counters["inductor"]["fxgraph_cache_miss"] == 0

    with fresh_cache():
        assert not hits(ALWAYS)
        assert hits(ALWAYS)
        assert counters["aot_autograd"]["autograd_cache_hit"] == 1
        assert not hits(ALWAYS | {"target": "sm_90"})
        assert not hits(ALWAYS | {"max_rounds": 7})
        monkeypatch.setattr(hook, "_library_hash", lambda: "another build")
        assert not hits(ALWAYS)


def test_library_hash_covers_the_extension_and_the_python(tmp_path, monkeypatch):
    package = shutil.copytree(graphopt.__path__[0], tmp_path / "graphopt")
    monkeypatch.setattr(_core, "__file__", shutil.copy(_core.__file__, package))
    monkeypatch.setattr(hook, "__file__", package / "_inductor" / "hook.py")
    hashes = {hook._library_hash.__wrapped__()}
    for path in (_core.__file__, package / "_live" / "editor.py"):
        with open(path, "ab") as file:
            file.write(b"\n")
        hashes.add(hook._library_hash.__wrapped__())
    assert len(hashes) == 3


def test_equal_options_cause_no_recompilation():
    assert graphopt.inductor_options(ALWAYS) == graphopt.inductor_options(ALWAYS)
    assert graphopt.inductor_options(ALWAYS) != graphopt.inductor_options()


def test_key_includes_that_of_the_hook_before():
    class Keyed(CustomGraphPass):
        def __init__(self, key):
            self.key = key

        def __call__(self, graph):
            pass

        def uuid(self):
            return self.key

    def key_after(hook):
        name = "post_grad_custom_pre_pass"
        return graphopt.inductor_options({name: hook})[name].uuid()

    assert key_after(Keyed(1)) == key_after(Keyed(1)) != key_after(Keyed(2))
    assert key_after(print) is None
