"""Options from YAML, the environment, flags and Python, and targets as files."""

import re
import subprocess
import types

import pytest
import torch

import build_tree
import graphopt
from graphopt._options import parse_options
from support import read_json, run_command

EXAMPLES = build_tree.REPOSITORY / "docs/examples"
GPUS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return name


def given(*flags):
    """The options that are set, without where."""
    text = run_command("opt", "--print-config", *flags).stdout
    return dict(re.findall(r"^(?!version)([\w.]+): (.*?)(?:  #.*)?$", text, re.MULTILINE))


def error_of(*arguments):
    run = subprocess.run([build_tree.COMMAND, *arguments], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (2, "")
    return run.stderr


PLAIN = "batch_dropout: false\nstrict: true\ndecompose_matmul:\n  min_rows: 1000\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        "# Mine.\r" + PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        "# Mine.\n---\n" + PLAIN.replace("\n", "  # Why.\n") + "...\n",
        PLAIN.replace("1000", "1e3").replace("true", "True").replace("false", "FALSE"),
        PLAIN.replace("1000", "1_000").replace("true", "yes").replace("false", "off"),
        PLAIN.replace("1000", "'1000'").replace(":\n  ", "."),
        "x-rows: &rows 1000\n" + PLAIN.replace("1000", "*rows"),
        "x-base: &base {batch_dropout: false, strict: false}\n<<: *base\n" + PLAIN[21:],
        '{"version": 1, "batch_dropout": false, "strict": true, "decompose_matmul.min_rows": 1e3}',
    ],
)
def test_yaml_means_what_its_author_meant(text):
    assert given("--config", write("a.yaml", text)) == {
        "batch_dropout": "false",
        "decompose_matmul": "true",
        "decompose_matmul.min_rows": "1000",
        "strict": "true",
    }


@pytest.mark.parametrize("text", ["", "\ufeff", "# Nothing yet.\n", "---\n", "{}"])
def test_an_empty_file_sets_nothing(text):
    assert given("--config", write("a.yaml", text)) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nbatch_liner: false", r"a.yaml:2: .*did you mean 'batch_linear'"),
        ("decompose_matmul:\n  min_row: 1", r"a.yaml:2: .*mean 'decompose_matmul.min_rows'"),
        ("max_rounds: many", r"a.yaml:1: option 'max_rounds': expected a number"),
        ("max_rounds: 2.5", r"a.yaml:1: .*expected an integer"),
        ("max_rounds: [1]", r"a.yaml:1: .*not a list"),
        ("max_rounds:", r"a.yaml:1: .*not nothing"),
        ("profit: alway", r"a.yaml:1: .*did you mean 'always'"),
        ("passes: [normalise]", r"a.yaml:1: .*did you mean 'normalize'"),
        ("\n\ntarget: sm90", r"a.yaml:3: .*did you mean 'sm_90'"),
        ("tuning_table: gone.yaml", r"a.yaml:1: .*cannot read .*gone.yaml"),
        ("target_folder: gone", r"a.yaml:1: .*cannot read the folder .*gone"),
        ("strict: true\nstrict: false", r"a.yaml:2: duplicate key 'strict', first on line 1"),
        ("pack_masks: {size_in_mb: 1}\npack_masks.size_in_mb: 2", r"a.yaml:2: duplicate key"),
        ("strict: true\n---\nstrict: false", r"a.yaml:3: a second document"),
        ("version: 2", r"a.yaml:1: version: this graphopt reads version 1, not 2"),
        ("strict: [true", r"a.yaml:1: bad YAML"),
        ("pack_masks:\n\tsize_in_mb: 1", r"a.yaml:2: bad YAML.*line 2 is indented with a tab"),
        ("strict: true\nprofit:\u00a0always\nuntil: pre_grad", r"line 2 has a no-break space"),
        ("- strict", r"a.yaml:1: expected lines of 'key: value'"),
        ("a: &a [*a]", r"a.yaml:1: the alias is inside its own anchor"),
        ("config: a.yaml", r"a.yaml:1: unknown option 'config'"),
        pytest.param("a: " + "[" * 5000, r"a.yaml:1: nested deeper", id="deep"),
    ],
)
def test_a_mistake_names_its_line(text, message):
    assert re.search(message, error_of("opt", "--print-config", "--config", write("a.yaml", text)))
    with pytest.raises(ValueError, match=message):
        parse_options({"config": "a.yaml"})


def test_each_source_overrides_the_ones_before(monkeypatch):
    def check(rounds, *flags, **options):
        assert given(*flags).get("max_rounds", "8") == str(rounds)
        assert parse_options(options).settings["max_rounds"] == rounds

    check(8)
    monkeypatch.setenv("GRAPHOPT_CONFIG", write("site.yaml", "max_rounds: 1\nstrict: true"))
    check(1)
    monkeypatch.setenv("GRAPHOPT_OPTIONS", "profit=always max_rounds=2")
    check(2)
    check(3, "--config", write("mine.yaml", "max_rounds: 3"), config="mine.yaml")
    check(4, "--set", "max_rounds=4", "--config", "mine.yaml", max_rounds=4, config="mine.yaml")
    assert given("--target", "sm_80", "--set", "target=sm_86")["target"] == "sm_80"
    printed = run_command("opt", "--print-config").stdout
    assert "strict: true  # site.yaml:2\n" in printed
    assert "profit: always  # GRAPHOPT_OPTIONS\n" in printed
    monkeypatch.setenv("GRAPHOPT_OPTIONS", "proft=always")
    assert "GRAPHOPT_OPTIONS: unknown option 'proft'" in error_of("opt", "--print-config")


