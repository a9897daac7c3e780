"""Times each model's export through `optimize_module` beside the original's, on one runtime."""

import argparse
from collections.abc import Iterator

import torch

from races import Race, run, warm_up
from regions import packed
from runtimes import aot_inductor, onnx_runtime
from workloads.models import MODELS


def export_races(name: str) -> Iterator[Race]:
    model, inputs = MODELS[name]()
    ours = packed(model.eval(), inputs)
    for runtime in (aot_inductor, onnx_runtime):
        step = runtime(ours, inputs)
        torch.testing.assert_close(torch.as_tensor(step()[0]), model(*inputs), rtol=1e-4, atol=1e-4)
        yield Race(runtime.__name__, name, step, {"the original": runtime(model, inputs)})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=2.5, help="time spent on each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run([warm_up(race) for name in options.models for race in export_races(name)], options.seconds)


if __name__ == "__main__":
    main()
