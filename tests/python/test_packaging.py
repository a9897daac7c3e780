"""The extension keeps to itself, and an installed package works outside the checkout."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import build_tree
from graphopt import _core

DOCS = build_tree.REPOSITORY / "docs"
TRAINING = build_tree.REPOSITORY / "tests/python/train_installed.py"
THROUGH_INDUCTOR = """import torch
model, x = torch.nn.TransformerEncoderLayer(16, 2, dropout=0), torch.randn(4, 8, 16)
fast = torch.compile(model, backend="graphopt", options={"strict": True})
torch.testing.assert_close(fast(x), model(x))"""
CUDA_USER = """cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES CXX)
find_package(graphopt REQUIRED COMPONENTS cuda)
add_executable(main main.cc)
target_link_libraries(main graphopt::cuda)"""
CUDA_MAIN = """#include <cstdio>
#include <graphopt/casts_cuda.h>
int main() { std::puts(graphopt::fp8::cuda::SupportsDevice() ? "a device" : "no device"); }"""
NEEDS_NVCC = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")


def run(*command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def inline_code(page, start):
    """The words of the page's one code span that starts so."""
    (span,) = re.findall(rf"`({start}[^`]*)`", (DOCS / page).read_text())
    return span.split()


def test_extension_exports_only_its_entry_point():
    assert run("nm", "-D", "--defined-only", "-j", _core.__file__).split() == ["PyInit__core"]


def test_extension_links_no_part_of_pytorch():
    needed = re.findall(r"NEEDED\s+(\S+)", run("objdump", "-p", _core.__file__))
    assert any("libstdc++" in name for name in needed)
    assert not any(re.search("torch|c10|cuda", name) for name in needed)


def test_objects_that_outlive_the_interpreter_print_nothing():
    script = "import ctypes, _core; ctypes.pythonapi.Py_IncRef(ctypes.py_object(_core.Context([])))"
    folder = os.path.dirname(_core.__file__)
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_stub_lists_the_extensions_functions():
    stub = (build_tree.REPOSITORY / "src/python/graphopt/_core.pyi").read_text()
    public = {name for name in dir(_core) if not name.startswith("_")}
    assert set(re.findall(r"^(?:def |class |(?=[A-Z_]+:))(\w+)", stub, re.MULTILINE)) == public


def test_the_checkout_trains_on_the_runtime_under_a_budget(capsys):
    runpy.run_path(str(TRAINING), run_name="__main__")
    assert "trains on its runtime" in capsys.readouterr().out


def self_contained_wheel(folder):
    script = build_tree.REPOSITORY / "tools" / "wheel"
    run(script, sys.executable, env=os.environ | {"GRAPHOPT_WHEEL_DIR": str(folder)})
    (wheel,) = folder.glob("*manylinux*.whl")
    names = "\n".join(zipfile.ZipFile(wheel).namelist())
    for part in ("libs/libabsl_", "libs/libfmt", "graphopt/py.typed", "graphopt/_core.pyi"):
        assert part in names
    return wheel


def last_commit(_folder):
    return f"git+{build_tree.REPOSITORY.as_uri()}"


def install(folder, *arguments):
    """Returns the new environment's scripts and its packages."""
    scripts = folder / "env" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent)
    (packages,) = scripts.parent.glob("lib/python*/site-packages")
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))  # Saves gigabytes.
    run(scripts / "pip", "install", *arguments, cwd=build_tree.REPOSITORY)
    return scripts, packages


@pytest.mark.slow
@pytest.mark.parametrize("source", [self_contained_wheel, last_commit])
def test_installed_package_trains_on_the_runtime_under_a_budget(source, tmp_path):
    scripts, packages = install(tmp_path, source(tmp_path))
    outside = {"cwd": tmp_path, "env": {"PATH": f"{scripts}:{os.defpath}"}}
    assert run(scripts / "python", shutil.copy(TRAINING, tmp_path), **outside).startswith(
        str(packages)
    )
    run(scripts / "python", "-c", THROUGH_INDUCTOR, **outside)
    example = shutil.copy(DOCS / "examples/ranker.json", tmp_path)
    run(scripts / "graphopt", "opt", example, "-o", "out.json", "--check", **outside)

    flags = [*inline_code("plugins.md", "-shared"), f"-I{packages}/graphopt/include"]
    sources = [DOCS / f"examples/plugin/{name}.cc" for name in ("acme", "fold_scale", "snake")]
    run("c++", *flags, *sources, "-o", "libacme.so", **outside)
    assert "fold_scale" in run("graphopt", "passes", "--plugin", "./libacme.so", **outside)


@pytest.mark.slow
@NEEDS_NVCC
def test_a_package_with_the_cuda_casts_imports_without_a_gpu(tmp_path):
    scripts, packages = install(tmp_path, *inline_code("casts.md", "pip install")[2:])
    (extension,) = packages.glob("graphopt/_core.*.so")
    assert f"{packages}/graphopt/libgraphopt_cuda" in run("ldd", extension)
    run(scripts / "python", shutil.copy(TRAINING, tmp_path), cwd=tmp_path)


@pytest.mark.slow
@NEEDS_NVCC
def test_the_cuda_component_links_without_the_toolkit(tmp_path):
    build, prefix = tmp_path / "build", tmp_path / "prefix"
    run(*inline_code("casts.md", "cmake -D"), "-S", build_tree.REPOSITORY, "-B", build)
    run("cmake", "--build", build, "--parallel", str(os.cpu_count()))
    run("cmake", "--install", build, "--prefix", prefix)
    (tmp_path / "CMakeLists.txt").write_text(CUDA_USER)
    (tmp_path / "main.cc").write_text(CUDA_MAIN)
    run("cmake", "-S.", "-Buser", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "user", cwd=tmp_path)
    assert run(tmp_path / "user/main", env={"CUDA_VISIBLE_DEVICES": ""}) == "no device\n"
