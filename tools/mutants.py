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

# The file, and the condition in it that becomes false.
CHECKS = {
    "moving a call past a write": (
        "src/rewrite/legality.cc",
        "storage.IsWrittenAfter(operand, first)",
    ),
    "equal calls, both returned": (
        "passes/canonicalize/merge_common_subexpressions.cc",
        "storage.Escapes(a) && storage.Escapes(b)",
    ),
    "a copy that can be observed": (
        "passes/canonicalize/remove_no_ops.cc",
        "!storage.CanShare(result, source)",
    ),
    "a write that an alias sees": (
        "passes/canonicalize/remove_writes.cc",
        "!IsHandedOn(graph, value, next, write)",
    ),
    "a buffer filled with gaps": (
        "passes/canonicalize/remove_writes.cc",
        "std::exchange(end, end + fill.length) != fill.start",
    ),
    "a slice on another axis than the concat": (
        "passes/layout/simplify_layout.cc",
        "slice->axis != concat.axis",
    ),
    "a gradient that would turn to None": (
        "passes/layout/simplify_layout.cc",
        "reached.size() != graph_.num_operands(producer)",
    ),
    "a batched view that is an alias": ("passes/batch/signature.cc", "!CanBecomeCopy(id)"),
    "strides that can be seen": ("src/rewrite/legality.cc", "facts().visible_strides()[old_value]"),
    "sharing storage with a result": ("src/analysis/storage.cc", "Escapes(value)"),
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
            assert source.count(condition) == 1, f"{file} no longer has the check for {name}"
            (tree / file).write_text(source.replace(condition, f"(({condition}) && false)"))
            seed = run_generated_tests(tree)
            (tree / file).write_text(source)
            missed += seed is None
            print(f"{name:40}{f'caught by seed {seed}' if seed else 'MISSED'}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
