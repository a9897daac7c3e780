"""Holds the op table to eager PyTorch, one expression at a time.

A case is Python source such as `F.linear(f32(2, 4), f32(3, 4, order=(1, 0)))`. Besides `torch`,
`F`, `aten`, `prims`, `operator`, `inf` and `nan`, it may use:

    f32(*shape, ...)        a new operand; also f64, f16, bf16, i64, i32, i8, u8 and b8 (bool)
        order=(1, 0)        its axes in memory, outermost first; `NHWC` is channels-last
        gaps=True           it is every other element of its storage
        broadcast=0         this axis has a stride of zero
        low=1, high=5       the range of its elements
        values=[...]        its elements
    call(f, *args)          a call that FX would not record by itself, such as `operator.iadd`
    store(x, at[1:], y)     `x[1:] = y`, and then `x`
    given(tensor)           an operand that is this tensor

In place of source, a case may be a function of a dict of these names.
"""

import contextlib
import functools
import json
import math
import operator
import tempfile
from pathlib import Path

import pytest
import torch
import torch._inductor.inductor_prims  # Defines the prims that Inductor's graphs call.
from torch import fx

import graphopt
from graphopt import _core
from graphopt._arguments import constant_name, encode_argument
from graphopt._logs import run_logged
from graphopt._plugins import Plugins
from graphopt._targets import find_target, target_name
from graphopt._types import TypeWriter
from support import calls, run_command

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "i8": torch.int8,
    "u8": torch.uint8,
    "b8": torch.bool,
}


class _Subscripts:
    def __getitem__(self, index):
        return index


_NAMES = {
    "at": _Subscripts(),
    "torch": torch,
    "F": torch.nn.functional,
    "aten": torch.ops.aten,
    "prims": torch.ops.prims,
    "operator": operator,
    "inf": math.inf,
    "nan": math.nan,
    "NHWC": (0, 2, 3, 1),
}


