"""The C++ core. Graphs cross as JSON text, and bad input raises ValueError."""

import enum
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from torch import Tensor

_T = TypeVar("_T")

def canonicalize(json_text: str, /) -> str:
    """Reads and verifies a graph, infers its types, and writes it back."""

def to_text(json_text: str, /) -> str:
    """Prints a graph in the text form."""

def replace_file(path: str | os.PathLike[str], contents: bytes, /) -> None:
    """Atomically."""

def load_tensors(
    graph: str,
    weights: str | os.PathLike[str] | None,
    inputs: str | os.PathLike[str] | None,
    allows_extra: bool,
) -> dict[str, tuple[str, list[int], Tensor]]:
    """By the name of each node, its dtype, its shape and its bytes, which map the file."""

def save_with_tensors(
    graph: str,
    path: str | os.PathLike[str],
    tensors: dict[str, tuple[str, list[int], Tensor]],
    weights: str | os.PathLike[str] | None,
    inputs: str | os.PathLike[str] | None,
) -> None:
    """Replaces all of the files, or none."""

class Document:
    """A graph that has been read."""

    text: str
    def unknown_calls(self) -> list[str]:
        """The names of the calls that fit no built-in op."""

    def run(self, options: list[tuple[str, str]], log_level: int, /) -> Run:
        """Levels are spdlog's."""

class Run:
    """One run of the pipeline."""

    def graph(self, keeps_history: bool, /) -> str:
        """The optimized graph."""

    def edits(self) -> str:
        """What src/api/edits.h describes."""

    def constant_nodes(self) -> list[str]:
        """Those of the optimized graph that depend on frozen weights alone."""

    def batched_dropouts(self) -> bool: ...
    def size_bounds(self) -> dict[str, int]:
        """The dropouts whose masks depend on whether they have at most so many elements."""

    def decisions(self) -> dict[str, str]:
        """With a tuning table: each decision that came up, and its policy."""

    def unmet_requests(self) -> list[str]:
        """A warning for a lossy pass or tuning table without effect, or a budget in doubt."""

    def reached_limit(self) -> str | None:
        """A warning that names the last rewrite within `rewrite_limit`, if it was this run's."""

    def rewrites(self) -> int: ...
    def summary(self) -> str: ...
    def statistics(self) -> str:
        """What `--stats` writes."""

    def logs(self) -> list[tuple[str, int, str]]:
        """Each record's component, level and message."""

class RewriteTrial:
    """The RewriteTrial of graphopt/check.h."""

    def graph(self) -> str: ...
    def compared(self) -> int: ...
    def differences(self) -> list[str]: ...
    def flaws(self) -> list[str]: ...
    def remarks(self) -> list[tuple[str, str, bool]]:
        """Each one's pass and code, and whether it was applied."""

class Artifacts:
    """What explains one run, or several that follow each other."""

    def add(self, run: Run, traces: list[tuple[str, str, str, str, int, int]], /) -> None:
        """The traces are those of src/explain/optimization_record.h."""

    def files(self) -> dict[str, str]: ...
    def save(self, folder: str, /) -> None: ...

class Context:
    """The built-in ops and passes, and those of some plugins. Options are `--set` pairs."""

    def __init__(self, plugins: list[str], /) -> None: ...
    def read(self, json_text: str, is_traced: bool, /) -> Document:
        """A traced graph has no invalid call."""

    def try_rewrite(self, graph: str, options: list[tuple[str, str]], /) -> RewriteTrial: ...
    def resolve_options(
        self, options: list[tuple[str, str]], writes_artifacts: bool, /
    ) -> dict[str, bool | int | float | str]:
        """Checks the options, and returns the value of every setting."""

    def plugin_schemas(self) -> dict[str, list[str]]:
        """Those of each plugin's ops, by its description."""

    def log_components(self) -> list[str]: ...
    def environment_log_levels(self) -> dict[str, int]:
        """What $GRAPHOPT_LOG asks for, by component. The empty name stands for the others."""

class Files:
    """The targets and the tuning table that some options name."""

    def __init__(self, context: Context, options: list[tuple[str, str]], /) -> None: ...
    def contents(self) -> str: ...
    def decisions(self) -> dict[str, str]: ...
    def table_with(self, decisions: dict[str, str], otherwise: str, /) -> str:
        """The table as YAML, with these policies in place of its own."""

    def has_matmuls(self) -> bool: ...
    def fit(
        self,
        op: str,
        dtype: str,
        batch_m_n_k: tuple[int, int, int, int],
        has_mx_scales: bool,
        has_static_k: bool,
        /,
    ) -> tuple[str, list[tuple[str, bool]]]:
        """Inductor's entries as JSON, and for each setting a report and whether it is notable."""

