"""Refuses a release of PyTorch that lacks something private which we need."""

import contextlib
from collections.abc import Iterator

import torch

OLDEST, NEWEST = "2.11", "2.16"


@contextlib.contextmanager
def refusing_other_releases() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"graphopt supports PyTorch {OLDEST} to {NEWEST}, and {torch.__version__} lacks "
            f"something that it needs: {error}. Install one of those, or a newer graphopt."
        ) from error
