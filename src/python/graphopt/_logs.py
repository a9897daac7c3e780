"""Hands the core's logs to `logging`, under names such as `graphopt.batch_linear`."""

import functools
import logging
import warnings
from collections.abc import Callable
from contextvars import ContextVar

from graphopt import _core
from graphopt._plugins import Plugins

log = logging.getLogger("graphopt")

# Python's levels for spdlog's, from `trace` to `off`.
_LEVELS = (5, logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL, 100)

# The tuner sets this, to hear of each run's graph, options and result.
Listener = Callable[[str, list[tuple[str, str]], _core.Run], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def run_logged(
    document: _core.Document, options: list[tuple[str, str]], plugins: Plugins
) -> _core.Run:
    """Runs the pipeline, which formats only the records that some logger wants."""
    plugins.check_schemas()
    loggers = (log.getChild(component) for component in plugins.context.log_components())
    wanted = min(logger.getEffectiveLevel() for logger in loggers)
    run = document.run(options, sum(level < wanted for level in _LEVELS))
    if hear := listener.get():
        hear(document.text, options, run)
    else:
        for warning in run.unmet_requests():
            warnings.warn(f"graphopt: {warning}", stacklevel=1)
    for component, level, message in run.logs():
        log.getChild(component).log(_LEVELS[level], "%s", message)
    if log.isEnabledFor(logging.INFO):
        log.info("%s", run.summary().rstrip())
    return run


@functools.cache
def follow_environment(plugins: Plugins) -> None:
    """Sets the levels that $GRAPHOPT_LOG names, once. A misspelt one raises ValueError."""
    levels = plugins.context.environment_log_levels()
    for component, level in levels.items():
        (log.getChild(component) if component else log).setLevel(_LEVELS[level])
    if levels and not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(name)s] %(levelname)s: %(message)s"))
        log.addHandler(handler)
