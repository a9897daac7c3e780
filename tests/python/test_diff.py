"""`graphopt diff`."""

import json
import re
import subprocess

import pytest

import build_tree
from support import run_command

EXAMPLES = build_tree.REPOSITORY / "docs/examples"
HEADS = EXAMPLES / "tuning/heads.txt"


def diff(*arguments):
    command = [build_tree.COMMAND, "diff", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_editing_one_targets_file_changes_its_decisions_alone(tmp_path):
    names = [row.split()[0] for row in run_command("targets").stdout.splitlines()[1:]]
    for name in names:
        (tmp_path / f"{name}.yaml").write_text(run_command("targets", name).stdout)
    edited = tmp_path / "sm_121.yaml"
    text = re.sub(r"(shared_memory_bytes:) .*", r"\1 49152", edited.read_text())
    edited.write_text(re.sub(r"(call_seconds:) .*", r"\1 1e-6", text))

    sizes = ",".join(str(1 << power) for power in range(0, 15, 2))
    flags = [HEADS, "--json", "--table", EXAMPLES / "tuning/h100.yaml", "--config", "{}"]
    flags += ["--config", json.dumps({"target_folder": str(tmp_path)})]
    flags += [word for symbol in "nkd" for word in ("--grid", f"{symbol}={sizes}")]
    decisions = 0
    for name in names:
        run = diff(*flags, "--target", name)
        result = json.loads(run.stdout)
        assert run.returncode == bool(result["changes"]) == (name == "sm_121")
        decisions += result["decisions"]
        if name == "sm_121":
            assert {"batch_linear", "matmul settings"} <= {c["pass"] for c in result["changes"]}
    assert decisions >= 10_000


def test_it_lists_exactly_what_opt_does_differently():
    def remarks(config):
        log = run_command("opt", EXAMPLES / "towers.json", "--remarks", "--config", config).stderr
        return sorted(re.findall(r"node '(\w+)'.*?: (\w+) (applied|declined) \[(.*?)\]", log))

    sides = ["{}", "{batch_detach: false}"]
    a, b = map(remarks, sides)
    expected = {each[:2] for each in a + b if a.count(each) != b.count(each)}
    run = diff(EXAMPLES / "towers.json", "--json", "--config", sides[0], "--config", sides[1])
    changes = json.loads(run.stdout)["changes"]
    assert expected and {(change["subject"], change["pass"]) for change in changes} == expected
    assert run.stderr.startswith(f"{len(changes)} of ")


def test_a_point_of_the_grid_is_the_graph_with_those_sizes(tmp_path):
    sizes = {"n": "1", "k": "4096", "d": "4096"}
    static = tmp_path / "static.txt"
    static.write_text(re.sub(r"\b[nkd]\b", lambda name: sizes[name[0]], HEADS.read_text()))
    sides = ["--target", "cpu", "--config", "{}", "--config", "{profit: always}"]
    on_grid = diff(HEADS, *sides, *(f"--grid={name}={size}" for name, size in sizes.items()))
    title, _, changes = on_grid.stdout.partition("\n")
    assert title.endswith("heads.txt at d=4096, k=4096, n=1")
    assert "- declined [unprofitable]\n    + applied [siblings]" in changes
    assert changes == diff(static, *sides).stdout.partition("\n")[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --target, --config or --table twice"),
        ("--target sm_90 --grid m=1", "no input has the symbolic size 'm'"),
        ("--target sm_90 --grid n=1,x", "--grid n: expected a number"),
        ("--target sm_90 --grid n", "--grid takes SYMBOL=A,B"),
        ("--target sm_90 --grid n=1 --grid n=2", "gives 'n' twice"),
    ],
)
def test_bad_usage_says_why(flags, message):
    run = diff(HEADS, "--target", "cpu", *flags.split())
    assert (run.returncode, run.stdout) == (2, "")
    assert message in run.stderr
