"""`python -m graphopt`: between archives of `torch.export` and graph files."""

import argparse
import io
import itertools
import sys
from pathlib import Path

import torch

from graphopt import _core
from graphopt._exported import capture_exported
from graphopt._program import load


def _capture(arguments: argparse.Namespace) -> None:
    outputs = [arguments.output, arguments.weights_out, arguments.inputs_out]
    _keep_apart(outputs, {"the archive": arguments.archive})
    try:
        with arguments.archive.open("rb") as archive:
            exported = torch.export.load(archive)
    except Exception as error:  # PyTorch's reader has no error type of its own.
        raise ValueError(f"PyTorch cannot load {arguments.archive}: {error}") from error
    program = capture_exported(exported)
    if outputs == ["-", None, None]:
        sys.stdout.buffer.write(program._json_text.encode())
    else:
        program.save("/dev/stdout" if arguments.output == "-" else arguments.output, *outputs[1:])


def _export(arguments: argparse.Namespace) -> None:
    files = {
        "the graph": arguments.graph,
        "the weights": arguments.weights,
        "the inputs": arguments.inputs,
    }
    _keep_apart([arguments.output], files)
    program = load(*files.values(), allow_extra_weights=arguments.allow_extra_weights)
    archive = io.BytesIO()
    try:
        torch.export.save(program.to_exported(), archive)
    except ValueError:
        raise
    except Exception as error:  # Tracing raises whatever an op does.
        raise ValueError(f"PyTorch cannot export {arguments.graph}: {error}") from error
    _core.replace_file(arguments.output, archive.getvalue())


def _keep_apart(outputs: list[str | None], inputs: dict[str, Path | None]) -> None:
    for output, (role, path) in itertools.product(outputs, inputs.items()):
        if output and output != "-" and path and _core.is_same_file(output, path):
            raise ValueError(f"-o would overwrite {role} {path}")


SUMMARIES = {
    "capture": "Write an exported program as a graph file",
    "export": "Write a graph and its weights as a .pt2 archive",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m graphopt")
    commands = parser.add_subparsers(dest="command", required=True)
    capture = commands.add_parser("capture", help=SUMMARIES["capture"])
    capture.add_argument("archive", type=Path, help="A file from torch.export.save that you trust")
    capture.add_argument("-o", "--output", default="-", help="By default, standard output")
    capture.add_argument("--weights-out", help="Write its weights here, as safetensors")
    capture.add_argument("--inputs-out", help="Write its example inputs here")
    export = commands.add_parser("export", help=SUMMARIES["export"])
    export.add_argument("graph", type=Path)
    export.add_argument("-o", "--output", required=True)
    export.add_argument("--weights", type=Path, help="Safetensors, by their state_dict names")
    export.add_argument("--allow-extra-weights", action="store_true")
    export.add_argument(
        "--inputs", type=Path, help="The archive's example inputs; zeros by default"
    )
    arguments = parser.parse_args()
    try:
        (_capture if arguments.command == "capture" else _export)(arguments)
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
