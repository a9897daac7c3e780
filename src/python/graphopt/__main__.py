"""`python -m graphopt capture`: turns an archive of `torch.export` into a graph file."""

import argparse
import sys
from pathlib import Path

import torch

from graphopt import _core
from graphopt._exported import capture_exported


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m graphopt")
    commands = parser.add_subparsers(dest="command", required=True)
    capture = commands.add_parser("capture", help="Write an exported program as a graph file")
    capture.add_argument("archive", type=Path, help="A file from torch.export.save that you trust")
    capture.add_argument("-o", "--output", default="-", help="By default, standard output")
    arguments = parser.parse_args()
    if arguments.output != "-" and _core.is_same_file(arguments.output, arguments.archive):
        parser.exit(2, f"error: -o would overwrite the archive {arguments.archive}\n")
    try:
        with arguments.archive.open("rb") as archive:
            exported = torch.export.load(archive)
    except Exception as error:  # PyTorch's reader has no error type of its own.
        parser.exit(2, f"error: PyTorch cannot load {arguments.archive}: {error}\n")
    try:
        program = capture_exported(exported)
        if arguments.output == "-":
            sys.stdout.buffer.write(program._json_text.encode())
        else:
            program.save(arguments.output)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
