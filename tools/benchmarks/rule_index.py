"""Times the passes with and without 500 rules that do not match, though their ops are common."""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path

from command import run_optimizer
from scaling import SHAPES, write_graph

_LAST = ("{} + y", "{} * y", "relu({})", "tanh({})", "linear({}, y)")
_INNER = ("relu", "tanh", "sigmoid", "sin", "cos")


def idle_rules(count: int) -> str:
    """Half differ from a model's calls only in a constant, and half in an op further up."""
    rules = []
    choices = itertools.cycle(itertools.product(_INNER, _INNER, _LAST))
    for i, (outer, inner, last) in enumerate(itertools.islice(choices, count)):
        scale = 1 + (i + 1) / 1024
        core, same = (f"x * {scale}", f"x / {1 / scale}") if i % 2 else ("atan(x)", "-atan(-x)")
        before, after = (last.format(f"{outer}({inner}({each}))") for each in (core, same))
        head = "x, y" if "y" in last else "x"
        rules.append(f"rule r{i}({head}) {{ return {before} }} -> {{ return {after} }}\n")
    return "".join(rules)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000, 100_000])
    parser.add_argument("--rules", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5, help="pairs of runs; the median counts")
    options = parser.parse_args()

    print(f"{'graph':8}{'nodes':>9}{'without':>9}{'with':>9}{'ratio':>8}{'to check a rule':>18}")
    with tempfile.TemporaryDirectory() as folder:
        source, rules = Path(folder, "graph.json"), Path(folder, "idle.rules")
        rules.write_text(idle_rules(options.rules))
        for (shape, make_nodes), nodes in itertools.product(SHAPES.items(), options.nodes):
            write_graph(source, make_nodes(nodes))
            pairs = [
                (run_optimizer(source), run_optimizer(source, "--rules", str(rules)))
                for _ in range(options.repeats)
            ]
            (ours,) = [p for p in pairs[0][1].stats["passes"] if p["name"] == "apply_rules"]
            assert ours["applied"] + ours["declined"] == 0
            times = [[run.stats["pass_seconds"] for run in pair] for pair in pairs]
            off, on = (statistics.median(column) for column in zip(*times, strict=True))
            ratio = statistics.median(with_them / without for without, with_them in times)
            check = statistics.median(b.seconds - a.seconds for a, b in pairs) / options.rules
            print(f"{shape:8}{nodes:9,}{off:9.4f}{on:9.4f}{ratio:7.2f}x{check * 1e3:15.1f} ms")


if __name__ == "__main__":
    main()
