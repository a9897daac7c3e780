"""Common model families from `transformers`, with small configurations and random weights.

Each entry of FAMILIES builds (module in eval mode, example_inputs).
"""

from collections.abc import Callable

import torch
import transformers

from workloads.models import Workload

_VOCABULARY = 128
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def _token_ids(batch: int = 2, length: int = 12) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (batch, length))


def bert() -> Workload:
    config = transformers.BertConfig(vocab_size=_VOCABULARY, max_position_embeddings=64, **_ENCODER)
    return transformers.BertModel(config).eval(), (_token_ids(),)


def gpt2() -> Workload:
    config = transformers.GPT2Config(
        vocab_size=_VOCABULARY,
        n_positions=64,
        n_embd=32,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config).eval(), (_token_ids(),)


def llama(hidden: int = 32, batch: int = 2, length: int = 12, attention: str = "sdpa") -> Workload:
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
        attn_implementation=attention,
    )
    return transformers.LlamaForCausalLM(config).eval(), (_token_ids(batch, length),)


def resnet() -> Workload:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=10
    )
    return transformers.ResNetForImageClassification(config).eval(), (torch.randn(2, 3, 32, 32),)


def t5() -> Workload:
    config = transformers.T5Config(
        vocab_size=_VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        num_heads=4,
        use_cache=False,
    )
    ids = _token_ids()
    return transformers.T5Model(config).eval(), (ids, torch.ones_like(ids), _token_ids(length=6))


def vit() -> Workload:
    config = transformers.ViTConfig(image_size=16, patch_size=4, **_ENCODER)
    return transformers.ViTModel(config).eval(), (torch.randn(2, 3, 16, 16),)


def llama_for_fp8(attention: str) -> Workload:
    """A bf16 Llama in training mode, large enough for its activations to be worth quantizing."""
    model, inputs = llama(hidden=128, batch=8, length=128, attention=attention)
    return model.to(torch.bfloat16).train(), inputs


FAMILIES: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (bert, gpt2, llama, resnet, t5, vit)
}
