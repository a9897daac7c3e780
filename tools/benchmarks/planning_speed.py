"""The time that the memory planner takes, on pairs of about 10,000 nodes and ten times as many."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import build_tree

_BLOCK = """
  n{i} = layer_norm(x{i}, [256], g{i})  u{i} = linear(n{i}, up{i})  a{i} = gelu(u{i})
  d{i} = linear(a{i}, down{i})  x{j} = add(x{i}, d{i})"""
_WEIGHTS = {"g": "256", "up": "1024, 256", "down": "256, 1024", "head": "32000, 256"}


def language_model(blocks: int) -> str:
    names = [(f"{kind}{i}", kind) for i in range(blocks) for kind in ("g", "up", "down")]
    weights = (
        f"{name}: f32[{_WEIGHTS[kind]}] grad @parameter"
        for name, kind in [*names, ("head", "head")]
    )
    body = "".join(_BLOCK.format(i=i, j=i + 1) for i in range(blocks))
    return f"""graph(x0: f32[8192, 256], t: i64[8192], {", ".join(weights)}) {{ {body}
      z = linear(x{blocks}, head)  y = cross_entropy_loss(z, t)  return y }}"""


def plan(blocks: int, folder: Path) -> tuple[int, float]:
    """The pair's calls, and the planner's seconds."""
    graph, pair, statistics = (folder / name for name in ("in.txt", "pair.json", "stats.json"))
    graph.write_text(language_model(blocks))
    for source, flags in ((graph, ["--training"]), (pair, ["--set=memory_budget=min"])):
        files = map(str, (source, "-o", pair, "--stats", statistics))
        subprocess.run([build_tree.COMMAND, "opt", *files, *flags], check=True, capture_output=True)
    figures = json.loads(statistics.read_text())
    (planner,) = (each for each in figures["passes"] if each["name"] == "plan_memory")
    return figures["calls_before"], planner["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[560, 5600])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = [plan(blocks, Path(folder)) for blocks in options.blocks]
    for calls, seconds in runs:
        print(f"{calls:8} calls {seconds:7.2f} s {seconds / runs[0][1]:6.1f}x")


if __name__ == "__main__":
    main()
