"""Optimizes generated programs, and compares each result with its original."""

import argparse
import shlex
import sys
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from generator.entry_points import judge_backend, judge_module
from generator.model import source_of
from generator.motifs import generate
from generator.options import choose_options
from generator.oracles import judge_by_eager, judge_by_evaluator
from generator.tally import Tally

ORACLES = {
    "evaluator": judge_by_evaluator,
    "eager": judge_by_eager,
    "backend": judge_backend,
    "module": judge_module,
}


def save(seed: int, for_evaluator: bool, folder: Path) -> str:
    """Returns the arguments for `graphopt opt`, `bisect` or `reduce`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{seed}.json"
    program = generate(seed, for_evaluator)
    path.write_text(program.to_json())
    path.with_suffix(".py").write_text(source_of(program))
    flags = (f"--set={key}={value}" for key, value in choose_options(seed, for_evaluator))
    return shlex.join([str(path), *flags])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("oracle", choices=ORACLES)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--save", type=Path, help="a folder for the programs that fail")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")

    tally = Tally()
    for seed in tqdm(range(options.first, options.first + options.count), disable=None):
        tally.add(finding := ORACLES[options.oracle](seed))
        if finding.faults:
            tqdm.write(f"seed {seed}: {finding.faults[0].splitlines()[0]}")
            if options.save:
                tqdm.write(f"  {save(seed, options.oracle == 'evaluator', options.save)}")
    print(tally)
    return 1 if tally.faulty else 0


if __name__ == "__main__":
    sys.exit(main())
