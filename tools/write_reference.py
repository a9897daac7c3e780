"""Writes docs/reference.md from what `graphopt passes` prints, and from the op table."""

import re
import subprocess
from collections.abc import Iterable, Sequence

import build_tree
from core_aten import core_operators
from graphopt import _core

PAGE = build_tree.REPOSITORY / "docs" / "reference.md"

_PASS = re.compile(r"^  (\w+) +(.*) \[(.*)\]$", re.MULTILINE)
_PIPELINE = re.compile(r"^  (\w+) +(.*)\n    (.*)$", re.MULTILINE)
_REASON = re.compile(r"^  ([\w-]+) +(.*)$", re.MULTILINE)
_OPTION = re.compile(r"^    ([\w.]+)=(.*)\n        (.*)$", re.MULTILINE)


def _section(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |\n" for cells in (head, *rows))
    return f"## {title}\n\n{first}{'|---' * len(head)}|\n{''.join(others)}"


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _options(title: str, listing: str) -> str:
    rows = [(_code(key), _code(value), text) for key, value, text in _OPTION.findall(listing)]
    return _section(title, ("Key", "Default", "Meaning"), rows)


def _names(targets: Iterable[str]) -> str:
    short = (name.removeprefix("aten.").removesuffix(".default") for name in sorted(targets))
    return ", ".join(map(_code, short))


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
    rows = [(f"{title} ({len(names)})", _names(names)) for title, names in groups.items()]
    note = "The shape of `nonzero` depends on data, so only the evaluator can tell it.\n"
    return f"{_section('Operators', ('Kind', 'Operators'), rows)}\n{note}"


def reference() -> str:
    listing = subprocess.check_output([build_tree.COMMAND, "passes"], text=True)
    passes, pipelines, global_options, reasons, _targets = listing.split("\n\n")
    pass_rows = [(_code(name), text, traits) for name, text, traits in _PASS.findall(passes)]
    pipeline_rows = [
        (_code(name), text, ", ".join(map(_code, steps.split(","))))
        for name, text, steps in _PIPELINE.findall(pipelines)
    ]
    reason_rows = [(_code(code), text) for code, text in _REASON.findall(reasons)]
    return "\n".join(
        [
            "<!-- Written by tools/write_reference.py. -->\n# Reference\n",
            "What `graphopt passes` lists, and the operators. [Passes](passes.md) explains it,\n"
            "and [Configuration](configuration.md) says where options are set.\n",
            _section("Passes", ("Pass", "What it does", "Stages and numerics"), pass_rows),
            _section("Pipelines", ("Pipeline", "What it does", "Steps"), pipeline_rows),
            _options("Global options", global_options),
            _options("Options of passes", passes),
            _section("Reasons for declining", ("Code", "Meaning"), reason_rows),
            _operators(),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
