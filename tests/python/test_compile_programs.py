"""Whatever real graphs hold survives both backends, while the siblings around it are batched."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from compiling import ALWAYS, BACKENDS, calls_left, compiled, watching
from graphopt import _targets
from graphopt._live import editor
from workloads.agreement import expect_agreement
from workloads.models import MODELS

aten = torch.ops.aten
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def heads(x, weights):
    return [torch.tanh(F.linear(x, w)) for w in weights]


def joined(x, weights):
    return torch.cat(heads(x, weights), dim=1)


def example(rows=3):
    weights = [torch.randn(4, 4, requires_grad=True) for _ in range(4)]
    return torch.randn(rows, 4, requires_grad=True), weights


@torch.library.custom_op("graphopt_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return (x * 3).contiguous()


triple.register_fake(lambda x: x.new_empty(x.shape))
triple.register_autograd(lambda ctx, gradient: gradient * 3)


@torch.library.custom_op("graphopt_test::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


@program
def graph_break(x, weights):
    first = joined(x, weights)
    torch._dynamo.graph_break()
    first = first[:, :4] * 2
    return joined(first, weights)


@program
def graph_break_inside_modes(x, weights):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        frozen = joined(x, weights)
        torch._dynamo.graph_break()
        frozen = frozen + joined(x + 1, weights)
    return joined(x, weights), frozen


@program
def write_to_an_input_after_a_break(x, weights):
    h = torch.ones(3, 16)
    torch._dynamo.graph_break()
    before = h.detach() * 2
    h += joined(x, weights)
    return h + before


@program
def custom_op(x, weights):
    return triple(joined(triple(x), weights))


@program
def custom_op_that_writes(x, weights):
    counter = x.detach().sin()
    before = torch.sigmoid(counter)
    bump(counter)
    return torch.stack(heads(x, weights)) + before + torch.sigmoid(counter)


@program
def autograd_function(x, weights):
    return Doubled.apply(joined(Doubled.apply(x), weights))


@program
def conditional(x, weights):
    return torch.cond(x.sum() > 0, joined, lambda x, w: joined(-x, w) * 2, (x, tuple(weights)))


@program
def checkpointed(x, weights):
    return checkpoint(joined, x, weights, use_reentrant=False).sin()


@program
def checkpointed_under_autocast(x, weights):
    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(joined, x, weights, use_reentrant=False)


@program
def autocast_in_the_loop(x, weights):
    low, high = [], []
    for w in weights:
        with torch.autocast("cpu", torch.bfloat16):
            low.append(F.linear(x, w))
        high.append(F.linear(x, w.t()))
    return torch.cat(low, 1).float() / 8 + torch.cat(high, 1)


@program
def no_grad_in_the_loop(x, weights):
    results = []
    for w in weights:
        with torch.no_grad():
            gate = torch.sigmoid(F.linear(x, w))
        results.append(gate * torch.tanh(F.linear(x, w)))
    return torch.cat(results, dim=1)


@program
def inference_region(x, weights):
    with torch.inference_mode():
        frozen = torch.sin(x).repeat(1, 4)
    return joined(x, weights) + frozen.clone()


@program
def in_place_activations(x, weights):
    return torch.cat([F.linear(x, w).relu_() for w in weights], dim=1)


@program
def filled_buffer(x, weights):
    out = torch.zeros(3, 4, 4)
    for i, y in enumerate(heads(x, weights)):
        out[:, i] = y
    return out, joined(x + 1, weights)


@program
def reshaped_in_place(x, weights):
    ys = [y * 2 for y in heads(x, weights)]
    total = torch.stack(ys).sum(0)
    ys[0].t_().unsqueeze_(0)
    return joined(total, weights), ys[0] + 1


@program
def tuples_passed_whole_and_sliced(x, weights):
    parts = joined(x, weights).chunk(4, dim=1)
    best = torch.stack(parts[1:]).max(0)
    return torch.cat(parts) * 2, best.values, best.indices, parts[0] + parts[0]


@program
def shapes_that_depend_on_data(x, weights):
    rows = x[x[:, 0] > -1]
    return joined(rows, weights), joined(x, weights)


@program
def mapped(x, weights):
    return torch.vmap(torch.dot)(x, x).unsqueeze(1) + joined(x, weights)


@program
def arguments_that_the_format_lacks(x, weights):
    packed = (x > 0).byte().view(torch.float4_e2m1fn_x2).view(torch.uint8)
    return joined(x, weights) + packed.sum()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees_with_eager_and_is_batched(name, backend):
    function = PROGRAMS[name]
    with watching() as seen:
        rewrite = compiled(backend, fullgraph="break" not in name)
        expect_agreement(lambda: (function, example()), rewrite, autocast="autocast" in name)
    linears = [(g.before.count(F.linear), g.after.count(F.linear)) for g in seen]
    assert any(before - after >= 4 for before, after in linears)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees_with_eager_in_inference(name):
    rewrite = compiled(fullgraph="break" not in name)
    expect_agreement(
        lambda: (PROGRAMS[name], example()), rewrite, gradients=False, autocast="autocast" in name
    )


def test_graph_that_ends_in_another_mode_still_does():
    def function(x, weights):
        y = joined(x, weights)
        torch.set_grad_enabled(False)
        return y, joined(x + 1, weights)

    with torch.enable_grad():
        live, frozen = compiled()(function)(*example())
        assert (live.requires_grad, frozen.requires_grad) == (True, False)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_mode_around_the_call(mode):
    inputs = example()
    with mode(), watching() as seen:
        torch.testing.assert_close(compiled()(joined)(*inputs), joined(*inputs))
    assert F.linear not in seen[0].after


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensor_subclass_is_left_alone_beside_plain_tensors(backend):
    def function(pair, x, weights):
        return joined(pair, weights), joined(x, weights)

    x, weights = example()
    pair = TwoTensor(torch.randn(3, 4), torch.randn(3, 4))
    with watching() as seen:
        got = compiled(backend)(function)(pair, x, weights)
    want = function(pair, x, weights)
    torch.testing.assert_close((got[0].a, got[0].b, got[1]), (want[0].a, want[0].b, want[1]))
    assert seen[0].after.count(F.linear) == 4


def test_jagged_tensor():
    def function(jagged, x, weights):
        return F.linear(jagged, weights[0]).values(), joined(x, weights)

    jagged = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    inputs = (jagged, *example())
    torch.testing.assert_close(compiled()(function)(*inputs), function(*inputs))


def saved_bytes(function, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        function(*inputs)
    return sum(sizes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_checkpointing_still_saves_only_the_inputs(backend):
    def deep(x, weights):
        for _ in range(3):
            x = torch.stack(heads(x, weights)).sum(0)
        return x

    x, weights = example(rows=512)
    inputs = x.nbytes + sum(w.nbytes for w in weights)
    recomputing = compiled(backend)(lambda *args: checkpoint(deep, *args, use_reentrant=False))
    assert saved_bytes(recomputing, x, weights) == inputs
    assert saved_bytes(compiled(backend)(deep), x, weights) > 4 * inputs


def sized(x, weights):
    rows = x.size(0)
    ys = [y.view(rows * 2, 2).transpose(0, 1).reshape(rows, -1) for y in heads(x, weights)]
    return torch.cat(ys, dim=1)[1:] / rows


def some_columns(x, weights):
    return torch.cat([F.linear(x[:, i : i + 1], w[:, :1]) for i, w in enumerate(weights)], dim=1)


def guards_under(backend, function, inputs, **options):
    shape_envs = []

    def compile_graph(module, example_inputs):
        shape_envs.append(torch._guards.TracingContext.get().fake_mode.shape_env)
        return torch._dynamo.lookup_backend(backend)(module, example_inputs, **options)

    torch.compiler.reset()
    torch.compile(function, backend=compile_graph, dynamic=True)(*inputs).sum().backward()
    return {str(guard.expr) for guard in shape_envs[0].guards}


@pytest.mark.parametrize("function", [sized, some_columns, *MODELS])
def test_dynamic_shapes_add_no_guard(function):
    if function in MODELS:
        function, inputs = MODELS[function](width=3, batch=7)
    else:
        inputs = (torch.randn(7, 4), [torch.nn.Parameter(w) for w in example()[1]])
    with watching() as seen:
        ours = guards_under("graphopt_eager", function, inputs, options=ALWAYS)
    assert ours <= guards_under("aot_eager", function, inputs)
    # Dynamo first tries floats such as `eps` as tensors, and then starts again.
    assert seen[-2].after.count(F.linear) < seen[-2].before.count(F.linear)


def test_rewrite_that_would_add_a_guard_is_declined(monkeypatch):
    def batched_tanh(x):
        assert x.numel() < 1000
        return torch.tanh(x)

    def find_target(name):
        return batched_tanh if name == "aten.tanh.default" else _targets.find_target(name)

    monkeypatch.setattr(editor, "find_target", find_target)
    inputs = (torch.randn(7, 4), [torch.nn.Parameter(w) for w in example()[1]])
    with watching() as seen:
        ours = guards_under("graphopt_eager", joined, inputs, options=ALWAYS)
    assert seen[0].after == seen[0].before
    assert ours == guards_under("aot_eager", joined, inputs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_batch_compiles_once(backend):
    function = compiled(backend)(joined)
    with watching() as seen:
        for rows in (5, 2, 64, 1001):
            x, weights = example(rows)
            torch._dynamo.mark_dynamic(x, 0)
            got, want = function(x, weights), joined(x, weights)
            torch.testing.assert_close(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    (graph,) = [graph for graph in seen if graph.stage == "pre_grad"]
    assert F.linear not in graph.after


def test_untouched_nodes_stay_and_new_ones_inherit_metadata():
    def function(x, weights):
        with torch.fx.traceback.annotate({"part": "heads"}):
            y = joined(x, weights)
        return y.transpose(0, 1).flatten()[1:].softmax(-1)

    with torch.fx.traceback.preserve_node_meta(), watching() as seen:
        compiled()(function)(*example())
    graph = seen[0]
    assert graph.after[-4:] == graph.before[-4:]
    new = [n for n in graph.module.graph.nodes if isinstance(n.target, torch._ops.OpOverload)]
    assert aten.tanh.default in [node.target for node in new]
    for node in new:
        assert node.meta["custom"] == {"part": "heads"}
        assert __file__ in node.meta["stack_trace"]
        assert node.meta["example_value"].requires_grad


def test_siblings_under_different_annotations_stay_apart():
    def function(x, weights):
        ys = []
        for i, w in enumerate(weights):
            with torch.fx.traceback.annotate({"part": i // 2}):
                ys.append(F.linear(x, w))
        return torch.cat(ys, dim=1)

    with torch.fx.traceback.preserve_node_meta(), watching() as seen:
        compiled()(function)(*example())
    linears = seen[0].module.graph.find_nodes(op="call_function", target=aten.linear.default)
    assert [node.meta["custom"] for node in linears] == [{"part": 0}, {"part": 1}]


def test_siblings_are_batched_across_a_pure_op_that_the_core_lacks():
    def model(x, weights):
        return sum(F.linear(x, w).sum() + torch.special.i0e(torch.ones(())) for w in weights)

    assert calls_left(model, example(), ALWAYS).count("linear") == 1


def test_graph_with_nothing_to_gain_is_untouched():
    with watching() as seen:
        compiled(dynamic=True)(lambda x: x.view(x.size(0) * 2, -1).sin()[1, 1:].cos().t())(
            torch.randn(3, 4)
        )
    assert [graph.stage for graph in seen] == ["pre_grad", "post_grad"]
    assert all(graph.after == graph.before for graph in seen)


def test_until_pre_grad_leaves_later_graphs_alone():
    def function(x):
        return x.softmax(0) + F.log_softmax(x, 0) * torch.ops.aten._softmax(x, 0, False)

    with watching() as seen:
        compiled(options=ALWAYS | {"until": "pre_grad"})(function)(torch.randn(3))
        torch.compiler.reset()
        compiled()(function)(torch.randn(3))
    stopped, whole = (g.after.count(aten._softmax.default) for g in seen if g.stage == "post_grad")
    assert (stopped, whole) == (2, 1)


def test_copy_of_a_buffer_lets_the_caller_update_it_before_the_backward():
    queue, x = torch.ones(4, 4), torch.ones(2, 4, requires_grad=True)
    y = compiled()(lambda x: x @ queue.clone().detach())(x)
    queue.zero_()
    assert torch.autograd.grad(y.sum(), x)[0].eq(4).all()


def test_compiled_autograd():
    model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(fullgraph=False)(lambda: model(x).sum().backward())()
    torch.testing.assert_close(model.weight.grad, x.sum(0).expand(2, 4))
