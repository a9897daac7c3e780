"""Small plugins, built by another compiler than graphopt was."""

import subprocess

import build_tree

CLANG = "clang++-19"


def run(*command, status=0, **settings):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def build_library(folder, source):
    path = folder / "libodd.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{build_tree.REPOSITORY}/include", "-xc++", "-"]
    run(CLANG, *flags, "-o", path, input=source)
    return path


def with_rule(body):
    return f"""#include <graphopt/plugin.h>
    using namespace graphopt::plugin;
    GRAPHOPT_PLUGIN(odd, registry) {{
      const auto rule = [](Rewriter& r, const Call& c) -> Outcome {{ {body} }};
      registry.AddRules("mine", "", {{{{"mul", rule}}}});
    }}"""
