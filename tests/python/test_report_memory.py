"""Live memory through a step: what the artifacts record, and what the report draws."""

import re

import pytest

import graphopt
from compiling import compiled
from explaining import artifacts_of, browsing, error_of, report_of
from support import read_json
from transformer import decoder

# Each tensor has 1 KB. `h` is saved twice, `x` is the caller's, and `y` is saved and returned.
PAIR = """graphopt 1 post_grad
  forward(x: f32[256]) {
    h = exp(x) @at("m.py", 1, module="first")  v = alias(h)  t = neg(h)
    y = tanh(t) @at("m.py", 2)  return y }
  backward(x: f32[256], h: f32[256], v: f32[256], y: f32[256], dy: f32[256]) {
    a = mul(dy, y)  b = mul(a, h) @at("m.py", 3)  c = mul(b, v)  d = mul(c, x)  dx = neg(d)
    return dx }
  saved x -> x  saved h -> h  saved v -> v  saved y -> y  tangents(dy)"""


def memory_in(folder):
    statistics = read_json(folder / "statistics.json")
    return statistics["memory_before"], statistics["memory_after"]


def peak_of(profile):
    return max(point[1] for point in profile["curve"])


def test_a_saved_value_lives_until_the_backward_last_reads_it(tmp_path):
    before, _ = memory_in(artifacts_of(PAIR, tmp_path))
    assert [point[1] / 1024 for point in before["curve"]] == [1, 1, 2, 3, 4, 4, 4, 3, 3]
    assert (before["backward_begins"], before["input_bytes"]) == (4, 1024)
    assert [(each["role"], each["op"]) for each in before["at_peak"]] == [
        ("saved", "exp"),
        ("result", "tanh"),
        ("temporary", "grad_output"),
        ("temporary", "mul.Tensor"),
    ]


def test_a_long_curve_is_thinned_and_keeps_its_peak(tmp_path):
    calls = [f"v{i + 1} = sin(v{i})" for i in range(9000)]
    calls[4321] = "wide = cat([v4321, v4321, v4321])  v4322 = sum(wide, [0], keepdim=True)"
    graph = f"graph(v0: f32[1]) {{ {' '.join(calls)} return v9000 }}"
    before, _ = memory_in(artifacts_of(graph, tmp_path, "--passes", "remove_dead_code"))
    assert len(before["curve"]) <= 2000
    assert max(before["curve"], key=lambda point: point[1])[:2] == [4321, 16]
    assert [before["curve"][end][0] for end in (0, -1)] == [0, 9000]


@pytest.mark.parametrize("route", ["differentiate", "graphopt_eager"])
def test_before_is_the_pair_whose_saved_values_have_not_been_shrunk(route, tmp_path):
    model, inputs = decoder(depth=2)
    options = {"artifacts": tmp_path, "activation_quantization": {"size_in_mb": 0}}
    folder = tmp_path
    if route == "differentiate":
        graphopt.optimize(graphopt.capture(model, inputs), options | {"training": True})
    else:
        compiled(route, options)(model)(*inputs)
        folder = tmp_path / "rank0" / "graph_0_0"
    before, after = memory_in(folder)
    phase = read_json(folder / "statistics.json")["phases"][-1]
    locations = read_json(folder / "provenance.json")["locations"]
    assert peak_of(after) < peak_of(before)
    for profile, measures in ((before, phase["before"]), (after, phase["after"])):
        assert sum(each["bytes"] for each in profile["at_peak"]) == peak_of(profile)
        # The peak is in the backward of the loss, when all that was saved is still there.
        saved = sum(each["bytes"] for each in profile["at_peak"] if each["role"] == "saved")
        assert saved == pytest.approx(measures["saved_bytes"], rel=0.01)
        assert "cross_entropy" in locations[profile["at_peak"][0]["location"]]["code"]


def test_the_page_plots_both_curves_and_lists_the_peak(tmp_path):
    with browsing(report_of(artifacts_of(PAIR, tmp_path))) as page:
        page.get_by_role("link", name="Memory", exact=True).click()
        page.select_option("#peak-side", "before")
        assert "Before: peak 4 KB" in page.locator("#plot").text_content()
        heights = [
            page.locator(f"#plot path.{s}").bounding_box()["height"] for s in ("before", "after")
        ]
        assert min(heights) > 100
        assert page.inner_text("#roles") == (
            "2 KB of temporaries, 1 KB saved for the backward, 1 KB returned by the model."
        )
        page.hover("#plot", position={"x": 90, "y": 100})
        assert "Before: 1 KB at m.py:1 in first" in page.inner_text("#pointed")
        page.fill("#search", "first")
        assert re.search(
            r"1 KB\s+25%\s+m.py:1\s+first\s+1 . f32\[256\] from exp", page.inner_text("#holdings")
        )
        page.click("#holdings a")
        assert page.inner_text("#story").startswith("in the input's forward: h = ")


def test_a_graph_without_calls_has_a_page(tmp_path):
    with browsing(report_of(artifacts_of("graph(x: f32[4]) { return x }", tmp_path))) as page:
        assert page.inner_text("#verdict") == "No gain in time or memory is expected."
        page.get_by_role("link", name="Memory", exact=True).click()
        page.hover("#plot")
        assert page.inner_text("#peaks") == "Peak 0 B → 0 B."


def test_a_damaged_curve_is_named(tmp_path):
    path = artifacts_of(PAIR, tmp_path) / "statistics.json"
    path.write_text(path.read_text().replace('"curve": [', '"curve": [[1], '))
    assert "statistics.json: a point of a curve is" in error_of("report", path.parent)
