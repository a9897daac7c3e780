"""The files that let someone repeat one optimization without the model."""

import itertools
import shlex
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.fx import GraphModule

_numbers = itertools.count()


class Artifacts:
    """A folder for one graph, below `root`. Without a root, nothing is written."""

    def __init__(self, root: Path | None, stage: str) -> None:
        self.folder = root and root / f"rank{_rank()}" / f"{next(_numbers)}_{stage}"
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name in ("output.json", "error.txt"):  # An earlier run's would mislead.
                (self.folder / name).unlink(missing_ok=True)

    def write(self, name: str, text: str) -> None:
        if self.folder:
            (self.folder / name).write_text(text, encoding="utf-8")

    def write_command(self, options: Sequence[tuple[str, str]]) -> None:
        settings = (word for key, value in options for word in ("--set", f"{key}={value}"))
        self.write("command.sh", shlex.join(["graphopt", "opt", "input.json", *settings]) + "\n")

    def write_failure(self, modules: Sequence[GraphModule]) -> None:
        """Call it while handling the exception."""
        if self.folder:
            graphs = (module.print_readable(print_output=False) for module in modules)
            parts = [f"PyTorch {torch.__version__}", traceback.format_exc(), *graphs]
            self.write("error.txt", "\n\n".join(parts))


def _rank() -> int:
    distributed = torch.distributed
    return (
        distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
    )