def cases(text):
    """One case for each line that is not blank."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def make_operand(
    dtype, *shape, order=None, gaps=False, broadcast=None, low=None, high=None, values=None
):
    if values is not None:
        data = torch.tensor(values, dtype=dtype).reshape(shape)
    else:
        data = torch.testing.make_tensor(
            shape, dtype=dtype, device="cpu", low=-3 if low is None else low, high=high or 3
        )
    strides = torch.empty_permuted(shape, order or tuple(range(len(shape)))).stride()
    tensor = torch.empty_strided(shape, [s * (1 + gaps) for s in strides], dtype=dtype).copy_(data)
    return tensor if broadcast is None else tensor.narrow(broadcast, 0, 1).expand(shape)


class Case:
    """The graph of an expression. With `copies`, it stacks that many evaluations, which have in
    common the operands at the positions `shared`."""

    def __init__(self, source, *, copies=None, shared=(), autocast=False, is_valid=True):
        self.graph, self.inputs, self.autocast = fx.Graph(), [], autocast
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        operands = []

        def operand(make, *args, **kwargs):
            position = len(own)
            if position in shared and position < len(operands):
                own.append(operands[position])
                return own[-1]
            self.inputs.append(make(*args, **kwargs))
            last = operands[-1].node if operands else self.graph._root
            with self.graph.inserting_after(last):
                own.append(tracer.create_proxy("placeholder", f"x{len(operands)}", (), {}))
            operands.append(own[-1])
            return own[-1]

        names = _NAMES | {n: functools.partial(operand, make_operand, d) for n, d in DTYPES.items()}
        names["given"] = functools.partial(operand, torch.Tensor.detach)
        names["call"] = lambda f, *args, **kw: tracer.create_proxy("call_function", f, args, kw)
        names["store"] = lambda x, *rest: (names["call"](operator.setitem, x, *rest), x)[1]
        results = []
        for _ in range(copies or 1):
            own = []
            results.append(source(names) if callable(source) else eval(source, names))
        result = torch.stack(results) if copies else results[0]
        output = self.graph.output(result.node)
        if is_valid and isinstance(value := self._run(self._fresh_inputs()), tuple | list):
            self.graph.erase_node(output)
            self.graph.output([result[i].node for i in range(len(value))])

    def _fresh_inputs(self, requires_grad=False):
        def copy(x):
            storage = x.untyped_storage().clone()
            fresh = x.new_empty(0).set_(storage, x.storage_offset(), x.shape, x.stride())
            return fresh.requires_grad_(requires_grad and x.is_floating_point())

        return [copy(x) for x in self.inputs]

    def _run(self, inputs):
        with torch.autocast("cpu", torch.bfloat16) if self.autocast else contextlib.nullcontext():
            return fx.Interpreter(torch.nn.Module(), graph=self.graph).run(*inputs)

    def run(self, module=None, requires_grad=False):
        """The results, and the inputs as they are left. Each run draws the same random numbers."""
        inputs = self._fresh_inputs(requires_grad)
        torch.manual_seed(1)
        results = module(*inputs) if module else self._run(inputs)
        return list(results) if isinstance(results, tuple | list) else [results], inputs

    def nodes(self, requires_grad=False):
        """In the graph format, with types on the placeholders alone."""

        def encode(argument):
            return encode_argument(argument, lambda node: {"node": node.name})

        nodes, inputs = [], iter(self._fresh_inputs(requires_grad))
        for node in self.graph.nodes:
            written = {"name": node.name, "op": node.op}
            if node.op == "placeholder":
                written["type"] = TypeWriter().write(next(inputs))
            elif node.op == "output":
                (results,) = node.args
                written["args"] = [encode(results if isinstance(results, list) else [results])]
            else:
                is_method = node.op == "call_method"
                written["target"] = node.target if is_method else target_name(node.target)
                written["args"] = encode(list(node.args))
                written["kwargs"] = {key: encode(value) for key, value in node.kwargs.items()}
                if self.autocast:
                    written["mode"] = {"autocast": "bfloat16"}
            nodes.append(written)
        return nodes

    def optimize(self, requires_grad=False, options=(("profit", "always"),)):
        """The optimized graph, as a module and as a document."""
        text = json.dumps({"nodes": self.nodes(requires_grad)})
        optimized = run_logged(
            Plugins().read(text, is_traced=False), list(options), Plugins()
        ).graph(False)
        return graphopt.Program(optimized).to_fx(), json.loads(optimized)


def _expect_equal(actual, expected):
    actual, expected = list(actual), list(expected)
    assert actual == expected, f"{actual} is not {expected}"


def _describe(dtype, shape, strides, requires_grad):
    """Without the strides that address nothing."""
    strides = [s for s, size in zip(strides, shape, strict=True) if size > 1 and 0 not in shape]
    return dtype, list(shape), strides, requires_grad


def describe_value(value):
    if isinstance(value, torch.Tensor):
        return _describe(
            constant_name(value.dtype), value.shape, value.stride(), value.requires_grad
        )
    return "none" if value is None else type(value).__name__


def describe_type(written):
    if isinstance(written, str) or "scalar" in written:
        return written if isinstance(written, str) else written["scalar"]
    strides = written.get("strides") or torch.empty(written["shape"], device="meta").stride()
    return _describe(
        written["dtype"], written["shape"], strides, written.get("requires_grad", False)
    )


def inferred_types(nodes, **tables):
    """Of the results."""
    typed = json.loads(_core.canonicalize(json.dumps({"nodes": nodes} | tables)))["nodes"]
    by_name = {node["name"]: node for node in typed}

    def type_of(node):
        if node.get("target") == "operator.getitem" and "type" not in node:
            source = type_of(by_name[node["args"][0]["node"]])
            return source[node["args"][1]] if isinstance(source, list) else "unknown"
        return node.get("type", "unknown")

    return [type_of(by_name[result["node"]]) for result in typed[-1]["args"][0]]


def expect_types(source, *, requires_grad=False, **options):
    """Dtypes, shapes, strides and `requires_grad` are inferred as PyTorch has them."""
    case = Case(source, **options)
    expected, _ = case.run(requires_grad=requires_grad)
    inferred = inferred_types(case.nodes(requires_grad))
    _expect_equal(map(describe_type, inferred), map(describe_value, expected))


def expect_symbolic_types(source):
    """With symbols for the sizes of contiguous operands, a type is right or else unknown."""
    case = Case(source)
    expected, _ = case.run()
    nodes, examples = case.nodes(), {}
    for node, operand in zip(nodes, case.inputs, strict=False):
        if operand.is_contiguous():
            examples |= {f"s{n}": n for n in operand.shape if n > 1}
            node["type"]["shape"] = [f"s{n}" if n > 1 else n for n in operand.shape]
            node["type"].pop("strides", None)
    symbols = {name: {"min": 2} for name in examples}
    for written, value in zip(inferred_types(nodes, symbols=symbols), expected, strict=True):
        if written == "unknown":
            continue
        for key in {"shape", "strides"}.intersection(written):
            written[key] = [eval(str(size), {}, examples) for size in written[key]]
        assert describe_type(written) == describe_value(value)


def _constant(name, tensor):
    value = encode_argument(tensor.reshape(-1).tolist(), None)
    return {"name": name, "op": "get_attr", "target": name, "value": value} | {
        "type": TypeWriter().write(tensor)
    }


def _returning_copies(nodes, names, numbers):
    """Copies leave only values to compare."""
    copies = [
        {"name": f"copy{i}", "op": "call_function", "target": "aten.clone.default"}
        | {"args": [{"node": name}]}
        | {"kwargs": {"memory_format": {"memory_format": "contiguous_format"}}}
        for i, name in enumerate(names)
    ]
    results = [{"node": copy["name"]} for copy in copies] + list(numbers)
    output = {"name": "output", "op": "output", "args": [results]}
    return json.dumps({"nodes": [*nodes, *copies, output]})


def expect_values(source, **options):
    """The reference evaluator gives PyTorch's results, and leaves the operands as it does."""
    unchecked = evaluate_beside_eager(Case(source, **options))
    # Results that are all NaN or infinite are compared, but draw a warning.
    assert all("no element is finite" in line for line in unchecked), unchecked


