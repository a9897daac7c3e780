"""Checks an option tree, and sorts it into what the core, the bridge and Inductor each take."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from graphopt import _core
from graphopt._gpu import allows_tf32, detect_gpu
from graphopt._logs import follow_environment
from graphopt._optimus import OPTIMUS_KEYS, translate_optimus
from graphopt._plugins import Plugins
from graphopt._rewrite_limit import RewriteBudget
from graphopt._spelling import check_spelling
from graphopt._torch import inductor_config

_OWN_KEYS = ("artifacts", "config", "plugins")
_PART_OF_STEP = ("plan_memory.is_part_of_step", "true")


class BudgetError(ValueError):
    """No plan keeps to the memory budget, so running eagerly instead would be no answer."""


@dataclass(frozen=True)
class Rule:
    """A rule that has passed its check. `str` gives it as a file of rules would hold it."""

    name: str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Options:
    pairs: list[tuple[str, str]]  # As for `--set`, with those of files and the environment.
    settings: dict[str, bool | int | float | str]  # Every setting of the core, defaults included.
    artifacts: Path | None
    inductor: dict[str, Any]
    plugins: Plugins
    budget: RewriteBudget = field(compare=False)
    # The sizes to plan memory at, by symbol and best first, and the symbols to hold to them.
    planned_sizes: Sequence[Mapping[str, int]] = ()
    guarded_symbols: Sequence[str] = ()

    @property
    def strict(self) -> bool:
        return bool(self.settings["strict"])

    @property
    def has_memory_budget(self) -> bool:
        return bool(self.settings["memory_budget"])

    @property
    def budget_kind(self) -> str:
        return _core.budget_kind(str(self.settings["memory_budget"]))

    @property
    def is_part_of_step(self) -> bool:
        return _PART_OF_STEP in self.pairs

    def as_part_of_step(self) -> "Options":
        """For a graph that shares the memory budget with others."""
        if not self.has_memory_budget:
            return self
        return replace(self, pairs=[_PART_OF_STEP, *self.pairs])

    def after_larger_batch(self) -> "Options":
        return replace(self, pairs=[("plan_memory.follows_larger_batch", "true"), *self.pairs])

    def with_regions(self, *, across_results: bool = False) -> "Options":
        """For graphs that run in this process. What the user has set still wins."""
        # A region would hide from these the calls that they were asked to change.
        asked = [
            self.settings[key] for key in ("activation_quantization", "fp8_linear", "plan_memory")
        ]
        is_plain = self.settings["passes"] == "default" and not (
            any(asked) or self.plugins.libraries
        )
        is_on = is_plain and bool(_core.instruction_sets())
        defaults = [("fuse_tiles", "true")] if is_on else []
        if is_on or self.settings["fuse_tiles"]:
            defaults.append(("fuse_tiles.threads", str(torch.get_num_threads())))
            defaults.append(("fuse_tiles.across_results", str(across_results).lower()))
        return replace(self, pairs=defaults + self.pairs)

    def save_artifacts(self, run: _core.Run) -> None:
        if self.artifacts:
            artifacts = _core.Artifacts()
            artifacts.add(run, [])
            artifacts.save(str(self.artifacts))

    def read_files(self) -> _core.Files:
        return _core.Files(self.plugins.context, self.pairs)

    def read_rules(self) -> list[bytes]:
        return _core.read_rules(str(self.settings["rules"]))


def parse_options(
    tree: Mapping[str, Any] | None,
    generates_code: bool = False,
    make_budget: Callable[[int], RewriteBudget] = RewriteBudget,
) -> Options:
    """Inductor's own options are taken only if it generates code."""
    if not isinstance(tree, Mapping | None):
        raise TypeError(f"options must be a dict, got {type(tree).__name__}")
    rest = dict(tree or {})
    plugins = Plugins.named(rest.pop("plugins", ()))
    ours = [*plugins.context.resolve_options([], False), *_OWN_KEYS, *OPTIMUS_KEYS]
    inductor = {}
    for key in [key for key in rest if str(key).partition(".")[0] not in ours]:
        theirs, name = inductor_config.get_config_copy(), str(key).replace("-", "_")
        if name not in theirs:
            check_spelling("option", key, [*ours, *(theirs if generates_code else ())])
        if not generates_code:
            raise ValueError(f"option '{key}' is Inductor's, which does not run here")
        inductor[name] = rest.pop(key)
    artifacts = rest.pop("artifacts", None) or os.environ.get("GRAPHOPT_ARTIFACTS")
    optimus = {key: rest.pop(key) for key in OPTIMUS_KEYS if key in rest}
    translated = translate_optimus(optimus, generates_code)
    configs = rest.pop("config", None) or []
    configs = configs if isinstance(configs, list | tuple) else [configs]
    given = [("config", _spell("config", each)) for each in configs]
    given += flatten_options(translated) + flatten_options(rest)
    pairs = _core.expand_options(plugins.context, given)
    pairs = _defaults(dict(pairs), generates_code) + pairs
    if rules := dict(pairs).get("rules"):
        plugins = plugins.with_ops_of(rules)
        pairs = [("apply_rules.max_explained", "1000000")] * bool(artifacts) + pairs
    settings = plugins.context.resolve_options(pairs, bool(artifacts))
    if settings["activation_quantization"] and settings["until"] == "pre_grad":
        warnings.warn("activation_quantization changes nothing with until=pre_grad", stacklevel=2)
    follow_environment(plugins)
    budget = make_budget(int(settings["rewrite_limit"]))
    return Options(
        pairs, settings, Path(artifacts) if artifacts else None, inductor, plugins, budget
    )


def _defaults(given: Mapping[str, str], generates_code: bool) -> list[tuple[str, str]]:
    pairs = [("assume_fusion", "true")] if generates_code else []
    if allows_tf32():
        pairs.append(("assume_tf32", "true"))
    is_wanted = given.get("target", "auto") == "auto" and "gpu_target" not in given
    if is_wanted and (gpu := detect_gpu(given.get("target_folder", ""))):
        pairs.append(("gpu_target", gpu))
    return pairs


def flatten_options(tree: Mapping[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    pairs = []
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if isinstance(value, Mapping) and value:
            pairs += flatten_options(value, f"{path}.")
        else:
            pairs.append((path, _spell(path, value)))
    return pairs


def _spell(path: str, value: Any) -> str:
    if path == "rules":
        return _spell_rules(value if isinstance(value, list | tuple) else [value])
    match value:
        case None if path == "memory_budget":
            return ""
        case bool():
            return str(value).lower()
        case int() | float() | str():
            return str(value)
        case os.PathLike():
            return os.fsdecode(value)
        case list() | tuple():
            return ",".join(_spell(path, item) for item in value)
        case Mapping() if not value:  # Naming a pass switches it on.
            return "true"
    raise ValueError(f"option '{path}': expected a boolean, number, string or list, got {value!r}")


def _spell_rules(items: Sequence[Any]) -> str:
    for item in items:
        if not isinstance(item, Rule | str | os.PathLike):
            raise ValueError(f"option 'rules': expected paths and graphopt.rule()s, got {item!r}")
    return _core.join_list(
        [item.text if isinstance(item, Rule) else os.fsdecode(item) for item in items]
    )
