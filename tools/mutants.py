"""Takes out one legality check at a time, and sees whether the generated tests then fail."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import build_tree

# By what each check forbids: the file, and the condition in it that becomes false.
CHECKS = {
    "move_past_write": (
        "src/rewrite/legality.cc",
        "storage.IsWrittenAfter(operand, first)",
    ),
    "merge_two_results": (
        "passes/canonicalize/merge_common_subexpressions.cc",
        "storage.Escapes(a) && storage.Escapes(b)",
    ),
    "drop_observed_copy": (
        "passes/canonicalize/remove_no_ops.cc",
        "!storage.CanShare(result, source)",
    ),
    "drop_write_to_alias": (
        "passes/canonicalize/remove_writes.cc",
        "!IsHandedOn(graph, value, next, write)",
    ),
    "concat_fills_with_gaps": (
        "passes/canonicalize/remove_writes.cc",
        "std::exchange(end, end + fill.length) != fill.start",
    ),
    "slice_other_axis": (
        "passes/layout/simplify_layout.cc",
        "slice->axis != concat.axis",
    ),
    "turn_gradient_to_none": (
        "passes/layout/simplify_layout.cc",
        "reached.size() != graph_.num_operands(producer)",
    ),
    "share_before_write": ("src/analysis/storage.cc", "IsWrittenAfter(value, definition)"),
    "change_visible_strides": ("src/rewrite/legality.cc", "facts().visible_strides()[old_value]"),
    "share_with_result": ("src/analysis/storage.cc", "Escapes(value)"),
}


def run_generated_tests(tree: Path) -> str | None:
    """Builds the tree, and returns the seed of the first program that disagrees."""
    build = ["cmake", "--build", str(tree / "build"), "--target", "_core"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    tests = [sys.executable, "-m", "pytest", "-xq", "tests/python/test_generated.py", "-k", "agree"]
    environment = os.environ | {"GRAPHOPT_BUILD_DIR": str(tree / "build")}
    result = subprocess.run(tests, cwd=tree, env=environment, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    if found := re.search(r"seed (\d+) disagrees", result.stdout):
        return found[1]
    raise RuntimeError(f"the tests failed for another reason:\n{result.stdout}{result.stderr}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    options = parser.parse_args()

    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "graphopt")
        shutil.copytree(build_tree.REPOSITORY, tree, ignore=shutil.ignore_patterns("build", ".*"))
        flags = ["-GNinja", "-DGRAPHOPT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
        subprocess.run(["cmake", "-Bbuild", "--log-level=WARNING", *flags], cwd=tree, check=True)
        if seed := run_generated_tests(tree):
            sys.exit(f"seed {seed} disagrees with every check in place")
        for name in options.checks:
            file, condition = CHECKS[name]
            source = (tree / file).read_text()
            (tree / file).write_text(source.replace(condition, f"(({condition}) && false)"))
            seed = run_generated_tests(tree)
            (tree / file).write_text(source)
            missed += seed is None
            print(f"{name:40}{f'caught by seed {seed}' if seed else 'MISSED'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