def evaluate_beside_eager(case):
    """Raises if they differ. Returns the evaluator's warnings."""
    results, inputs = case.run()
    *nodes, output = case.nodes()
    operands = [node["name"] for node in nodes[: len(inputs)]]
    nodes[: len(inputs)] = map(_constant, operands, case.inputs)
    names = [result["node"] for result in output["args"][0]] + operands
    tensors = {n: v for n, v in zip(names, results + inputs, strict=True) if torch.is_tensor(v)}
    numbers = {n: v for n, v in zip(names, results, strict=False) if n not in tensors}
    constants = [_constant(*item) for item in tensors.items()]
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.json"), Path(folder, "theirs.json")
        ours.write_text(_returning_copies(nodes, tensors, [{"node": n} for n in numbers]))
        theirs.write_text(_returning_copies(constants, tensors, numbers.values()))
        report = run_command(
            "check", ours, theirs, "--numerics", "reassociating", "--allow-unchecked"
        )
    return [line for line in report.stderr.splitlines() if "warning" in line]


def _expect_close(actual, expected):
    low_precision = torch.is_tensor(expected) and expected.dtype in (torch.float16, torch.bfloat16)
    tolerance = 4e-2 if low_precision else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _sharing(values):
    """For each tensor that is not empty, the first one in its storage."""
    storages = [v.untyped_storage().data_ptr() for v in values if torch.is_tensor(v) and v.numel()]
    return [storages.index(storage) for storage in storages]


