"""The report in headless Chromium, and the same picture from `print --dot`."""

import json
import re
import subprocess
import xml.etree.ElementTree as ElementTree

import pytest

import build_tree
import graphopt
from explaining import artifacts_of, browsing, report_of
from scaling import chain, write_graph
from support import read_json, run_command
from transformer import decoder
from workloads.models import towers

ODD = "</script><img src=x onerror=\"throw 1\"> 'é漢' \\N &lt; {{data}}"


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
        assert page.locator("h2:visible").first.inner_text() == "What you gained"
        assert re.match(r"[\d.]+. less time in the forward, ", page.inner_text("#verdict"))
        assert "Batches sibling" in page.inner_text("#rewrites")
    assert f"Calls\n{written['before']['calls']} → {written['after']['calls']}\n" in cards[1]
    assert re.fullmatch(r"Estimated time\n[\d.]+ µs → [\d.]+ µs\n[\d.]+. less", cards[0])
    kilobytes = [f"{pair[when]['saved_bytes'] / 1024:.3g} KB" for when in ("before", "after")]
    assert "Saved for the backward\n" + " → ".join(kilobytes) in cards[-2]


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
    folder = artifacts_of(graph, tmp_path)
    remarks = (folder / "remarks.jsonl").read_text()
    hopeless = next(
        json.loads(line) for line in remarks.splitlines() if '"line": 3' in line and "false" in line
    )
    # A user's own pass is shown although it gives no gain.
    (folder / "remarks.jsonl").write_text(remarks + json.dumps(hopeless | {"pass": "mine"}))
    with browsing(report_of(folder)) as page:
        assert page.locator("#misses a").all_inner_texts() == ["m.py:2", "m.py:1", "m.py:3"]
        assert "mine [" in page.inner_text("#misses tbody tr:last-child")
        assert "What to do: Write out of place" in page.inner_text("#misses tbody tr")
        assert re.search(r"m.py:2\s+large(?s:.*)to gain. The copy stays", page.inner_text("#costs"))
        page.select_option("#miss-pass", "batch_pointwise")
        assert page.locator("#misses a").all_inner_texts() == ["m.py:1", "m.py:3"]
        page.select_option("#miss-pass", "")
        page.check("#miss-all")
        assert page.locator("#misses a").all_inner_texts()[2:] == ["m.py:3", "m.py:3"]
        page.click("#misses a")
        assert names(page, "#input .chosen") == ["c"]
        assert page.inner_text("#source .linked") == "large"
        assert "written in place at node 'w'" in page.inner_text("#story")


def test_a_search_finds_a_layer_by_its_short_name_in_every_view(tmp_path):
    folder = tmp_path / "art"
    graphopt.optimize(graphopt.capture(*decoder()), {"training": True, "artifacts": folder})
    with browsing(report_of(folder)) as page:

        def microseconds():
            number, unit = page.inner_text("#costs td b").split()
            return float(number) * {"µs": 1, "ms": 1000}[unit]

        assert "self.down_proj(" in page.inner_text("#costs tbody tr")
        page.keyboard.press("/")
        page.keyboard.type("o_proj")
        assert "12 modules: layers.*.self_attn.o_proj." in page.inner_text("#found")
        of_all = microseconds()
        page.fill("#search", "self.layers[1] o_proj")
        assert "1 module: layers.1.self_attn.o_proj." in page.inner_text("#found")
        assert microseconds() == pytest.approx(of_all / 12, rel=0.02)

        page.get_by_role("link", name="Source and graphs").click()
        page.fill("#search", "up_proj")  # Its line has a down_proj too.
        page.select_option("#node-kind", "calls")
        calls = page.locator("#input .row").all_inner_texts()
        assert len(calls) == 12 and all("up_proj_weight" in call for call in calls)
        page.select_option("#node-graph", "backward")
        assert page.locator("#output .heading").all_inner_texts() == ["backward"]
        page.fill("#search", "3.layer_scale")
        assert "mul_3" in names(page, "#input .row")
        page.fill("#search", "gelu")
        page.get_by_role("link", name="Dataflow").click()
        assert page.locator("#input-picture .node:not(.faded)", has_text="gelu").count() > 0
        assert page.locator("#input-picture .faded").count() > 0

        page.fill("#search", "nothing(")
        page.get_by_role("link", name="Summary").click()
        assert page.locator("#summary-view tbody tr").count() == 0
        page.get_by_role("link", name="Show everything").click()
        assert page.is_visible("#verdict")


def test_a_long_graph_has_only_the_rows_near_the_view_in_the_page(tmp_path):
    calls = " ".join(f"v{i + 1} = sin(v{i})" for i in range(3000))
    folder = artifacts_of(f"graph(v0: f32[4]) {{ {calls} return v3000 }}", tmp_path)
    with browsing(report_of(folder)) as page:
        page.get_by_role("link", name="Source and graphs").click()
        page.locator("#input").evaluate("pane => pane.scrollTop = pane.scrollHeight")
        page.click('#input [data-name="v2999"]')
        assert names(page, "#output .linked") == ["v2999"]
        assert page.locator(".row").count() < 1000


def test_a_released_folder_opens_in_every_view(tmp_path):
    folder = build_tree.REPOSITORY / "tests/formats/released/artifacts.v1"
    run_command("report", folder, "-o", tmp_path / "report.html")
    with browsing(tmp_path / "report.html") as page:
        assert "simplify_layout" in page.inner_text("#rewrites")
        page.get_by_role("link", name="Memory", exact=True).click()
        page.get_by_text("an earlier graphopt").wait_for()
        page.get_by_role("link", name="Source and graphs").click()
        page.click('#input [data-name="y"]')
        assert "model.py:7" in page.inner_text("#story")


def test_odd_names_and_lines_stay_text(tmp_path):
    source, odd = tmp_path / "<b>é.py", json.dumps(ODD)
    source.write_text(f"# {ODD}\r\ny = {ODD}\r\n")
    graph = f"""graph(x: f32[4]) {{
      %{odd} = clone(x) @at({json.dumps(str(source))}, 2, module={odd}, code={odd})
      y = {odd}(%{odd})  return y }}"""
    with browsing(report_of(artifacts_of(graph, tmp_path))) as page:
        page.fill("#search", ODD)
        assert ODD in page.inner_text("#misses") and ODD in page.inner_text("#found")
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
