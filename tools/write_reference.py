"""Writes docs/reference.md from what `graphopt passes` prints."""

import re
import subprocess
from collections.abc import Iterable, Sequence

import build_tree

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
            "What `graphopt passes` lists. [Passes](passes.md) explains it, and\n"
            "[Configuration](configuration.md) says where options are set.\n",
            _section("Passes", ("Pass", "What it does", "Stages and numerics"), pass_rows),
            _section("Pipelines", ("Pipeline", "What it does", "Steps"), pipeline_rows),
            _options("Global options", global_options),
            _options("Options of passes", passes),
            _section("Reasons for declining", ("Code", "Meaning"), reason_rows),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(reference())
