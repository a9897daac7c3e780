"""What eager PyTorch refuses still raises, even if the call that would raise is rewritten."""

import pytest
import torch

import graphopt
from support import run_command

F = "torch.nn.functional"
RETURN = "y = tanh(x); return y"

# A body for `x: f32[n, 4]`, an n that eager takes, and one that it refuses.
CASES = {
    "narrow": ("a = narrow(x, 0, 3, 5); y = tanh(a); return y", 8, 6),
    "narrow from the end": ("a = narrow(x, 0, -5, 2); y = tanh(a); return y", 5, 4),
    "dead select": (f"a = select(x, 0, 5); {RETURN}", 6, 5),
    "dead select from the end": (f"a = select(x, 0, -6); {RETURN}", 6, 5),
    "dead split": (f"a, b = split(x, [2, 3], 0); {RETURN}", 5, 6),
    "rejoined split": (
        "a, b = split(x, [2, 3], 0); c = cat([a, b], 0); y = tanh(c); return y",
        5,
        6,
    ),
    "dead topk": (f"a, b = topk(x, 3, 0); {RETURN}", 3, 2),
    "dead extremum": (f"a = amax(x, [0]); {RETURN}", 1, 0),
    "dead product": (f"a = mm(x, x); {RETURN}", 4, 3),
    "dead broadcast": (f"a = ones([3, 4]); b = add(x, a); {RETURN}", 1, 2),
    "reshape and back": (
        "a = reshape(x, [-1, 8]); b = reshape(a, [size(n), 4]); y = tanh(b); return y",
        2,
        3,
    ),
    "ambiguous reshape": ("a = reshape(x, [size(n), -1]); y = tanh(a); return y", 1, 0),
    "one sample in a batch norm": (
        f"y = {F}.batch_norm(x, None, None, training=True); return y",
        2,
        1,
    ),
    "one value in a group": (f"y = {F}.group_norm(x, 4); return y", 2, 1),
}
ERRORS = (RuntimeError, IndexError, ValueError)


def modules(tmp_path, body, *flags, x="f32[n, 4]"):
    """As it is written, and optimized."""
    lines = body.replace("; ", "\n")
    (source := tmp_path / "graph.txt").write_text(f"graph(x: {x}) {{\n{lines}\n}}")
    run_command("opt", source, "-o", tmp_path / "out.json", *flags)
    return [graphopt.load(path).to_fx() for path in (source, tmp_path / "out.json")]


def expect_same_limits(written, optimized, good, bad):
    torch.testing.assert_close(optimized(good), written(good))
    for module in (written, optimized):
        with pytest.raises(ERRORS):
            module(bad)


@pytest.mark.parametrize("name", CASES)
def test_a_size_that_eager_refuses_still_raises(name, tmp_path):
    body, good, bad = CASES[name]
    written, optimized = modules(tmp_path, body, "--check", "--allow-unchecked")
    expect_same_limits(written, optimized, torch.randn(good, 4), torch.randn(bad, 4))


def test_a_training_program_raises_too(tmp_path):
    pair = modules(tmp_path, CASES["narrow"][0], "--training", x="f32[n, 4] grad")
    expect_same_limits(*pair, *(torch.randn(n, 4, requires_grad=True) for n in (8, 6)))


@pytest.mark.parametrize(
    "call",
    [
        "hardtanh(x, 1.0, -1.0)",
        "hardtanh(x, 1.0, -1.0, True)",
        "batch_norm(x, None, None, training=True)",
        "instance_norm(x)",
        "group_norm(x, 4)",
    ],
)
def test_a_python_wrapper_still_raises(call, tmp_path):
    for module in modules(tmp_path, f"y = {F}.{call}; return y", x="f32[1, 4, 1]"):
        with pytest.raises(ValueError, match=r"min_val|more than 1"):
            module(torch.randn(1, 4, 1))


def test_an_exported_program_raises_below_the_sizes_that_it_was_traced_for():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x.view(x.shape[0], -1).tanh()

    sizes = {"x": {0: torch.export.Dim("n", min=0)}}
    exported = torch.export.export(Model(), (torch.randn(3, 4),), dynamic_shapes=sizes)
    optimized = graphopt.optimize(exported, {"strict": True}).module()
    expect_same_limits(Model(), optimized, torch.randn(1, 4), torch.randn(0, 4))
