"""The peak memory of a checkpointed model's training step, with our passes and without."""

import argparse

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from fp8_storage import peak_bytes
from peers import PASSES_OFF, compiled, training_step
from workloads.checkpointed import checkpointed

_SETTINGS = {"off": PASSES_OFF, "default": {}, "profit=always": {"profit": "always"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["graphopt_eager", "graphopt"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--blocks", type=int, default=12)
    options = parser.parse_args()
    for backend in options.backends:
        for batch in options.batches:
            model, inputs = checkpointed(batch, options.blocks)
            peaks = {}
            for name, settings in _SETTINGS.items():
                forward = compiled(model, {"backend": backend, "options": settings})
                step = training_step(forward, model, inputs, updates=False)
                step()
                model.zero_grad()
                peaks[name] = peak_bytes(step)
            off = peaks.pop("off")
            ratios = (f"{name} {peak / off:.3f}x" for name, peak in peaks.items())
            print(f"{backend:16} batch {batch:<4}{off / 1e6:7.2f} MB ", *ratios, flush=True)


if __name__ == "__main__":
    main()
