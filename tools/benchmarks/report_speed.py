"""Times how long a large report takes to open in headless Chromium, and to answer each action."""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

import build_tree
from command import run_optimizer
from scaling import SHAPES, write_graph

_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def _place_in_layers(path: Path) -> None:
    """Gives each call a line and a module, as in a model with a hundred nodes in each layer."""
    graph = json.loads(path.read_text())
    graph["locations"] = []
    for node in graph["nodes"]:
        if node["op"] == "call_function":
            node["location"] = index = len(graph["locations"])
            line, module = index % 100 + 1, f"layers.{index // 100}.part{index % 100 // 5}"
            graph["locations"].append({"file": "model.py", "line": line, "module": module})
    path.write_text(json.dumps(graph))


def _steps(page: Page, report: Path) -> Iterator[str]:
    page.goto(report.as_uri())
    yield "open"
    page.fill("#search", "layers.7")
    yield "search"
    page.fill("#search", "")
    yield "clear"
    page.click("nav a[href='#memory']")
    page.wait_for_selector("#plot path", state="attached")
    yield "memory"
    page.click("nav a[href='#trace']")
    page.wait_for_selector("#output .row")
    yield "panes"
    page.select_option("#node-kind", "calls")
    yield "filter"
    page.locator("#output .row").last.dispatch_event("click")
    yield "click"
    page.fill("#search", "layers.7")
    yield "search"
    page.fill("#search", "")
    yield "clear"
    page.locator("#input").evaluate("pane => pane.scrollTop = pane.scrollHeight / 2")
    yield "scroll"
    page.click("nav a[href='#dataflow']")
    page.wait_for_selector("#output-picture svg")
    yield "pictures"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=50_000)
    nodes = parser.parse_args().nodes

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for shape, make_nodes in SHAPES.items():
            source, report = Path(folder, "graph.json"), Path(folder, f"{shape}.html")
            write_graph(source, make_nodes(nodes))
            _place_in_layers(source)
            run_optimizer(source, "--artifacts", folder)
            page = browser.new_page()
            start = time.perf_counter()
            subprocess.run([build_tree.COMMAND, "report", folder, "-o", report], check=True)
            row = f"{shape:8}{report.stat().st_size / 1e6:5.1f} MB"
            row += f"  write {time.perf_counter() - start:.2f} s"
            start = time.perf_counter()
            for step in _steps(page, report):
                page.evaluate(_PAINTED)
                row += f"  {step} {time.perf_counter() - start:.2f} s"
                start = time.perf_counter()
            print(row, flush=True)


if __name__ == "__main__":
    main()
