"""A full disk, a closed pipe, an interrupt and a slip of the hand lose nothing."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest

import build_tree
import graphopt
from scaling import chain, write_graph

EXAMPLES = build_tree.REPOSITORY / "docs/examples"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES / "towers.json", "in.json")
    shutil.copy(EXAMPLES / "tuning/h100.yaml", "table.yaml")
    (tmp_path / "options.yaml").write_text("profit: always\n")
    (tmp_path / "out.json").write_text("precious")
    return tmp_path


def run(line, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [build_tree.COMMAND, *line.split()]
    return subprocess.run(command, text=True, check=False, **(streams | options))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def room_for(size):
    """To a process that writes one large file, this is a disk that fills up."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("output", ["out.json", "in.json", "new.json"])
def test_a_full_disk_keeps_the_old_file(folder, output):
    before = contents(folder)
    result = run(f"opt in.json -o {output}", preexec_fn=room_for(1000))
    assert result.returncode == 2
    assert f"cannot write {output}: File too large" in result.stderr
    assert contents(folder) == before


def test_a_full_disk_keeps_all_the_old_artifacts(folder):
    assert run("opt in.json --artifacts art").returncode == 0
    before = contents(folder)
    almost = max(map(len, before.values())) // 2
    result = run("opt in.json --artifacts art --until pre_grad", preexec_fn=room_for(almost))
    assert result.returncode == 2
    assert contents(folder) == before


def test_a_full_standard_output_is_an_error():
    with open("/dev/full", "w") as full:
        result = run("opt in.json", stdout=full)
    assert result.returncode == 2
    assert "cannot write to standard output: No space left" in result.stderr


def test_a_closed_log_costs_no_output(folder, closed_pipe):
    assert run("opt in.json -o out.json --remarks", stderr=closed_pipe).returncode == 0
    assert (folder / "out.json").read_text() == run("opt in.json").stdout


def test_a_closed_standard_output_ends_it_quietly(closed_pipe):
    result = run("print in.json", stdout=closed_pipe)
    assert (result.returncode, result.stderr) == (-signal.SIGPIPE, "")


def test_a_log_that_is_named_as_a_device_is_added_to(folder):
    with open("out.json", "a") as log:
        assert run("opt in.json --stats /dev/stderr", stderr=log).returncode == 0
    assert (folder / "out.json").read_text().startswith("precious{")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_while_writing_leaves_a_whole_file_and_no_draft(folder, number):
    write_graph(folder / "in.json", chain(20_000))
    before = set(os.listdir())
    with subprocess.Popen(
        [build_tree.COMMAND, "print", "--json", "in.json", "-o", "out.json"]
    ) as job:
        while job.poll() is None and set(os.listdir()) == before:
            pass
        job.send_signal(number)
    assert set(os.listdir()) == before
    assert len(json.loads((folder / "out.json").read_text())["nodes"]) == 20_003


@pytest.mark.parametrize(
    "line",
    [
        "opt in.json --stats ./in.json",
        "opt in.json --stats out.json -o out.json",
        "opt in.json --config options.yaml -o options.yaml",
        "opt in.json --table table.yaml -o table.yaml",
        "reduce in.json --table table.yaml -o table.yaml -- false",
        "opt in.json --artifacts art --stats art/statistics.json",
        "print in.json --dot -o in.json",
        "tune in.json --target sm_90 --table table.yaml -o in.json",
        "tune in.json --target sm_90 --table table.yaml --inductor table.yaml",
        "tune in.json --target sm_90 --table table.yaml -o table.yaml",
        "opt in.json --set config=options.yaml -o options.yaml",
        "opt in.json --config site.yaml -o board.yaml",
        "opt in.json --set target_folder=boards --target board -o boards/board.yaml",
        "opt in.json --config options.yaml --stats soft",
        "opt in.json --config soft --stats options.yaml",
        "opt in.json --config options.yaml --stats hard",
        "opt in.json -o absent.json --stats dangling",
        "opt - --stats in.json",
        "reduce in.json -o options.yaml -- cat options.yaml",
    ],
)
def test_an_output_never_replaces_a_file_of_another_kind(folder, line):
    (folder / "boards").mkdir()
    for board in ("board.yaml", "boards/board.yaml"):
        shutil.copy(EXAMPLES / "tuning/board.yaml", board)
    (folder / "site.yaml").write_text("target: board.yaml\n")
    (folder / "soft").symlink_to("options.yaml")
    (folder / "dangling").symlink_to("absent.json")
    (folder / "hard").hardlink_to("options.yaml")
    with open("in.json") as graph:
        expect_refusal(folder, line, stdin=graph)


