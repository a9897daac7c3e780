"""Ways to write artifacts and to read them, in a terminal or a browser."""

import contextlib
import shutil
import subprocess

from playwright.sync_api import sync_playwright

import build_tree
from support import read_json, run_command


def artifacts_of(graph, folder, *flags):
    """Optimizes a graph in the text form, and returns its artifacts' folder."""
    (folder / "in.txt").write_text(graph)
    output = ("-o", folder / "out.json", "--artifacts", folder / "art")
    run_command("opt", folder / "in.txt", *output, *flags)
    return folder / "art"


def explain(folder, what):
    return run_command("explain", folder, what).stdout


def report_of(folder):
    run_command("report", folder, "-o", folder.parent / "report.html")
    return folder.parent / "report.html"


def error_of(*arguments, **settings):
    command = [build_tree.COMMAND, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, check=False, **settings)
    assert run.returncode == 2, run.stderr
    return run.stderr


def mappings_in(folder):
    return read_json(folder / "inductor_provenance_tracking_node_mappings.json")


def contents_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@contextlib.contextmanager
def browsing(path):
    """A page in headless Chromium, which must raise no error and fetch nothing."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert errors == []
        assert requests == [path.as_uri()]