def join_list(items: list[str], /) -> str: ...
def read_rules(option: str, /) -> list[bytes]: ...
def unknown_targets(context: Context, rules: str, /) -> list[str]: ...
def with_pytorch_ops(
    context: Context, schemas: list[str], run: Callable[..., object], /
) -> Context: ...
def is_same_file(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> bool: ...
def guarding_files(work: Callable[[], _T]) -> _T:
    """Raises ValueError where `work` would overwrite a file that it takes for something else."""

class TuningLog:
    """As the environment sets it."""

    def record(self, subject: str, choices: Sequence[tuple[str, str, float | None]], /) -> str:
        """Takes each choice's name, outcome and seconds, and returns the lines to show."""

def expand_options(context: Context, options: list[tuple[str, str]], /) -> list[tuple[str, str]]:
    """Puts the environment's options first, and a file's in the place of each `config`."""

def target_files(folder: str, /) -> dict[str, str]: ...
def built_in_targets() -> list[str]: ...
def save_target(source: str, path: str, /) -> None:
    """Writes a target's every figure, atomically."""

def add_decisions(path: str, decisions: dict[str, str], /) -> None:
    """Creates a tuning table or adds to it, atomically."""

def written_inputs(text: str, /) -> list[int]: ...
def matches_path(pattern: str, path: str, /) -> bool: ...
def budget_kind(memory_budget: str, /) -> Literal["none", "bytes", "fraction", "least"]: ...
def is_dtype(name: str, /) -> bool:
    """Whether the format has a dtype of this name."""

def save(json_text: str, path: str, /) -> None:
    """Replaces the file atomically."""

def load(path: str, /) -> str:
    """Reads and verifies a graph file."""

def op_schemas() -> dict[str, dict[str, Any]]:
    """By target: its parameters and spellings, and which rules it has."""

_Matrix = tuple[int, int, int, int, int, int]  # An address, and the fields of fp8::Layout.
_Stored = tuple[int, int, tuple[int, int, bool, bool, bool]]  # Codes, scales and an fp8::Recipe.

def cast_on_cpu(
    wide: _Matrix,
    stored: list[_Stored],
    writes_wide: bool,
    parallel_for: int,
    threads: int,
    instruction_set: int,
    /,
) -> None:
    """Column blocks may be followed by row blocks. The last argument indexes `instruction_sets`."""

def cast_on_gpu(wide: _Matrix, stored: list[_Stored], writes_wide: bool, stream: int, /) -> bool:
    """Does nothing, and returns False, if this build has no kernels for the current device."""

def instruction_sets() -> list[str]:
    """Those that this machine runs, best first. The scalar reference comes after them."""

def advise_huge_pages(address: int, size: int, /) -> None: ...

class Access(enum.Enum):
    ROOT = ...
    VARS = ...
    KEY = ...
    INDEX = ...
    NO_KEY = ...

class Test(enum.Enum):
    NONE = ...
    EQUALS = ...
    HAS_KEYS = ...

class TreeGuard:
    def __init__(self, rows: tuple[tuple[Any, ...], ...], outputs: Sequence[int], /) -> None: ...
    def read(self, root: object, /) -> tuple[Any, ...] | None: ...

class Training:
    stash_floats: int
    whole: Adjoint
    def place_of(self, operand: int, /) -> int | None: ...

class Adjoint:
    is_reached: list[bool]
    is_saved: list[bool]
    takes_gradient: list[bool]
    is_result_saved: list[bool]

TILE_ROWS: int

class Body:
    def __init__(self, text: str, /) -> None: ...
    def graph(self) -> str: ...
    def operands(self) -> list[tuple[str, list[int]]]: ...
    def results(self) -> list[tuple[str, list[int]]]: ...
    def train(self, is_wanted: Sequence[bool], /) -> Training: ...
    def differentiate(self, is_wanted: Sequence[bool], is_given: Sequence[bool], /) -> Adjoint: ...

class Runner:
    instruction_set: int
    def __init__(self, exchange: object, parallel_for: int, /) -> None: ...
    def forward(
        self,
        body: Body,
        training: Training | None,
        operands: Sequence[object],
        results: Sequence[object],
        threads: int,
        /,
    ) -> None: ...
    def backward(
        self,
        body: Body,
        training: Training,
        adjoint: Adjoint,
        rows: int,
        snapshot: object,
        saved: Sequence[object],
        result_gradients: Sequence[object],
        operand_gradients: Sequence[object],
        threads: int,
        /,
    ) -> None: ...