def expect_refusal(folder, line, **settings):
    before = contents(folder)
    result = run(line, **settings)
    assert result.returncode == 2
    assert "would overwrite" in result.stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("variable", "value", "output"),
    [
        ("GRAPHOPT_CONFIG", "options.yaml", "options.yaml"),
        ("GRAPHOPT_OPTIONS", "config=options.yaml", "options.yaml"),
        ("GRAPHOPT_TUNING_LOG", "log.json", "log.json"),
    ],
)
def test_a_file_that_the_environment_names_is_guarded(folder, monkeypatch, variable, value, output):
    monkeypatch.setenv(variable, value)
    expect_refusal(folder, f"tune in.json --target sm_90 --table table.yaml -o {output}")


def test_tuning_from_python_writes_to_no_configuration(folder):
    (folder / "site.yaml").write_text("version: 1\n")
    with pytest.raises(ValueError, match=r"would overwrite .*site\.yaml, which is a configuration"):
        graphopt.tune(abs, (), "site.yaml", options={"config": "site.yaml"})


def test_a_report_does_not_replace_the_source_that_it_quotes(folder):
    (folder / "model.py").write_text("y = x.relu()\n")
    (folder / "g").write_text('graph(x: f32[4]) { y = relu(x) @at("model.py", 1) return y }')
    assert run("opt g --artifacts art").returncode == 0
    expect_refusal(folder, "report art -o model.py")


def test_clearing_old_artifacts_spares_the_input(folder):
    assert run("opt in.json --artifacts art --set dump_passes=true").returncode == 0
    expect_refusal(folder, f"opt {min(folder.glob('art/passes/*'))} --artifacts art")


def test_artifacts_neither_replace_other_files_nor_are_replaced(folder):
    (folder / "statistics.json").write_text("mine")
    assert "is not graphopt's" in run("opt in.json --artifacts .").stderr
    assert (folder / "statistics.json").read_text() == "mine"
    assert run("opt in.json --artifacts art").returncode == 0
    assert "would overwrite" in run("report art -o art/provenance.json").stderr
    assert "would overwrite" in run("opt art/inductor_post_grad_graph.json --artifacts art").stderr


def test_a_link_stays_a_link_and_a_file_keeps_its_permissions(folder):
    (folder / "out.json").chmod(0o664)
    for link, target in [("old", "out.json"), ("new", "absent.json"), ("loop", "loop")]:
        (folder / link).symlink_to(target)
        assert run(f"opt in.json -o {link}", umask=0o077).returncode == (2 if link == "loop" else 0)
        assert (folder / link).is_symlink()
    assert (folder / "out.json").read_text() == (folder / "absent.json").read_text()
    assert (folder / "out.json").stat().st_mode & 0o777 == 0o664


def test_converting_a_graph_in_place_keeps_its_history():
    assert run("opt in.json -o in.json").returncode == 0
    before = json.loads(run("print --json in.json").stdout)
    assert run("print in.json -o in.json").returncode == 0
    assert len(json.loads(run("print --json in.json").stdout)["history"]) == len(before["history"])


def test_a_file_over_the_limit_is_not_read():
    os.truncate("in.json", 2**31 + 1)
    with open("in.json") as graph:
        results = [run("verify in.json"), run("verify -", stdin=graph)]
    for result in results:
        assert result.returncode == 2
        assert "over the limit of 2 GiB" in result.stderr


@pytest.mark.parametrize("name", ["größe 模型.json", os.fsdecode(b"caf\xe9.json")], ids=ascii)
def test_any_path_works_from_python(folder, name):
    with pytest.raises(ValueError, match=r"cannot read .*json: No such file"):
        graphopt.load(name)
    program = graphopt.load("in.json")
    program.save(folder / name)
    assert str(graphopt.load(name)) == str(program)


def test_python_gives_the_hint_for_a_file_that_is_not_utf_8(folder):
    (folder / "in.json").write_text("{}", encoding="utf-16")
    with pytest.raises(ValueError, match=r"in\.json: line 1, column 1: .* A graph is UTF-8 JSON"):
        graphopt.load("in.json")
