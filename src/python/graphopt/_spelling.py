"""Refuses a misspelt name, and offers the nearest one."""

import difflib
from collections.abc import Collection


def check_spelling(what: str, name: object, known: Collection[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        suggestion = f"; did you mean '{nearest[0]}'?" if nearest else ""
        raise ValueError(f"unknown {what} '{name}'{suggestion}")
