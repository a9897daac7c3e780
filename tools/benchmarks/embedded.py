"""Times the embedding example's `serve`, which has no Python, beside `optimize_module`."""

import argparse
import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch
from safetensors.torch import load_file

import build_tree
import graphopt
from workloads.models import MODELS

_ROUNDS = 9


def build_serve(folder: Path) -> Path:
    """As a user would: outside the tree, on the installed package."""
    example, prefix = build_tree.REPOSITORY / "docs/examples/embed", folder / "prefix"
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_BUILD_TYPE=Release"]
    for step in (
        ["--install", str(build_tree.BUILD), "--prefix", str(prefix)],
        ["-S", str(example), "-B", str(folder / "build"), *settings],
        ["--build", str(folder / "build"), "--target", "serve"],
    ):
        subprocess.run(["cmake", *step], check=True, stdout=subprocess.DEVNULL)
    return folder / "build/serve"


@torch.no_grad()
def compare(serve: Path, name: str, batch: int, seconds: float) -> tuple[float, float]:
    """The seconds for one call of each. They take turns, so that any load hits them alike."""
    model, inputs = MODELS[name](batch=batch)
    files = [str(serve.with_name(each)) for each in ("graph", "weights", "inputs", "results")]
    graphopt.capture(model.eval(), inputs).save(*files[:3])
    expected = model(*inputs)
    module = graphopt.optimize_module(model, inputs, options={"strict": True})
    timer = timeit.Timer(lambda: module(*inputs))
    repeats = max(int(seconds / (2 * _ROUNDS) / min(timer.repeat(5, 1))), 1)
    ours, theirs = [], []
    for _ in range(_ROUNDS):
        printed = subprocess.run([serve, *files, str(repeats)], check=True, capture_output=True)
        ours.append(float(printed.stdout.split()[0]))
        theirs.append(timer.timeit(repeats) / repeats)
    torch.testing.assert_close(load_file(files[3])["0"], expected, rtol=1e-4, atol=1e-4)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["towers"])
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=4, help="time spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        serve = build_serve(Path(folder))
        for name in options.models:
            ours, theirs = compare(serve, name, options.batch, options.seconds)
            print(
                f"{name:14} {ours * 1e6:8.0f} us, {ours / theirs:.2f}x the time of optimize_module"
            )


if __name__ == "__main__":
    main()
