"""Graph files that people write become modules, and nothing in a file becomes code."""

import json
import sys

import pytest
import torch

import graphopt
from graphopt._arguments import encode_argument

X = {"node": "x"}
BACKEND = "torch.nn.attention._backend_from_string"


def placeholder(name="x", shape=("n", 4)):
    return {"name": name, "op": "placeholder", "type": {"dtype": "float32", "shape": list(shape)}}


def call(target, *args, name="y", op="call_function", **fields):
    return {"name": name, "op": op, "target": target, "args": list(args), **fields}


@pytest.fixture
def load(tmp_path):
    """Loads a graph that returns its last node."""

    def load(*nodes):
        output = {"name": "out", "op": "output", "args": [[{"node": nodes[-1]["name"]}]]}
        (tmp_path / "graph.json").write_text(json.dumps({"nodes": [*nodes, output]}))
        return graphopt.load(tmp_path / "graph.json")

    return load


ARGUMENTS = [
    None,
    True,
    2**62 + 1,
    2.0,
    -0.0,
    1e-320,
    float("-inf"),
    float("nan"),
    complex(1, float("inf")),
    'it\'s "text"\n\\ é',
    [1, (2,), ()],
    {"key": [1]},
    slice(None, -1, 2),
    Ellipsis,
    torch.bfloat16,
    torch.device("cuda:1"),
    torch.strided,
    torch.channels_last,
]


@pytest.mark.parametrize("value", ARGUMENTS, ids=repr)
def test_argument_survives_the_file(load, value):
    encoded = encode_argument(value, encode_other=None)
    program = load(placeholder(), call("my.keep", encoded, kwargs={"again": encoded}))
    received = []
    program.to_fx({"my.keep": lambda v, again: received.extend([v, again])})(torch.ones(2, 4))
    normalized = [encode_argument(item, encode_other=None) for item in received]
    assert json.dumps(normalized) == json.dumps([encoded, encoded])
    assert all(isinstance(item, type(value)) for item in received)


def test_negative_base_keeps_its_sign(load):
    module = load(placeholder(), call("operator.pow", -2.0, X)).to_fx()
    assert torch.equal(module(torch.full((1, 4), 2.0))[0], torch.full((1, 4), 4.0))


@pytest.mark.parametrize(
    ("size", "expected"),
    [("n", 7), ("2*n - 3", 11), ("n**2 // 4", 12), ("n % 4", 3), ("max(min(n, 5), 2) + n", 12)],
)
def test_size_arguments_are_computed_from_the_inputs(load, size, expected):
    module = load(placeholder(), call("new_ones", X, [{"size": size}], op="call_method")).to_fx()
    assert module(torch.ones(7, 4))[0].shape == (expected,)


@pytest.mark.parametrize("symbol", ["lambda", "批", "én", "\N{MICRO SIGN}", "n\N{DEGREE SIGN}"])
def test_any_symbol_may_name_a_size(load, symbol):
    ones = call("torch.ones", [{"size": f"2*{symbol} + min(n, 9)"}])
    module = load(placeholder(shape=[symbol, "n"]), ones).to_fx()
    assert module(torch.ones(7, 3))[0].shape == (17,)


def test_whole_floats_run_where_the_op_wants_integers(load):
    total = call("torch.sum", X, [1.0], name="total")
    doubled = call("operator.mul", {"node": "total"}, 2.0, name="doubled")
    column = call("torch.unsqueeze", {"node": "doubled"}, kwargs={"dim": -1.0})
    (y,) = load(placeholder(), total, doubled, column).to_fx()(torch.ones(3, 4))
    assert torch.equal(y, torch.full((3, 1), 8.0))


def test_an_attention_backend_may_be_named(load):
    (backend,) = load(call(BACKEND, "MATH")).to_fx()()
    assert backend == torch.nn.attention.SDPBackend.MATH


def test_a_subgraph_that_is_named_twice_is_built_once(tmp_path):
    graph = {"nodes": [{"name": "out", "op": "output", "args": [[]]}]}
    for _ in range(40):
        uses = [{"name": name, "op": "get_attr", "target": "inner"} for name in "ab"]
        graph = {"nodes": [*uses, graph["nodes"][-1]], "subgraphs": {"inner": graph}}
    (tmp_path / "graph.json").write_text(json.dumps(graph))
    assert graphopt.load(tmp_path / "graph.json").to_fx()() == ()


def test_size_argument_from_an_integer_placeholder(load):
    count = {"name": "k", "op": "placeholder", "type": {"scalar": "int", "value": "k"}}
    module = load(count, call("torch.ones", [{"size": "k + 1"}])).to_fx()
    assert module(3)[0].shape == (4,)


def test_constant(load):
    constant = {
        "name": "c",
        "op": "get_attr",
        "target": "c",
        "type": {"dtype": "float16", "shape": [2, 1]},
        "value": [1.5, {"float": "inf"}],
    }
    (got,) = load(constant, call("torch.neg", {"node": "c"})).to_fx()()
    torch.testing.assert_close(got, torch.tensor([[-1.5], [-torch.inf]], dtype=torch.float16))


