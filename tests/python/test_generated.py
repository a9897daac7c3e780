"""A seeded slice of the generated programs. tools/generated.py runs any number."""

import os
import subprocess
import sys

import pytest

import build_tree
from generator.entry_points import judge_backend, judge_module
from generator.oracles import judge_by_eager, judge_by_evaluator
from generator.tally import Tally

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("judge", "count"),
    [(judge_by_evaluator, 3000), (judge_by_eager, 400), (judge_backend, 25), (judge_module, 25)],
)
def test_generated_programs_agree(judge, count):
    tally = Tally()
    for seed in range(count):
        tally.add(finding := judge(seed))
        assert not finding.faults, f"seed {seed} disagrees"
    assert tally.agreed > 0.9 * count
    if judge is judge_by_evaluator:
        assert not tally.unfired()


def test_results_do_not_depend_on_hash_seeds():
    """Abseil seeds its tables by an address, which differs in each process."""
    script = (
        "import build_tree\n"
        "from generator.oracles import judge_by_evaluator\n"
        "print(*(judge_by_evaluator(seed).digest for seed in range(100)))"
    )
    path = str(build_tree.REPOSITORY / "tools")
    theirs = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, text=True
    )
    ours = " ".join(judge_by_evaluator(seed).digest for seed in range(100))
    assert theirs.split() == ours.split()
    assert len(set(ours.split())) > 90
