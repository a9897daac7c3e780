"""Shows how the command's time and memory grow with the graph. Needs no PyTorch."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from command import run_optimizer, run_report

Json = dict[str, Any]
_BATCH, _DIM = 32, 16


def ref(name: str) -> Json:
    return {"node": name}


def placeholder(name: str, *shape: int | str, weight: bool = False) -> Json:
    node: Json = {"name": name, "op": "placeholder", "type": {"dtype": "float32", "shape": shape}}
    if weight:
        node["role"] = "parameter"
        node["type"]["requires_grad"] = True
    return node


def call(name: str, target: str, *args: Any) -> Json:
    return {"name": name, "op": "call_function", "target": target, "args": args}


def output(*names: str) -> Json:
    return {"name": "out", "op": "output", "args": [[ref(name) for name in names]]}


def towers(nodes: int) -> Iterator[Json]:
    """The `towers` model without its head: 15 nodes a tower, six of them weights."""
    width = max(nodes // 15, 1)
    weights = {
        "gain": (_DIM,),
        "shift": (_DIM,),
        "up_w": (2 * _DIM, _DIM),
        "up_b": (2 * _DIM,),
        "down_w": (_DIM, 2 * _DIM),
        "down_b": (_DIM,),
    }
    for i, (name, shape) in itertools.product(range(width), weights.items()):
        yield placeholder(f"{name}{i}", *shape, weight=True)
    yield placeholder("x", _BATCH, width * _DIM)
    yield call("parts", "torch.split", ref("x"), _DIM, 1)
    functional = "torch.nn.functional"
    for i in range(width):
        gain, shift, up_w, up_b, down_w, down_b = (ref(f"{name}{i}") for name in weights)
        yield call(f"part{i}", "operator.getitem", ref("parts"), i)
        yield call(f"norm{i}", f"{functional}.layer_norm", ref(f"part{i}"), [_DIM], gain, shift)
        yield call(f"up{i}", f"{functional}.linear", ref(f"norm{i}"), up_w, up_b)
        yield call(f"relu{i}", f"{functional}.relu", ref(f"up{i}"))
        yield call(f"drop{i}", f"{functional}.dropout", ref(f"relu{i}"), 0.1, True)
        yield call(f"down{i}", f"{functional}.linear", ref(f"drop{i}"), down_w, down_b)
        yield call(f"frozen{i}", "torch.detach", ref(f"part{i}"))
        yield call(f"gate{i}", "torch.sigmoid", ref(f"frozen{i}"))
        yield call(f"y{i}", "operator.mul", ref(f"down{i}"), ref(f"gate{i}"))
    yield call("y", "torch.cat", [ref(f"y{i}") for i in range(width)], -1)
    yield output("y")


def flat(nodes: int) -> Iterator[Json]:
    """Two levels of siblings over separate inputs, and one cat that joins them all."""
    width = max(nodes // 3, 1)
    for i in range(width):
        yield placeholder(f"x{i}", _BATCH, _DIM)
    for i in range(width):
        yield call(f"a{i}", "torch.relu", ref(f"x{i}"))
        yield call(f"b{i}", "torch.tanh", ref(f"a{i}"))
    yield call("y", "torch.cat", [ref(f"b{i}") for i in range(width)], 1)
    yield output("y")


def chain(nodes: int) -> Iterator[Json]:
    """Every call reads the one before it, so the graph is as deep as it is large."""
    yield placeholder("w", _DIM, _DIM, weight=True)
    yield placeholder("v0", _BATCH, _DIM)
    steps: Iterator[tuple[Any, ...]] = itertools.cycle(
        [
            ("torch.nn.functional.linear", ref("w")),
            ("torch.relu",),
            ("operator.mul", 0.5),
            ("torch.tanh",),
        ]
    )
    for i in range(nodes):
        target, *rest = next(steps)
        yield call(f"v{i + 1}", target, ref(f"v{i}"), *rest)
    yield output(f"v{nodes}")


def fan_out(users: int) -> Iterator[Json]:
    """One value that every call reads, each with a weight of its own."""
    yield placeholder("x", _BATCH, _DIM)
    yield from (placeholder(f"w{i}", _DIM, weight=True) for i in range(users))
    yield call("shared", "torch.relu", ref("x"))
    yield from (call(f"y{i}", "operator.mul", ref("shared"), ref(f"w{i}")) for i in range(users))
    yield output(*(f"y{i}" for i in range(users)))


def wide_cat(pieces: int) -> Iterator[Json]:
    """A split whose pieces are joined again, with each pair swapped."""
    yield placeholder("x", _BATCH, pieces * 2)
    yield call("parts", "torch.split", ref("x"), 2, 1)
    yield from (call(f"p{i}", "operator.getitem", ref("parts"), i) for i in range(pieces))
    order = sorted(range(pieces), key=lambda i: i ^ 1)
    yield call("y", "torch.cat", [ref(f"p{i}") for i in order], 1)
    yield output("y")


def writes(count: int) -> Iterator[Json]:
    """Statements that all write one tensor, with a read after every tenth."""
    yield placeholder("x", _BATCH, _DIM)
    yield call("h", "torch.relu", ref("x"))
    for i in range(count):
        yield call(f"w{i}", ("aten.add_.Tensor", "aten.mul_.Tensor")[i % 2], ref("h"), ref("x"))
        if i % 10 == 0:
            yield call(f"r{i}", "torch.sin", ref("h"))
    yield output("h", *(f"r{i}" for i in range(0, count, 10)))


def row_writes(count: int) -> Iterator[Json]:
    """A buffer that is filled a row at a time."""
    yield from (placeholder(f"x{i}", _DIM) for i in range(count))
    yield call("buffer", "torch.zeros", [count, _DIM])
    for i in range(count):
        yield call(f"w{i}", "operator.setitem", ref("buffer"), i, ref(f"x{i}"))
    yield output("buffer")


def view_writes(count: int) -> Iterator[Json]:
    """Each write goes through a view of the one before it."""
    yield placeholder("x", _DIM, _DIM)
    yield call("w0", "torch.relu", ref("x"))
    for i in range(count):
        yield call(f"v{i}", "torch.transpose", ref(f"w{i}"), 0, 1)
        yield call(f"w{i + 1}", "aten.add_.Tensor", ref(f"v{i}"), ref("x"))
    yield output("w0", f"w{count}")


def signatures(count: int) -> Iterator[Json]:
    """Independent calls, of which no two have the same shape or the same argument."""
    yield from (placeholder(f"x{i}", _BATCH, i + 1) for i in range(count))
    for i in range(count):
        yield call(f"y{i}", "torch.nn.functional.leaky_relu", ref(f"x{i}"), 1 / (i + 2))
    yield output(*(f"y{i}" for i in range(count)))


def accumulation(count: int) -> Iterator[Json]:
    """Statements that add to one tensor, which nothing reads until the end."""
    yield placeholder("x", _BATCH, _DIM, weight=True)
    yield call("total", "torch.clone", ref("x"))
    yield from (call(f"w{i}", "aten.add_.Tensor", ref("total"), ref("x")) for i in range(count))
    yield output("total")


def jagged_chain(count: int) -> Iterator[Json]:
    """Each cat appends rows whose number is a symbol of its own."""
    yield from (placeholder(f"x{i}", f"n{i}", _DIM) for i in range(count))
    yield call("v0", "torch.tanh", ref("x0"))
    for i in range(1, count):
        yield call(f"v{i}", "torch.cat", [ref(f"v{i - 1}"), ref(f"x{i}")])
    yield output(f"v{count - 1}")


def jagged_cat(count: int) -> Iterator[Json]:
    """The same rows in one cat."""
    yield from (placeholder(f"x{i}", f"n{i}", _DIM) for i in range(count))
    yield call("y", "torch.cat", [ref(f"x{i}") for i in range(count)])
    yield output("y")


def jagged_split(count: int) -> Iterator[Json]:
    """That cat, cut into its pieces again."""
    yield from itertools.islice(jagged_cat(count), count + 1)
    yield call("parts", "torch.split", ref("y"), [{"size": f"n{i}"} for i in range(count)])
    yield output("parts")


def unrolled_rnn(nodes: int) -> Iterator[Json]:
    """Every step transposes the same weights, and those transposes are merged one by one."""
    steps = max(nodes // 5, 1)
    yield from (placeholder(name, 4, 4, weight=True) for name in ("w", "u"))
    yield placeholder("x", steps, 2, 4)
    yield placeholder("h0", 2, 4)
    for i in range(steps):
        yield call(f"s{i}", "torch.select", ref("x"), 0, i)
        yield call(f"a{i}", "torch.nn.functional.linear", ref(f"s{i}"), ref("w"))
        yield call(f"b{i}", "torch.nn.functional.linear", ref(f"h{i}"), ref("u"))
        yield call(f"c{i}", "torch.add", ref(f"a{i}"), ref(f"b{i}"))
        yield call(f"h{i + 1}", "torch.tanh", ref(f"c{i}"))
    yield output(*(f"h{i + 1}" for i in range(steps)))


Shapes = dict[str, Callable[[int], Iterator[Json]]]
SHAPES: Shapes = {f.__name__: f for f in (towers, flat, chain)}
# Each has one feature far beyond any model's, and its size counts that feature.
EXTREMES: Shapes = {
    f.__name__: f
    for f in (
        fan_out,
        wide_cat,
        writes,
        row_writes,
        view_writes,
        signatures,
        accumulation,
        jagged_chain,
        jagged_cat,
        jagged_split,
        unrolled_rnn,
    )
}


def write_graph(path: Path, nodes: Iterator[Json]) -> None:
    with path.open("w") as file:
        file.write('{"nodes": [\n' + json.dumps(next(nodes)))
        file.writelines(",\n" + json.dumps(node) for node in nodes)
        file.write("]}\n")


def write_apart(path: Path, shape: str, size: int) -> None:
    """A child's peak memory starts at its parent's, so this process must stay small."""
    flags = ["--write", str(path), "--shapes", shape, "--nodes", str(size)]
    subprocess.run([sys.executable, __file__, *flags], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = SHAPES | EXTREMES
    parser.add_argument("--nodes", type=int, nargs="+", default=[10_000, 100_000], help="the sizes")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=list(shapes))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the median counts")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--report", action="store_true", help="measure `graphopt report` instead")
    parser.add_argument("--write", type=Path, metavar="FILE", help="only save the first graph")
    options = parser.parse_args()
    if options.write:
        write_graph(options.write, shapes[options.shapes[0]](options.nodes[0]))
        return
    flags = [word for setting in options.set for word in ("--set", setting)]
    measure = run_report if options.report else run_optimizer

    print(
        f"{'graph':12}{'size':>11}{'seconds':>9}{'ratio':>8}{'in passes':>11}{'peak MB':>9}"
        f"{'ratio':>8}  calls"
    )
    for shape in options.shapes:
        times, peaks = [], []
        for nodes in options.nodes:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder, "graph.json")
                write_apart(source, shape, nodes)
                runs = [measure(source, *flags) for _ in range(options.repeats)]
            times.append(statistics.median(run.seconds for run in runs))
            in_passes = statistics.median(run.stats["pass_seconds"] for run in runs)
            peaks.append(max(run.peak_bytes for run in runs))
            stats = runs[0].stats
            print(
                f"{shape:12}{nodes:11,}{times[-1]:9.3f}{times[-1] / times[0]:7.1f}x"
                f"{in_passes:11.3f}{peaks[-1] / 1e6:9.0f}{peaks[-1] / peaks[0]:7.1f}x"
                f"  {stats['calls_before']:,} -> {stats['calls_after']:,}",
                flush=True,
            )


if __name__ == "__main__":
    main()
