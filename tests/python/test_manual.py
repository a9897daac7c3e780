"""The manual's commands and snippets run, its links lead somewhere, and it leaves nothing out."""

import json
import os
import re
import subprocess

import jsonschema
import pytest
import torch

import build_tree
import graphopt
import pages
import write_reference
from generator.motifs import generate
from support import run_command
from workloads.models import towers

ROOT = build_tree.REPOSITORY
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/graph.schema.json").read_text()))

# Building them takes long, and test_plugins.py builds the same examples and checks their excerpts.
CPP_TUTORIALS = ["embedding.md", "plugins.md"]
# test_rules_in_pytorch.py runs rules.md, whose op can be defined only once.
FOLLOWED = [
    page.name
    for page in PAGES[1:]
    if pages.blocks(page) and page.name not in [*CPP_TUTORIALS, "rules.md"]
]


def blocks(page, language):
    found = [text for kind, text in pages.blocks(page) if kind == language]
    assert found
    return found


def piped(text, *arguments):
    command = [build_tree.COMMAND, *arguments, "-"]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Stands for the reader's checkout and home, with the command on the PATH."""
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    (tmp_path / "build").symlink_to(build_tree.BUILD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(build_tree.COMMAND.parent), prepend=os.pathsep)


@pytest.mark.filterwarnings("error:graphopt changed nothing")
@pytest.mark.parametrize("page", FOLLOWED)
def test_a_page_can_be_followed(page, checkout):
    pages.follow(f"docs/{page}", {})


@pytest.mark.slow
@pytest.mark.parametrize("page", CPP_TUTORIALS)
def test_a_cpp_tutorial_can_be_followed(page, checkout):
    pages.follow(f"docs/{page}", {}, skip=("cpp", "cmake", "python"))


@pytest.mark.filterwarnings("error:graphopt changed nothing")
def test_the_readmes_line_optimizes_a_model(checkout):
    model, (x,) = towers(width=4, batch=64)
    names = {"graphopt": graphopt, "model": model.eval(), "x": x}
    pages.follow("README.md", names)
    assert isinstance(names["model"], graphopt.OptimizedModule)
    torch.testing.assert_close(names["model"](x), model(x))


@pytest.mark.parametrize(
    "block",
    [
        "sh\ngraphopt opt missing.json",
        "console\n$ graphopt --help\n...\nno such line\n...",
        "output\nnever printed",
        "graphopt\ngraph() { return y }",
        "yaml\n# unread.yaml\nprofit: always",
        "cpp\nint main() {}",
    ],
)
def test_a_wrong_or_unrun_block_is_noticed(block, checkout, tmp_path):
    (tmp_path / "page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError):
        pages.follow(tmp_path / "page.md", {})


def test_the_reference_is_current():
    page = write_reference.PAGE.read_text()
    assert page == write_reference.reference(), "run tools/write_reference.py"
    names = re.findall(r"^  (?:  ([\w.]+)=|(\w+) +.*\]$)", run_command("passes").stdout, re.M)
    assert len(names) > 50
    assert not [name for name in map("".join, names) if f"`{name}`" not in page]
    assert not [name for name in graphopt.__all__ if not re.search(rf"`{name}\b", page)]
    for command in re.findall(r"^  (\w+) ", run_command("--help").stdout, re.M):
        entry = re.search(rf"\*\*`graphopt {command}\b(.*?)\n(\*\*|##)", page, re.DOTALL)[1]
        flags = re.findall(r"^  (-[\w-]+)", run_command(command, "--help").stdout, re.M)
        assert [flag for flag in flags if f"`{flag}" not in entry] == ["-h"]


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


def test_every_page_and_header_is_listed():
    readme, embedding = ((ROOT / page).read_text() for page in ("README.md", "docs/embedding.md"))
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
    assert all((ROOT / image).exists() for image in re.findall(r'<img src="(.*?)"', readme))
    headers = [path.name for path in (ROOT / "include/graphopt").glob("*.h")]
    assert not [name for name in headers if f"`{name}`" not in embedding]