def test_the_printed_configuration_means_the_same():
    flags = ["--config", EXAMPLES / "tuning/config.yaml", "--passes", "", "--training"]
    printed = run_command("opt", "--print-config", *flags).stdout
    assert given("--config", write("again.yaml", printed)) == given(*flags)
    assert "# decompose_cat.max_columns: 31\n" in printed  # The target's, and not the CPU's.


def test_a_file_finds_the_files_beside_it(tmp_path):
    (tmp_path / "site").mkdir()
    write("site/board.yaml", "base: sm_86")
    write("site/all.yaml", "target: board.yaml")
    run_command("opt", EXAMPLES / "towers.json", "--config", "site/all.yaml", "--stats", "s.json")
    assert read_json(tmp_path / "s.json")["target"] == "board"


@pytest.mark.parametrize("name", ["cpu", *GPUS])
def test_a_printed_target_is_a_target_file(name):
    printed = run_command("targets", name).stdout
    assert run_command("targets", write("copy.yaml", printed)).stdout == printed


def test_own_targets_are_listed_and_inherit_nothing_as_measured():
    folder = f"target_folder={EXAMPLES / 'tuning'}"
    printed = run_command("targets", "board", "--set", folder).stdout
    assert "published:\n  shared_memory_bytes: 166912\nassumed:" in printed
    assert "measured" not in printed
    write("board.yaml", printed)
    rows = run_command("targets", "--set", "target_folder=.").stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["cpu", *GPUS, "board"]
    assert rows[-2].split()[:7] == ["sm_121", "101376", "yes", "yes", "yes", "no", "273"]


def test_a_folder_takes_either_ending_but_not_both():
    folder = ["--set", "target_folder=."]
    write("._sm_121.yaml", b"\0\5\26\7")  # As macOS leaves beside a copied file.
    write("sm_121.yml", "base: sm_121\nmeasured: {shared_memory_bytes: 4096}")
    write("board.yml", "base: cpu")
    assert re.search(r"sm_121 +4096 .*\nboard .*\n$", run_command("targets", *folder).stdout)
    assert "did you mean 'board'" in error_of("targets", "bord", *folder)
    write("board.yaml", "base: cpu")
    assert "both board.yaml and board.yml" in error_of("targets", *folder)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "'call_seconds' is missing"),
        ("base: sm90", "t.yaml:1: base: unknown target 'sm90'; did you mean 'sm_90'"),
        ("base: cpu\ncache_bytes: 1", "t.yaml:2: cache_bytes: a figure goes under"),
        ("base: cpu\nassumed:\n  cache_byte: 1", "t.yaml:3: cache_byte: unknown figure; did you"),
        ("base: cpu\nassumed: {cache_bytes: 0}", "t.yaml:2: cache_bytes: expected a number above"),
        ("base: cpu\nassumed: {gathers: no}\nmeasured: {gathers: no}", "t.yaml:3: gathers: dupl"),
    ],
)
def test_a_bad_target_names_its_line(text, message):
    assert message in error_of("targets", write("t.yaml", text))


@pytest.mark.parametrize(
    ("version", "hip", "name", "shared", "bandwidth"),
    [
        ((12, 1), None, "sm_121", 101376, 273e9),
        ((8, 7), None, "sm_87", 12345, 696e9),
        ((7, 5), None, "sm_75", 12345, 2039e9),
        ((9, 4), "7.0", "gfx942", 65536, 2039e9),
    ],
)
def test_the_gpu_is_detected(version, hip, name, shared, bandwidth, monkeypatch):
    gpu = types.SimpleNamespace(
        name='A "new": GPU',
        major=version[0],
        minor=version[1],
        gcnArchName="gfx942:xnack-",
        shared_memory_per_block=65536,
        shared_memory_per_block_optin=12345,
        warp_size=32,
        L2_cache_size=1 << 22,
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    options = parse_options({})
    target = run_command("targets", options.settings["gpu_target"]).stdout
    assert f"name: {name}\n" in target and f"shared_memory_bytes: {shared}\n" in target
    assert float(re.search(r"memory_bytes_per_second: (.*)", target)[1]) == bandwidth

    for device, expected in (("cuda:0", name), ("cpu", "cpu")):
        graph = write("g.txt", f"graph(x: f32[4] on {device}) {{ return x }}")
        run = options.plugins.read(graphopt.load(graph)._json_text, is_traced=False).run(
            options.pairs, 6
        )
        assert f"for target {expected}\n" in run.summary()
    assert parse_options({"gpu_target": "sm_89"}).settings["gpu_target"] == "sm_89"


def test_editing_a_target_file_changes_inductors_cache_key(tmp_path):
    hook = graphopt.inductor_options({"target": tmp_path / write("t.yaml", "base: cpu")})
    before = hook["pre_grad_custom_pass"].uuid()
    write("t.yaml", "base: cpu  # Only a comment.")
    assert hook["pre_grad_custom_pass"].uuid() == before
    write("t.yaml", "base: cpu\nmeasured: {call_seconds: 1e-7}")
    assert hook["pre_grad_custom_pass"].uuid() != before


def test_calibrate_writes_a_target_with_its_measurements(tmp_path):
    state = torch.get_rng_state()
    figures = graphopt.calibrate("mine.yaml")
    assert torch.equal(state, torch.get_rng_state())
    measured = run_command("targets", "mine.yaml").stdout.partition("assumed:")[0]
    assert {k: float(v) for k, v in re.findall(r"  (\w+): (.*)", measured)} == figures
    assert len(figures) == 9 and all(figure > 0 for figure in figures.values())
    run_command("opt", EXAMPLES / "towers.json", "--target", "mine.yaml", "--stats", "s.json")
    assert read_json(tmp_path / "s.json")["target"] == "mine"
