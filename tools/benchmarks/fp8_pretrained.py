"""The error that FP8 storage leaves in the gradients of pretrained models, which it downloads."""

import argparse
import pydoc_data.topics
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers

import build_tree  # noqa: F401  (makes the checkout's graphopt importable)
from workloads.saved_activations import relative_error

MODELS = ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"]
# A softmax ignores a key's bias, so that gradient is rounding error in eager too.
_KEY_BIASES = ("k_lin.bias", "key.bias", "k_proj.bias")


def load(name: str, attention: str, length: int) -> tuple[Any, torch.Tensor, torch.Tensor]:
    """The model, two passages of Python's manual, and the labels of its own training."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        " ".join(pydoc_data.topics.topics[key].split()) for key in ("assignment", "exceptions")
    ]
    ids = tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    settings = {"dtype": torch.float32, "attn_implementation": attention}
    if tokenizer.mask_token is None:
        return transformers.AutoModelForCausalLM.from_pretrained(name, **settings), ids, ids
    hidden = torch.rand(ids.shape) < 0.15
    model = transformers.AutoModelForMaskedLM.from_pretrained(name, **settings)
    return model, ids.masked_fill(hidden, tokenizer.mask_token_id), ids.masked_fill(~hidden, -100)


def errors_by_weight(name: str, backend: str, attention: str, length: int) -> dict[str, float]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, ids, labels = load(name, attention, length)
    model.config.use_cache = False
    weights = {path: w for path, w in model.named_parameters() if not path.endswith(_KEY_BIASES)}

    def gradients(call: Callable[..., Any]) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(call(ids, labels=labels).loss, list(weights.values()))

    options: Any = {"strict": True, "activation_quantization": {"size_in_mb": 0}}
    rounded = gradients(torch.compile(model, backend=backend, options=options))
    return dict(zip(weights, map(relative_error, rounded, gradients(model)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--backend", default="graphopt_eager")
    parser.add_argument("--attention", nargs="+", default=["sdpa", "eager"])
    parser.add_argument("--length", type=int, default=64, help="tokens in each of two passages")
    options = parser.parse_args()
    print(f"{'':46}{'median':>8}{'worst':>8}")
    for name in options.models:
        for attention in options.attention:
            errors = errors_by_weight(name, options.backend, attention, options.length)
            worst = max(errors, key=errors.__getitem__)
            median = statistics.median(errors.values())
            print(f"{name:40}{attention:6}{median:8.3f}{errors[worst]:8.3f}  {worst}", flush=True)


if __name__ == "__main__":
    main()
