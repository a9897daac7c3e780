"""The installed package and its two examples, and plugins built by another compiler."""

import re
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import build_tree
import graphopt
from compiling import ALWAYS, BACKENDS, compiled, watching
from plugins import CLANG, build_library, run, with_rule
from workloads.agreement import expect_agreement
from workloads.models import towers

DOCS = build_tree.REPOSITORY / "docs"
LIBRARIES = ("absl", "fmt", "hwy", "spdlog", "yaml-cpp")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it is installed, as a package manager would."""
    root = tmp_path_factory.mktemp("package")
    run("cmake", "--install", build_tree.BUILD, "--prefix", root / "first")
    return (root / "first").rename(root / "prefix")


def build_example(name, prefix, *settings):
    source = shutil.copytree(DOCS / "examples" / name, prefix.parent / name)
    configure = ["-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", *settings]
    run("cmake", *configure, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", cwd=source)
    run("cmake", "--build", "build", cwd=source)
    return source


@pytest.fixture(scope="module")
def acme(prefix):
    return build_example("plugin", prefix, f"-DCMAKE_CXX_COMPILER={CLANG}") / "build/libacme.so"


def run_transcripts(page, folder, prefix):
    """Runs each `$ command` of the page, which must print what the page shows, times apart."""
    transcripts = re.findall(r"```console\n\$ (.*?)\n(.*?)```", (DOCS / page).read_text(), re.S)
    assert transcripts
    for command, shown in transcripts:
        printed = run(*shlex.split(command), cwd=folder, env={"PATH": str(prefix / "bin")})
        assert re.sub(r"[\d.]+ ms", "", printed) == re.sub(r"[\d.]+ ms", "", shown)


def test_the_embedding_tutorial_runs_outside_the_tree(prefix):
    folder = build_example("embed", prefix)
    run_transcripts("embedding.md", folder, prefix)
    model, inputs = towers(width=4, batch=64)
    files = [folder / name for name in ("graph", "weights", "inputs", "results")]
    graphopt.capture(model.eval(), inputs).save(*files[:3])
    assert "fuse_tiles" in run(folder / "build/serve", *files, env={})
    torch.testing.assert_close(load_file(files[3])["0"], model(*inputs))
    assert not re.search("python|torch", run("ldd", folder / "build/serve"))


def test_the_plugin_tutorial_runs_outside_the_tree(prefix, acme):
    folder = acme.parents[1]
    assert "clang" in run("readelf", "-p", ".comment", acme)
    assert "clang" not in run("readelf", "-p", ".comment", prefix / "bin/graphopt")
    run("ctest", "--test-dir", acme.parent, "--no-tests=error")
    run_transcripts("plugins.md", folder, prefix)
    assert len((folder / "fold_scale.cc").read_text().splitlines()) <= 40


def test_the_plugin_component_needs_no_other_library(prefix, tmp_path):
    (call,) = re.findall(r"`(find_package.*? plugin\))`", (DOCS / "plugins.md").read_text())
    source = shutil.copytree(DOCS / "examples/plugin", tmp_path / "acme")
    script = (source / "CMakeLists.txt").read_text().partition("find_package(GTest")[0]
    (source / "CMakeLists.txt").write_text(script.replace("find_package(graphopt REQUIRED)", call))
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in LIBRARIES]
    run("cmake", "-S.", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", *hidden, cwd=source)
    run("cmake", "--build", "build", cwd=source)
    plugin = source / "build/libacme.so"
    assert "fold_scale" in run(build_tree.COMMAND, "passes", "--plugin", plugin)


@pytest.mark.parametrize(("page", "example"), [("embedding.md", "embed"), ("plugins.md", "plugin")])
def test_a_tutorials_code_is_its_examples(page, example):
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines())

    sources = lines(
        "".join(
            path.read_text() for path in (DOCS / "examples" / example).iterdir() if path.is_file()
        )
    )
    blocks = re.findall(r"```(?:cpp|cmake|python)\n(.*?)```", (DOCS / page).read_text(), re.S)
    assert len(blocks) > 3
    assert [block for block in blocks if lines(block) not in sources] == []


def test_public_headers_compile_alone_and_keep_our_libraries_out(prefix):
    headers = sorted((prefix / "include").rglob("*.h"))
    assert len(headers) > 10
    for header in headers:
        standard = (
            "-std=c++17" if "plugin" in header.relative_to(prefix).as_posix() else "-std=c++20"
        )
        included = run(
            "g++", standard, "-fsyntax-only", "-H", f"-I{prefix}/include", "-xc++", header
        )
        assert not re.search("nlohmann|spdlog|/fmt/", included)
    run(
        "gcc",
        "-std=c99",
        "-pedantic-errors",
        "-fsyntax-only",
        prefix / "include/graphopt/plugin/abi.h",
    )


def test_a_plugin_links_nothing_of_ours(acme):
    assert not re.search("graphopt|absl|fmt", run("objdump", "-p", acme).replace(str(acme), ""))
    assert "graphopt::" not in run("nm", "-DC", "--undefined-only", acme)


def test_every_command_takes_a_plugin(acme):
    listed = run(build_tree.COMMAND, "passes", "--plugin", acme)
    for part in (
        "fold_scale.allow_16_bits=false",
        "fold_scale,batch",
        "acme::snake(",
        "plugin 'acme'",
    ):
        assert part in listed
    graph = acme.parents[1] / "heads.txt"
    assert "not inferred: 3 x acme.snake" in run(build_tree.COMMAND, "verify", graph)
    assert "not inferred" not in run(build_tree.COMMAND, "verify", "--plugin", acme, graph)
    assert "passed" in run(build_tree.COMMAND, "check", graph, graph, "--plugin", acme)


NEWER = """#include <graphopt/plugin/abi.h>
extern "C" const GraphoptPlugin* graphopt_plugin() {
  static const GraphoptPlugin plugin = {GRAPHOPT_ABI_VERSION + 1, "odd", {}};
  return &plugin;
}"""
BAD_LIBRARIES = {
    "is no graphopt plugin": "int answer() { return 42; }",
    "version 2 of the plugin ABI": NEWER,
    "it threw: oops": with_rule('throw std::runtime_error("oops");'),
    "would break the graph": with_rule('r.Remove(c); return Applied("gone");'),
}


@pytest.mark.parametrize("message", BAD_LIBRARIES)
def test_a_bad_plugin_is_named_and_nothing_is_written(message, tmp_path):
    library = build_library(tmp_path, BAD_LIBRARIES[message])
    graph, output = DOCS / "examples/plugin/heads.txt", tmp_path / "out.json"
    error = run(
        build_tree.COMMAND,
        "opt",
        graph,
        "-o",
        output,
        "--plugin",
        library.name,
        status=2,
        cwd=tmp_path,
    )
    assert message in error and "libodd.so" in error
    assert not output.exists()
    program = graphopt.capture(lambda x: x * 2, (torch.ones(2),))
    with pytest.raises((ValueError, RuntimeError), match=f"libodd.so.*{message}"):
        graphopt.optimize(program, {"plugins": library})


def test_a_missing_or_repeated_plugin_is_named(acme, tmp_path):
    (tmp_path / "notes.so").write_text("text " * 100)
    for libraries, message in [
        ([tmp_path / "gone.so"], "cannot load the plugin .*gone.so: .*No such file"),
        ([tmp_path / "notes.so"], "cannot load the plugin .*notes.so: .*ELF"),
        ([acme, acme], "duplicate name: plugin 'acme' .* is already loaded"),
    ]:
        flags = [word for library in libraries for word in ("--plugin", library)]
        assert re.search(message, run(build_tree.COMMAND, "passes", *flags, status=2))
        with pytest.raises(ValueError, match=message):
            graphopt.inductor_options({"plugins": libraries})


def test_a_wrong_rule_fails_the_check(tmp_path):
    library = build_library(
        tmp_path, with_rule('r.Replace(c, c["self"]); return Applied("wrong");')
    )
    graph = "graph(x: f32[4]) { y = mul(x, 3) return y }"
    printed = run(
        build_tree.COMMAND, "opt", "-", "--check", "--plugin", library, status=1, input=graph
    )
    assert "the graphs differ" in printed


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 4)

    def forward(self, x):
        return self.linear(0.5 * x)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_rule_fires_under_torch_compile(acme, backend):
    with watching() as seen:
        rewrite = compiled(backend, {**ALWAYS, "plugins": [acme]})
        expect_agreement(lambda: (Scaled(), (torch.randn(32, 8, requires_grad=True),)), rewrite)
    (mul,) = [node for node in seen[0].module.graph.nodes if "mul" in str(node.target)]
    assert "weight" in mul.args[0].name


def test_the_examples_script_fires_the_rule_and_batches_the_op(acme):
    script = acme.parents[1] / "compile.py"
    driver = f"import build_tree, runpy; runpy.run_path({str(script)!r})"
    logged = run(sys.executable, "-c", driver, acme, cwd=build_tree.REPOSITORY / "tools")
    assert re.search(r"fold_scale +8 applied", logged) and re.search(
        r"batch_custom +1 applied", logged
    )


def test_a_plugins_code_keys_inductors_cache(acme, tmp_path):
    def key(*plugins):
        return graphopt.inductor_options({"plugins": plugins})["pre_grad_custom_pass"].uuid()

    same, other = shutil.copy(acme, tmp_path / "same.so"), tmp_path / "other.so"
    other.write_bytes(acme.read_bytes() + b"\0")
    assert key(acme) == key(same)
    assert len({key(), key(acme), key(other)}) == 3


def test_a_schema_that_is_not_pytorchs_is_refused(tmp_path):
    source = """#include <graphopt/plugin.h>
    GRAPHOPT_PLUGIN(odd, r) { r.AddOp("odd::scale(Tensor x, float by=1.0) -> Tensor"); }"""
    options = {"plugins": [build_library(tmp_path, source)]}
    program = graphopt.capture(lambda x: x * 2, (torch.ones(2),))
    graphopt.optimize(program, options)
    torch.library.define("odd::scale", "(Tensor x, float by=2.0) -> Tensor")
    with pytest.raises(ValueError, match=r"plugin 'odd'.*by=1.0.*PyTorch has.*by=2"):
        graphopt.optimize(program, options)
