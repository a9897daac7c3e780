"""Pretrained models with their losses, at batches where activations dominate. It downloads them."""

import pydoc_data.topics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class WithLoss(nn.Module):
    def __init__(self, net: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.loss(self.net, *inputs)


@dataclass
class Task:
    model: WithLoss
    inputs: tuple[Tensor, ...]
    checkpoint_layers: Callable[[], None]


def manual_in_tokens(name: str, length: int) -> Tensor:
    """Python's manual, as rows of that many tokens."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, model_max_length=10**9)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    return ids[: len(ids) // length * length].view(-1, length)


def _checkpointer(net: Any) -> Callable[[], None]:
    return lambda: net.gradient_checkpointing_enable({"use_reentrant": False})


def _language(name: str, batch: int) -> Task:
    import transformers

    net: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    net.config.use_cache = False
    for module in net.modules():  # So that all draw alike. Checkpointing needs training mode.
        if isinstance(module, nn.Dropout):
            module.p = 0
    model = WithLoss(net, lambda net, ids: net(ids, labels=ids).loss)
    return Task(model.train(), (manual_in_tokens(name, 256)[:batch],), _checkpointer(net))


def _images(batch: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))


def _vit(batch: int) -> Task:
    import transformers

    net = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    model = WithLoss(net, lambda net, x, y: F.cross_entropy(net(x).logits, y))
    return Task(model.train(), _images(batch), _checkpointer(net))


def _resnet(batch: int) -> Task:
    import timm

    net: Any = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    model = WithLoss(net, lambda net, x, y: F.cross_entropy(net(x), y))
    return Task(model.train(), _images(batch), net.set_grad_checkpointing)


# Each takes a batch size, or has its own.
TASKS: dict[str, Callable[..., Task]] = {
    "distilgpt2": lambda batch=8: _language("distilbert/distilgpt2", batch),
    "smollm2": lambda batch=8: _language("HuggingFaceTB/SmolLM2-135M", batch),
    "vit": lambda batch=8: _vit(batch),
    "resnet50": lambda batch=16: _resnet(batch),
}
