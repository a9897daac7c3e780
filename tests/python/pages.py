"""Follows a page of the manual as a reader would: each block in turn, in the current folder.

python           Run, all in one namespace.
output           What the Python before it has printed.
sh               Run by bash, except the lines that install something.
console          Each `$ command` is run, and must print what follows. `...` is any lines.
graphopt, json   A graph, which must be valid.

A block of any other kind, or a graph, is saved to the file that its first line names: `# a.yaml`.
"""

import contextlib
import io
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import build_tree

ROOT = build_tree.REPOSITORY
# CI runs the first two, and test_packaging.py installs the package.
INSTALLS = re.compile(
    r"^(tools/quickstart|tools/test|sudo apt install|python3 -m venv)\s.*", re.MULTILINE
)


def blocks(page):
    """Each as its language and its text."""
    return re.findall(r"^```(\S*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def expect_printed(shown, printed):
    shown, printed = (re.sub(r"[\d.]+ ms", "some ms", text.rstrip()) for text in (shown, printed))
    pattern = "".join(
        r"(?:.*\n)*" if line == "..." else re.escape(line) + r"\n" for line in shown.splitlines()
    )
    assert re.fullmatch(pattern, printed + "\n"), f"the page shows\n{shown}\nbut got\n{printed}"


def _bash(script, **settings):
    """A `cd` lasts, as it would in the reader's shell."""
    folder = Path(os.environ["HOME"], "last-folder")
    result = subprocess.run(
        ["bash", "-ec", f"trap 'pwd > {folder}' EXIT\n{script}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **settings,
    )
    os.chdir(folder.read_text().strip())
    return result


def _run_script(script):
    for line in script.replace("\\\n", "").splitlines():
        if INSTALLS.match(f"{line}\n"):
            continue
        if line.startswith("python -m graphopt"):  # A process would import PyTorch again.
            with mock.patch.object(sys, "argv", shlex.split(line)[2:]):
                runpy.run_module("graphopt", run_name="__main__")
        else:
            result = _bash(line)
            assert result.returncode == 0, f"{line}\n{result.stdout}"


def _run_transcript(transcript):
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript, re.MULTILINE)
    assert commands
    for command, shown in commands:
        result = _bash(command)
        assert result.returncode in (0, 1), result.stdout  # 1 reports a difference.
        expect_printed(shown, result.stdout)


def follow(page, names, skip=()):
    """Runs each block but those in the languages `skip`. The Python's globals are `names`."""
    printed = io.StringIO()
    for language, text in blocks(page):
        name = re.match(r"# ([\w.]+)\n", text)
        if name:
            Path(name[1]).write_text(text)
        if language in skip:
            continue
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(text, names)
        elif language == "output":
            expect_printed(text, printed.getvalue())
        elif language == "sh":
            _run_script(text)
        elif language == "console":
            _run_transcript(text)
        elif language in ("graphopt", "json"):
            result = _bash("graphopt verify --strict -", input=text)
            assert result.returncode == 0, result.stdout
        else:
            assert name, f"nothing runs this block:\n{text}"
            assert (ROOT / page).read_text().count(name[1]) > 1, f"no command reads {name[1]}"