def test_modes_are_restored_after_an_exception(load):
    mode = {"grad": False, "autocast": "bfloat16"}
    module = load(placeholder(), call("torch.matmul", X, X, mode=mode)).to_fx()
    (y,) = module(torch.ones(4, 4, requires_grad=True))
    assert (y.dtype, y.requires_grad) == (torch.bfloat16, False)
    with pytest.raises(RuntimeError):
        module(torch.ones(3, 4))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


def test_callers_no_grad_applies_and_callers_autocast_does_not(load):
    frozen = call("torch.sin", X, name="frozen", mode={"grad": False})
    module = load(placeholder(), frozen, call("torch.matmul", X, {"node": "frozen"})).to_fx()
    x = torch.ones(4, 4, requires_grad=True)
    assert module(x)[0].requires_grad
    with torch.no_grad(), torch.autocast("cpu"):
        (y,) = module(x)
        assert torch.is_autocast_enabled("cpu")
        assert not torch.is_grad_enabled()
    assert (y.dtype, y.requires_grad) == (torch.float32, False)


def test_module_can_be_compiled(load):
    mode = {"grad": False, "autocast": "bfloat16"}
    module = load(placeholder(), call("torch.matmul", X, X, mode=mode)).to_fx()
    x = torch.randn(4, 4)
    compiled = torch.compile(module, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), module(x))


def test_supplied_functions_modules_and_attributes(load):
    program = load(
        placeholder(),
        {"name": "scale", "op": "get_attr", "target": "config.scale"},
        call("layers.0", X, name="hidden", op="call_module"),
        call("my.times", {"node": "hidden"}, {"node": "scale"}),
    )
    layer, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    module = program.to_fx({"config.scale": 3, "layers.0": layer, "my.times": lambda a, b: a * b})
    assert torch.equal(module(x)[0], layer(x) * 3)
    with pytest.raises(ValueError, match=r"node 'scale': 'config\.scale' is no PyTorch op"):
        program.to_fx()


@pytest.mark.parametrize(
    "target",
    [
        "colorsys.rgb_to_hsv",
        "builtins.print",
        "operator.attrgetter",
        "torch.load",
        "torch.save",
        "torch.from_file",
        "torch._VF.from_file",
        "torch._from_blob",
        "torch.Tensor.storage_type",
        "torch.hub.list",
        "torch.nn.functional.handle_torch_function",
        "torch.ops.load_library",
        "torch.ops.aten.add.Tensor.__class__",
        "aten.from_file.default",
        "aten.add.overloads",
        "aten.no_such_op.default",
    ],
)
def test_target_outside_the_safe_set_is_refused(load, target):
    modules = set(sys.modules)
    with pytest.raises(ValueError, match=r"node 'y': .* is no PyTorch op or function"):
        load(placeholder(), call(target, X)).to_fx()
    assert "colorsys" not in set(sys.modules) - modules


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (call("__reduce_ex__", X, 2, op="call_method"), "no tensor method"),
        (call("numpy", X, op="call_method"), "no tensor method"),
        (call("storage_type", X, op="call_method"), "no tensor method"),
        (call("sin().cos", X, op="call_method"), "no tensor method"),
        (call("builtins.getattr", X, "__class__"), "getattr may only read"),
        (call("torch.erf", X, kwargs={"out=None, other": 1}), "cannot be a keyword"),
        (call("torch.erf", X, kwargs={"lambda": 1}), "cannot be a keyword"),
        (call("torch.erf", X, kwargs={"__debug__": 1}), "cannot be a keyword"),
        (call("torch.erf", X, kwargs={"\N{FULLWIDTH LATIN SMALL LETTER O}ut": X}), "cannot be a"),
        (call(BACKEND, "__class__"), "may only read an attention backend"),
        (call(BACKEND, X), "may only read an attention backend"),
        (call(BACKEND, kwargs={"name": "__class__"}), "may only read an attention backend"),
        (call(BACKEND, op="get_attr"), "is no PyTorch op"),
        (call("builtins.getattr", op="get_attr"), "is no PyTorch op"),
        (call("torch.mul", X, {"complex": ["1", X]}), "must be numbers"),
        (call("operator.ilshift", "text", X), "needs a node"),
        (call("operator.lshift", X, 1, 2), "takes 2 positional"),
    ],
)
def test_text_that_would_become_code_is_refused(load, node, cause):
    with pytest.raises(ValueError, match=f"node 'y': .*{cause}"):
        load(placeholder(), node).to_fx()


@pytest.mark.parametrize("name", ["self", "torch", "class", "1st", "a b", "x=1):#", "__x", "é"])
def test_any_name_may_name_a_node(load, name):
    module = load(placeholder(name), call("torch.neg", {"node": name}, name=name + " ")).to_fx()
    assert torch.equal(module(torch.ones(1, 4))[0], -torch.ones(1, 4))
