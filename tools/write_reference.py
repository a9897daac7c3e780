"""Writes docs/reference.md from the docstrings, the command's help and listings, and the ops."""

import inspect
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence

import build_tree
import graphopt
from core_aten import core_operators
from graphopt import _core
from graphopt.__main__ import SUMMARIES

PAGE = build_tree.REPOSITORY / "docs" / "reference.md"

_PASS = re.compile(r"^  (\w+) +(.*) \[(.*)\]$", re.MULTILINE)
_PIPELINE = re.compile(r"^  (\w+) +(.*)\n    (.*)$", re.MULTILINE)
_REASON = re.compile(r"^  ([\w-]+) +(.*)$", re.MULTILINE)
_OPTION = re.compile(r"^    ([\w.]+)=(.*)\n        (.*)$", re.MULTILINE)
_COMMAND = re.compile(r"^  (\w+) +(.*)$", re.MULTILINE)
_USAGE = re.compile(r"^Usage: (.*)$", re.MULTILINE)
# CLI11 starts the meaning in column 30, on the next line if the flag reaches that far.
_FLAG = re.compile(r"^  (-.{26} |-.*\n {30})(\S.*)$", re.MULTILINE)
_SPELLING = re.compile(r"([-\w,]+)( [A-Za-z][\w|=,]*\b(?<!Needs)(?<!Excludes))?")

_INTRODUCTION = """<!-- Written by tools/write_reference.py. -->
# Reference

This page is generated from the code. [Setting options](configuration.md) says how to set an option.
*Siblings* are [parallel calls of one op](batching.md), *stock kernels* are PyTorch's own, a *pair*
is [a forward and a backward graph](training.md), and the *host* is the program that runs a graph.
"""


def _output(*arguments: str) -> str:
    return subprocess.check_output([build_tree.COMMAND, *arguments], text=True)


def _section(title: str, *paragraphs: str) -> str:
    return "\n\n".join([f"## {title}", *paragraphs]) + "\n"


def _definitions(items: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"- {term}: {meaning}" for term, meaning in items)


def _code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts)


def _function(name: str, function: Callable[..., object]) -> tuple[str, str]:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return _code(f"{name}{inspect.Signature(parameters)}"), summary


def _python_names() -> Iterator[tuple[str, str]]:
    for name in sorted(graphopt.__all__, key=lambda name: name[0].isupper()):
        public = getattr(graphopt, name)
        if not inspect.isclass(public):
            yield _function(name, public)
            continue
        yield _code(name), (inspect.getdoc(public) or "").partition("\n")[0]
        for key, method in vars(public).items():
            if inspect.isfunction(method) and not key.startswith("_"):
                yield _function(f"{name}.{key}", method)


def _commands() -> Iterator[str]:
    """A flag is explained under the first command in which it has that meaning."""
    explained = set()
    for name, summary in _COMMAND.findall(_output("--help")):
        text = _output(name, "--help")
        new, repeated = [], []
        for head, meaning in _FLAG.findall(text)[1:]:  # The first is --help.
            flag, value = _SPELLING.findall(head)[0]
            if (flag, meaning) in explained:
                repeated.append(flag.partition(",")[0])
            else:
                new.append((_code(flag.replace(",", ", ") + value), meaning))
            explained.add((flag, meaning))
        usage = _USAGE.findall(text)[0].replace(" [OPTIONS]", "")
        yield f"**{_code(usage)}**: {summary}." + f" It takes {_code(*repeated)}." * bool(repeated)
        if new:
            yield _definitions(new)
    for name, summary in SUMMARIES.items():
        yield f"**`python -m graphopt {name}`**: {summary}."


def _options(listing: str) -> str:
    """Passes that have the same option share its line."""
    keys: dict[tuple[str, str, str], list[str]] = {}
    for key, default, meaning in _OPTION.findall(listing):
        keys.setdefault((key.rpartition(".")[2], default, meaning), []).append(key)
    return _definitions(
        (_code(*same) + f" ({_code(default)})" * bool(default), meaning)
        for (_, default, meaning), same in keys.items()
    )


def _passes(listing: str) -> str:
    return _definitions(
        (_code(name), f"{summary} ({traits.removeprefix('pre_grad, post_grad, ')})")
        for name, summary, traits in _PASS.findall(listing)
    )


def _pipelines(listing: str) -> str:
    return _definitions(
        (_code(name), f"{summary} ({_code(*steps.split(','))})")
        for name, summary, steps in _PIPELINE.findall(listing)
    )


def _names(targets: Iterable[str]) -> str:
    short = (name.removeprefix("aten.").removesuffix(".default") for name in sorted(targets))
    return _code(*short)


def _operators() -> str:
    table, core = _core.op_schemas(), {str(op): op for op in core_operators()}
    known = {name for name, op in table.items() if op["has_type_rule"] and op["has_kernel"]}
    # A size is defined by the number that it is, which has no gradient.
    sizes = {name for name, op in core.items() if "Tensor" not in str(op._schema.returns[0].type)}
    derived = {name for name in known - sizes if table[name]["has_derivative"]}
    groups = {
        "Core ATen, with a type rule, a kernel and a derivative": core.keys() & derived,
        "Core ATen, with a type rule and a kernel, for results that take no gradient": (
            core.keys() & known - derived
        ),
        "Core ATen, and unknown": core.keys() - known,
        "Others, with a type rule and a kernel": known - core.keys(),
    }
    return _definitions((f"{kind} ({len(names)})", _names(names)) for kind, names in groups.items())


def reference() -> str:
    passes, pipelines, global_options, reasons, _targets = _output("passes").split("\n\n")
    sections = [
        _section("Python", "`help()` describes the arguments.", _definitions(_python_names())),
        _section("Commands", *_commands()),
        _section(
            "Passes",
            "In parentheses are its stage, if it runs in only one, and its "
            "[numerics class](passes.md#numerics).",
            _passes(passes),
        ),
        _section("Pipelines", _pipelines(pipelines)),
        _section("Global options", "Defaults are in parentheses.", _options(global_options)),
        _section("Options of passes", _options(passes)),
        _section(
            "Reasons for declining",
            _definitions((_code(code), text) for code, text in _REASON.findall(reasons)),
        ),
        _section(
            "Operators",
            _operators(),
            "The shape of `nonzero` depends on data, so only the evaluator can tell it.",
        ),
    ]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE.write_text(reference())
