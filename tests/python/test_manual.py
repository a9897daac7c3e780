"""The manual's commands and snippets run, its links lead somewhere, and it leaves nothing out."""

import json
import os
import re
import runpy
import subprocess
import sys

import jsonschema
import pytest

import build_tree
import graphopt
import write_reference
from generator.motifs import generate
from support import readme_script, run_command

ROOT = build_tree.REPOSITORY
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/graph.schema.json").read_text()))


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert found
    return found


def piped(text, *arguments):
    command = [build_tree.COMMAND, *arguments, "-"]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(
    "page", "getting-started python compile modules regions memory optimus tuning casts".split()
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(f"docs/{page}.md", "python")), {})


def test_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(build_tree.COMMAND.parent), prepend=os.pathsep)
    names = {}
    exec(readme_script(), names)
    assert names["outputs"][0].shape == names["x"].shape


def test_the_page_on_weights_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    (saving, loading), (script,) = (blocks("docs/weights.md", each) for each in ("python", "sh"))
    exec(saving, names)
    for line in script.replace("\\\n", "").splitlines():
        if line.startswith("python -m"):
            monkeypatch.setattr(sys, "argv", line.split()[2:])
            runpy.run_module("graphopt", run_name="__main__")
        else:
            run_command(*line.split()[1:])
    exec(loading, names)


def test_the_first_commands_run(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    path = {"PATH": f"{build_tree.COMMAND.parent}:{os.environ['PATH']}"}
    script = "".join(blocks("docs/getting-started.md", "sh"))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=path, text=True)
    assert "batch_linear" in printed
    assert "float8" in (tmp_path / "pair.json").read_text()


def test_graphs_are_valid():
    pages = ("README.md", "docs/format.md")
    texts = [text for page in pages for text in blocks(page, "graphopt")]
    for text in texts + blocks("docs/format.md", "json"):
        piped(text, "verify", "--strict")


def test_the_readme_shows_what_opt_does():
    before, after = blocks("README.md", "graphopt")
    assert after in piped(piped(before, "opt", "--until", "pre_grad"), "print")


def test_the_reference_is_current():
    page = write_reference.PAGE.read_text()
    assert page == write_reference.reference(), "run tools/write_reference.py"
    names = re.findall(r"^  (?:  ([\w.]+)=|(\w+) +.*\]$)", run_command("passes").stdout, re.M)
    assert len(names) > 50
    assert not [name for name in map("".join, names) if f"| `{name}` |" not in page]


def test_the_schema_accepts_what_graphopt_writes():
    stored = [*ROOT.glob("tests/formats/released/*.v1.json"), *ROOT.glob("docs/examples/*.json")]
    stored.remove(ROOT / "tests/formats/released/tuning_log.v1.json")
    texts = [path.read_text() for path in stored] + blocks("docs/format.md", "json")
    texts += [piped(generate(seed, for_evaluator=True).to_json(), "opt") for seed in range(20)]
    texts.append(run_command("opt", ROOT / "docs/examples/ranker.json", "--training").stdout)
    for text in texts:
        SCHEMA.validate(json.loads(text))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"stage"', '"phase"'),
        ('"float32"', '"float33"'),
        ('"op": "call_method", ', ""),
        ('{"node": "y"}', '{"node": "y", "size": 1}'),
    ],
)
def test_the_schema_refuses_what_graphopt_refuses(right, wrong, tmp_path):
    text = blocks("docs/format.md", "json")[0].replace(right, wrong)
    assert not SCHEMA.is_valid(json.loads(text))
    (tmp_path / "graph.json").write_text(text)
    with pytest.raises(ValueError, match=r"phase|float33|'op'|one key"):
        graphopt.load(tmp_path / "graph.json")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_every_page_and_public_name_is_listed():
    readme, python, embedding = (
        (ROOT / page).read_text() for page in ("README.md", "docs/python.md", "docs/embedding.md")
    )
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
    assert not [name for name in graphopt.__all__ if not re.search(rf"`{name}\b", python)]
    headers = [path.name for path in (ROOT / "include/graphopt").glob("*.h")]
    assert not [name for name in headers if f"`{name}`" not in embedding]
