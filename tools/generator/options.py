"""The options that each generated program is optimized with."""

import functools
import random

from graphopt import _core

Pairs = list[tuple[str, str]]

# These run only where a test asks for them.
_OPT_IN = (
    "differentiate",
    "pack_weights",
    "activation_quantization",
    "fp8_linear",
    "fuse_tiles",
    "fold_batch_norm",
    "legalize_ops",
    "plan_memory",
)

# No pass makes these patterns, so a second run finds none.
_RULES = """rule gelu(x) { return gelu(x) } -> { return x * erfc(x * -math.sqrt(0.5)) / 2 }
rule silu(x) { return silu(x) } -> { return x * sigmoid(x) }
"""


@functools.cache
def pass_names() -> list[str]:
    settings = _core.Context([]).resolve_options([], False)
    components = _core.Context([]).log_components()
    return [name for name in components if isinstance(settings.get(name), bool)]


def choose_options(seed: int, for_evaluator: bool) -> Pairs:
    rng = random.Random(f"options {seed}")
    pairs = [("verify_each", "true")]

    def maybe(chance: float, *more: tuple[str, str]) -> bool:
        is_chosen = rng.random() < chance
        pairs.extend(more * is_chosen)
        return is_chosen

    if seed % 8 == 5:  # The defaults, as the command and the backends have them.
        maybe(0.3, ("training", "true"))
        maybe(0.5, ("fuse_tiles", "true"))
        return pairs
    maybe(0.8, ("profit", "always"))
    maybe(0.2, ("assume_fusion", "true"))
    maybe(0.3, ("decompose_matmul.min_rows", "2"))
    maybe(0.1, ("target", "sm_90"))
    maybe(0.1, ("pack_weights", "true"))
    maybe(0.2, ("assume_folding", "true"))
    maybe(0.3, ("fuse_tiles", "true"), ("fuse_tiles.across_results", str(seed % 2 == 1).lower()))
    if seed % 3 == 0:
        pairs.append(("rules", _RULES))
    if maybe(0.25):
        names = [name for name in pass_names() if name not in _OPT_IN] + ["batch", "cleanup"] * 3
        pairs.append(("passes", ",".join(rng.choices(names, k=rng.choice([1, 3, 8, 20])))))
    if for_evaluator and seed % 12 == 0:  # Some of the planner's choices are rare.
        pairs += [("training", "true"), ("memory_budget", "min")]
    elif maybe(0.25, ("training", "true")):
        maybe(0.1 * for_evaluator, ("activation_quantization.size_in_mb", "0"))
        maybe(0.4, ("memory_budget", rng.choice(["min", "min", "1"])))
    else:
        maybe(0.35, ("until", "pre_grad"))
        maybe(0.15 * for_evaluator, ("fp8_linear.size_in_mb", "0"), ("target", "sm_90"))
    maybe(0.5, ("fold_batch_norm", "true"))
    may_legalize = for_evaluator and "memory_budget" not in dict(pairs)
    maybe(0.15 * may_legalize, ("legalize", "core_aten"))  # It takes a graph's gradients away.
    return pairs
