"""Times the passes with and without provenance, and shows how its memory grows."""

import argparse
import statistics
import tempfile
from pathlib import Path

from command import run_optimizer
from scaling import SHAPES, write_graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100_000, 400_000])
    parser.add_argument("--repeats", type=int, default=21, help="pairs of runs; the median counts")
    options = parser.parse_args()

    print(f"{'graph':8}{'nodes':>9}{'without':>9}{'with':>9}{'ratio':>8}{'added bytes a node':>20}")
    for shape, make_nodes in SHAPES.items():
        for nodes in options.nodes:
            with tempfile.TemporaryDirectory() as folder:
                source = Path(folder, "graph.json")
                write_graph(source, make_nodes(nodes))
                pairs = [
                    [run_optimizer(source, "--set", f"provenance={on}") for on in (False, True)]
                    for _ in range(options.repeats)
                ]
            times = [[run.stats["pass_seconds"] for run in pair] for pair in pairs]
            off, on = (statistics.median(column) for column in zip(*times, strict=True))
            ratio = statistics.median(with_it / without for without, with_it in times)
            added = (pairs[0][1].peak_bytes - pairs[0][0].peak_bytes) / nodes
            print(f"{shape:8}{nodes:9,}{off:9.3f}{on:9.3f}{ratio:7.2f}x{added:20.0f}", flush=True)


if __name__ == "__main__":
    main()