def expect_equivalent(case, requires_grad):
    module, document = case.optimize(requires_grad)
    runs = [case.run(m, requires_grad) for m in (module, None)]
    (actual, actual_inputs), (expected, expected_inputs) = runs
    assert _sharing(actual_inputs + actual) == _sharing(expected_inputs + expected)
    _expect_equal(map(describe_value, actual), map(describe_value, expected))
    for a, b in zip(actual + actual_inputs, expected + expected_inputs, strict=True):
        _expect_close(a, b)
    if requires_grad:
        tangent = torch.randn_like(expected[0])
        for results, _ in runs:
            results[0].backward(tangent)
        for a, b in zip(actual_inputs, expected_inputs, strict=True):
            if case.autocast and b.grad is not None:
                torch.testing.assert_close(
                    a.grad, b.grad, rtol=0.05, atol=0.02 * b.grad.abs().max()
                )
            else:
                _expect_close(a.grad, b.grad)
    return [node["target"] for node in calls(document)]


def expect_lowering(source, *, requires_grad=False, **options):
    """Optimized, it behaves the same and holds only ATen overloads. Returns their names."""
    targets = expect_equivalent(Case(source, **options), requires_grad)
    assert all(isinstance(find_target(t), torch._ops.OpOverload) for t in targets), targets
    return [target.removeprefix("aten.").removesuffix(".default") for target in targets]


def expect_batching(source, *, requires_grad=False, **options):
    """Siblings behave the same once batched, and more of them take no more calls."""
    few, many = (
        expect_equivalent(Case(source, copies=copies, **options), requires_grad)
        for copies in (5, 7)
    )
    _expect_equal(many, few)


def _run_and_list_saved(case, module):
    """Also returns the positions of the results and inputs whose storage autograd keeps."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        results, inputs = case.run(module, requires_grad=True)
    storages = {t.untyped_storage().data_ptr() for t in kept if t.numel()}
    saved = {
        i
        for i, t in enumerate([*results, *inputs])
        if isinstance(t, torch.Tensor) and t.untyped_storage().data_ptr() in storages
    }
    return (results, inputs), saved


def expect_derivative(source, *, finite_differences=False, **options):
    """Our own pair has eager's results and gradients. Returns the targets in its forward."""
    return expect_case_derivative(Case(source, **options), finite_differences)


def expect_case_derivative(case, finite_differences=False):
    passes = "differentiate" if finite_differences else "default"  # The first leaves each op in.
    settings = [("training", "true"), ("passes", passes), ("profit", "always")]
    module, document = case.optimize(requires_grad=True, options=settings)
    runs, saved = zip(*(_run_and_list_saved(case, m) for m in (module, None)), strict=True)
    (actual, _), (expected, _) = runs
    assert saved[0] <= saved[1], "the pair saves a tensor of the caller's that autograd does not"
    _expect_equal(map(describe_value, actual), map(describe_value, expected))
    tangents = [torch.randn_like(result) for result in expected if result.requires_grad]
    gradients = [
        torch.autograd.grad(
            [result for result in results if result.requires_grad],
            [x for x in inputs if x.requires_grad],
            tangents,
            allow_unused=True,
        )
        for results, inputs in runs
    ]
    for a, b in zip([*actual, *gradients[0]], [*expected, *gradients[1]], strict=True):
        if b is not None and b.numel() and (case.autocast or b.element_size() == 2):
            torch.testing.assert_close(
                a, b, rtol=0.05, atol=0.02 * b.abs().nan_to_num().max().item(), equal_nan=True
            )
        else:
            _expect_close(a, b)
    if finite_differences:

        def same_draws(*inputs):
            torch.manual_seed(1)
            return module(*inputs)

        torch.autograd.gradcheck(same_draws, case._fresh_inputs(True), check_undefined_grad=False)
    return {node["target"] for node in calls(document["forward"])}


def expect_refusal(source, cause):
    """PyTorch raises, and graphopt refuses the graph with a message that matches `cause`."""
    case = Case(source, is_valid=False)
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)):
        case.run()
    with pytest.raises(ValueError, match=cause):
        inferred_types(case.nodes())
