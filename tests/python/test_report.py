"""The report in headless Chromium, and the same picture from `print --dot`."""

import json
import re
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest

import build_tree
import graphopt
from explaining import artifacts_of, browsing
from scaling import chain, write_graph
from support import read_json, run_command
from workloads.models import towers

ODD = "</script><img src=x onerror=\"throw 1\"> 'é漢' \\N &lt; {{data}}"


def report_of(folder):
    run_command("report", folder, "-o", folder.parent / "report.html")
    return folder.parent / "report.html"


def names(page, selector):
    return page.locator(selector).evaluate_all("rows => rows.map(row => row.dataset.name)")


def labels_in(dot):
    svg = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True, check=True)
    assert "Warning: " not in svg.stderr
    return [text.text for text in ElementTree.fromstring(svg.stdout).findall(".//{*}text")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers") / "art"
    options = {"training": True, "activation_quantization": {"size_in_mb": 0}, "artifacts": folder}
    graphopt.optimize(graphopt.capture(*towers(width=8)), options)
    return folder


def test_it_opens_on_the_figures_before_and_after(trained):
    written, pair = read_json(trained / "statistics.json")["phases"]
    with browsing(report_of(trained)) as page:
        cards = page.locator(".card:visible").all_inner_texts()
    assert f"Calls\n{written['before']['calls']} → {written['after']['calls']}\n" in cards[0]
    assert re.fullmatch(r"Estimated time\n[\d.]+ µs → [\d.]+ µs\n[\d.]+. less", cards[1])
    kilobytes = [f"{pair[when]['saved_bytes'] / 1024:.3g} KB" for when in ("before", "after")]
    assert "Saved for the backward\n" + " → ".join(kilobytes) in cards[-1]


def test_a_click_in_any_pane_highlights_the_others(trained):
    mappings = read_json(trained / "inductor_provenance_tracking_node_mappings.json")
    with browsing(report_of(trained)) as page:
        page.get_by_role("link", name="Source and graphs").click()
        page.click('#input [data-name="linear_2"]')
        assert set(names(page, "#output .linked")) == set(mappings["preToPost"]["linear_2"])
        assert "up(" in page.inner_text("#source .linked")
        assert "of which this is slice 1" in page.inner_text("#story")
        page.keyboard.press("ArrowDown")
        assert names(page, ".chosen") == ["relu_1"]

        page.click('#output [data-name="baddbmm_1"]')
        assert names(page, "#input .linked") == mappings["postToPre"]["baddbmm_1"]
        assert "down(" in page.inner_text("#source .linked")

        page.locator("#source .row", has_text="torch.concat(").click()
        assert "concat" in names(page, "#input .linked") and names(page, "#output .linked")
        assert "baddbmm" not in names(page, "#output .linked")

        page.get_by_role("link", name="Dataflow").click()
        page.locator("#input-picture .node", has_text="8 \u00d7 relu").click()
        assert page.locator("#output-picture .linked", has_text="relu").count() == 1
        page.get_by_role("link", name="Source and graphs").click()
        assert names(page, "#input .chosen") == ["relu", *(f"relu_{i}" for i in range(1, 8))]


def test_misses_are_ranked_by_gain_and_lead_to_their_line(tmp_path):
    graph = """graph(x: f32[4], u: f32[4], v: f32[1024, 1024]) {
      a = relu_(x) @at("m.py", 1, code="small")  b = relu_(u)
      c = clone(v) @at("m.py", 2, code="large")  w = add_(c, 1)
      d = tanh(x) @at("m.py", 3, code="hopeless")  e = tanh(d)
      return c, e }"""
    with browsing(report_of(artifacts_of(graph, tmp_path))) as page:
        assert page.locator("#misses a").all_inner_texts() == ["m.py:2", "m.py:1", "m.py:3"]
        page.click("#misses a")
        assert names(page, "#input .chosen") == ["c"]
        assert page.inner_text("#source .linked") == "large"
        assert "written in place at node 'w'" in page.inner_text("#story")


def test_odd_names_and_lines_stay_text(tmp_path):
    source, odd = tmp_path / "<b>é.py", json.dumps(ODD)
    source.write_text(f"# {ODD}\r\ny = {ODD}\r\n")
    graph = f"""graph(x: f32[4]) {{
      %{odd} = clone(x) @at({json.dumps(str(source))}, 2, module={odd}, code={odd})
      y = {odd}(%{odd})  return y }}"""
    with browsing(report_of(artifacts_of(graph, tmp_path))) as page:
        assert ODD in page.inner_text("#misses")
        page.click("#misses a")
        assert names(page, "#input .chosen") == [ODD]
        assert page.locator("#source .row").all_inner_texts() == [f"# {ODD}", f"y = {ODD}"]
        assert ODD in page.inner_text("#story")
        page.get_by_role("link", name="Dataflow").click()
        assert ODD in page.locator("#input-picture .chosen").text_content()
        assert page.locator("img, #source b").count() == 0
    assert f"{ODD} = clone" in labels_in(run_command("print", tmp_path / "in.txt", "--dot").stdout)


def test_a_file_that_is_no_python_or_has_changed_is_not_read(tmp_path):
    for name in ("notes.txt", "changed.py"):
        (tmp_path / name).write_text("private\n")
    graph = f"""graph(x: f32[4]) {{ a = exp(x) @at("{tmp_path}/notes.txt", 1)
      b = neg(a) @at("{tmp_path}/changed.py", 1, code="as recorded")  return b }}"""
    page = report_of(artifacts_of(graph, tmp_path)).read_text()
    assert "as recorded" in page and "private" not in page


def test_without_graphviz_the_rest_is_still_there(trained, tmp_path):
    command = [build_tree.COMMAND, "report", trained, "-o", tmp_path / "report.html"]
    run = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, check=True)
    assert b"they need Graphviz" in run.stderr
    with browsing(tmp_path / "report.html") as page:
        page.get_by_role("link", name="Dataflow").click()
        assert "Install Graphviz" in page.inner_text("#input-picture p")


def test_the_picture_does_not_grow_with_siblings_or_past_reading(tmp_path):
    counts = []
    for width in (4, 64):
        graphopt.capture(*towers(width=width)).save(tmp_path / "graph.json")
        labels = labels_in(run_command("print", tmp_path / "graph.json", "--dot").stdout)
        assert labels.count(f"{width} \u00d7 linear") == 2
        counts.append(len(labels))
    assert counts[0] == counts[1]
    write_graph(tmp_path / "graph.json", chain(5000))
    assert 20 < run_command("print", tmp_path / "graph.json", "--dot").stdout.count("[id=") <= 400
