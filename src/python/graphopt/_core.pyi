"""The C++ core. Graphs cross as JSON text, and bad input raises ValueError."""

def canonicalize(json_text: str, /) -> str:
    """Reads and verifies a graph, infers its types, and writes it back."""

def to_text(json_text: str, /) -> str:
    """Prints a graph in the text form."""

def optimize(json_text: str, options: list[tuple[str, str]], /) -> tuple[str, str]:
    """Returns the optimized graph and a summary. Options are `--set` pairs."""

def edit(json_text: str, options: list[tuple[str, str]], /) -> tuple[str, str, str]:
    """Returns the optimized graph, the edits that src/api/edits.h describes, and a summary."""

def resolve_options(options: list[tuple[str, str]], /) -> dict[str, bool | int | float | str]:
    """Checks the options, and returns the value of every setting."""

def is_dtype(name: str, /) -> bool:
    """Whether the format has a dtype of this name."""

def save(json_text: str, path: str, /) -> None:
    """Replaces the file atomically."""

def load(path: str, /) -> str:
    """Reads and verifies a graph file."""

def op_schemas() -> dict[str, tuple[list[dict[str, object]], bool, bool]]:
    """By target: its parameters, whether it returns a tuple, and whether it has derivatives."""
