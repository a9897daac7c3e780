"""What a compilation tells tlparse, and Python's `logging`."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import build_tree
import graphopt
from compiling import BACKENDS
from explaining import browsing
from workloads.models import towers

SCRIPT = """
import sys, build_tree, torch
from workloads.models import towers
model, inputs = towers(width=3)
options = {"strict": True, "profit": "always", "fuse_tiles": False}
fast = torch.compile(model, backend=sys.argv[1], options=options)
fast(*inputs).sum().backward()
with torch.no_grad():
    fast(*inputs)
"""


def compile_in_a_process(backend, **variables):
    path = {"PYTHONPATH": str(build_tree.REPOSITORY / "tools")}
    command = [sys.executable, "-c", SCRIPT, backend]
    run = subprocess.run(command, env=os.environ | path | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stderr


def our_lines(log):
    """PyTorch's own warnings give its path, which may hold our name."""
    lines = re.sub(r"\S*/torch/\S*", "", log).splitlines()
    return [line for line in lines if "graphopt" in line]


def highlighted(page, pane, start):
    """A real click would scroll the line from under the mouse, which clears the highlights."""
    lines = page.locator(f"#{pane} .line-content")
    index = next(
        i for i, text in enumerate(lines.all_inner_texts()) if text.strip().startswith(start)
    )
    lines.nth(index).dispatch_event("click")
    other = "preGradGraph" if pane == "postGradGraph" else "postGradGraph"
    texts = page.locator(f"#{other} .highlight .line-content").all_inner_texts()
    return {text.partition(":")[0].strip() for text in texts}


@pytest.mark.parametrize("backend", BACKENDS)
def test_tlparse_highlights_a_batch_and_its_siblings(backend, tmp_path):
    variables = {"TORCH_TRACE": str(tmp_path / "trace"), "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}
    assert not our_lines(compile_in_a_process(backend, **variables))
    (log,) = (tmp_path / "trace").iterdir()
    tlparse = [Path(sys.executable).with_name("tlparse"), "--no-browser", "--inductor-provenance"]
    subprocess.run([*tlparse, log, "-o", tmp_path / "out"], check=True, capture_output=True)
    for compilation in ("0_0", "0_1"):  # Training, then inference.
        with browsing(tmp_path / "out" / f"provenance_tracking_-_{compilation}_0.html") as page:
            assert highlighted(page, "postGradGraph", "baddbmm:") == {
                "linear",
                "linear_2",
                "linear_4",
            }
            became = highlighted(page, "preGradGraph", "linear_2:")
            assert "baddbmm" in became and "baddbmm_1" not in became


def test_the_variable_sets_levels_in_python_too():
    log = compile_in_a_process("graphopt_eager", GRAPHOPT_LOG="batch_linear=debug")
    assert "[graphopt.batch_linear] DEBUG: node 'linear'" in log
    assert all(line.startswith("[graphopt.batch_linear]") for line in our_lines(log))


def test_each_component_has_a_logger():
    program = graphopt.capture(*towers(width=8))
    records, handler, logger = [], logging.Handler(), logging.getLogger("graphopt.batch_linear")
    handler.emit = records.append
    logger.parent.addHandler(handler)
    try:
        graphopt.optimize(program)
        assert records == []
        logger.setLevel(logging.INFO)
        graphopt.optimize(program)
    finally:
        logger.setLevel(logging.NOTSET)
        logger.parent.removeHandler(handler)
    assert [(r.name, r.getMessage()) for r in records] == [(logger.name, "2 applied, 0 declined")]
