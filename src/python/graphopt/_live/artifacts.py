"""The folder of one compiled graph, which both stages of its optimization write to."""

import collections
import contextlib
import re
import shlex
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from graphopt import _core
from graphopt._live.lineage import Lineage
from graphopt._live.trace_log import is_tracing
from graphopt._torch import CompileContext

_times_used: collections.Counter[tuple[Path, int]] = collections.Counter()
_latest = threading.local()  # A graph's second stage follows its first, on one thread.


class Artifacts:
    """Without a folder nothing is written, and unless `is_traced` nothing is gathered either."""

    def __init__(self, folder: Path | None, is_traced: bool = False) -> None:
        self._folder = folder
        self._is_traced = is_traced
        self._gathered = _core.Artifacts()
        self._lineage: Lineage | None = None
        self._stage = ""
        self._is_last = True
        self._subgraphs = 0

    @staticmethod
    def of_graph(root: Path | None, stage: str, is_last: bool) -> "Artifacts":
        """A post-grad stage continues what the pre-grad stage of its compilation began."""
        key = (root, CompileContext.current_compile_id())
        earlier_key, artifacts = vars(_latest).pop("graph", (None, None))
        if stage == "pre_grad" or earlier_key != key:
            artifacts = Artifacts(root and _new_folder(root), is_tracing())
        artifacts._is_last = is_last
        if not is_last:
            _latest.graph = key, artifacts
        return artifacts._begin(stage)

    def of_subgraph(self) -> "Artifacts":
        self._subgraphs += 1
        folder = self._folder and self._folder / f"subgraph{self._subgraphs}"
        return Artifacts(folder)._begin(self._stage)

    @property
    def reproducer(self) -> Path | None:
        """Holds what repeats this stage without the model."""
        return self._folder and self._folder / self._stage

    def write_input(
        self, text: str, options: Sequence[tuple[str, str]], plugins: Sequence[str]
    ) -> None:
        if not self.reproducer:
            return
        settings = (f"{key}={value}" for key, value in options if key != "dump_passes")
        command = ["graphopt", "opt", "input.json", *(w for s in settings for w in ("--set", s))]
        command += [word for library in plugins for word in ("--plugin", library)]
        files = {"input.json": text, "command.sh": shlex.join(command) + "\n"}
        for name, contents in files.items():
            (self.reproducer / name).write_text(contents, encoding="utf-8")

    def write_failure(self, modules: Sequence[GraphModule]) -> None:
        """Call it while handling the exception."""
        if self.reproducer:
            graphs = (module.print_readable(print_output=False) for module in modules)
            parts = [f"PyTorch {torch.__version__}", traceback.format_exc(), *graphs]
            (self.reproducer / "error.txt").write_text("\n\n".join(parts), encoding="utf-8")

    @contextlib.contextmanager
    def applying(self, run: _core.Run, graphs: Mapping[str, Graph]) -> Iterator[dict[str, Any]]:
        """Records the run once the block has applied it, and named its nodes in the dict."""
        traces = list(self._lineage.traces(graphs)) if self._lineage else []
        values: dict[str, Any] = {}
        yield values
        if not self._folder and not self._is_traced:
            return
        self._gathered.add(run, traces)
        if not self._is_last:
            self._lineage = Lineage(graphs["graph"], values)
        if self._folder and not self._is_outdone_by(self._folder):
            self._gathered.save(str(self._folder))

    def files(self) -> dict[str, str]:
        return self._gathered.files()

    def _is_outdone_by(self, folder: Path) -> bool:
        """A cache hit may skip the second stage, whose files from an earlier run still hold."""
        if self._is_last or not (folder / "post_grad").exists():
            return False
        files = self._gathered.files()
        starts = (name for name in files if name.startswith(("before_", "remarks", "passes/")))
        return (folder / "manifest.json").exists() and all(
            (folder / name).exists()
            and (folder / name).read_bytes().startswith(files[name].encode())
            for name in starts
        )

    def _begin(self, stage: str) -> "Artifacts":
        self._stage = stage
        if self.reproducer:
            self.reproducer.mkdir(parents=True, exist_ok=True)
            (self.reproducer / "error.txt").unlink(missing_ok=True)  # An earlier run's.
        return self


def _new_folder(root: Path) -> Path:
    """Named as Dynamo names the compilation in its logs, which is the same on every run."""
    distributed = torch.distributed
    is_running = distributed.is_available() and distributed.is_initialized()
    compilation = str(CompileContext.current_compile_id() or "")
    name = "_".join(["graph", *re.findall(r"\d+", compilation)])
    folder = root / f"rank{distributed.get_rank() if is_running else 0}" / name
    # DDP compiles one frame in several parts, whereas a new attempt replaces the last.
    key = (folder, getattr(CompileContext.current_trace_id(), "attempt", 0))
    count = _times_used[key] = _times_used[key] + 1
    return folder if count == 1 else folder.with_name(f"{name}.{count}")
