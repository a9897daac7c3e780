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
_WIDE_ENCODER = _ENCODER | {
    "hidden_size": 128,
    "intermediate_size": 512,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}


def _token_ids(batch: int = 2, length: int = 12) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (batch, length))


def bert(batch: int = 2) -> Workload:
    config = transformers.BertConfig(vocab_size=_VOCABULARY, max_position_embeddings=64, **_ENCODER)
    return transformers.BertModel(config).eval(), (_token_ids(batch),)


def _gpt2_config(**settings: int) -> transformers.GPT2Config:
    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2Config(n_layer=2, n_head=4, use_cache=False, **tokens, **settings)


def gpt2() -> Workload:
    config = _gpt2_config(n_positions=64, n_embd=32)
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


def resnet(batch: int = 2) -> Workload:
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=10
    )
    return transformers.ResNetForImageClassification(config).eval(), (
        torch.randn(batch, 3, 32, 32),
    )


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


def _for_fp8(model: torch.nn.Module, example: torch.Tensor) -> Workload:
    """In bf16 and in training mode, but without dropout, so that gradients can be compared."""
    return model.to(torch.bfloat16).train(), (example,)


def llama_for_fp8(attention: str) -> Workload:
    model, (ids,) = llama(hidden=128, batch=8, length=128, attention=attention)
    return _for_fp8(model, ids)


def gpt2_for_fp8() -> Workload:
    config = _gpt2_config(n_positions=128, n_embd=128, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return _for_fp8(transformers.GPT2LMHeadModel(config), _token_ids(8, 128))


def bert_for_fp8() -> Workload:
    config = transformers.BertConfig(vocab_size=_VOCABULARY, **_WIDE_ENCODER)
    return _for_fp8(transformers.BertForMaskedLM(config), _token_ids(8, 128))


def vit_for_fp8() -> Workload:
    config = transformers.ViTConfig(image_size=44, patch_size=4, num_labels=10, **_WIDE_ENCODER)
    images = torch.randn(8, 3, 44, 44, dtype=torch.bfloat16)
    return _for_fp8(transformers.ViTForImageClassification(config), images)


# Large enough for their activations to be worth quantizing: about 1,000 tokens of 128 features.
FP8_FAMILIES: dict[str, Callable[[], Workload]] = {
    "llama_sdpa": lambda: llama_for_fp8("sdpa"),
    "llama_eager": lambda: llama_for_fp8("eager"),
    "gpt2": gpt2_for_fp8,
    "bert": bert_for_fp8,
    "vit": vit_for_fp8,
}

FAMILIES: dict[str, Callable[[], Workload]] = {
    build.__name__: build for build in (bert, gpt2, llama, resnet, t5, vit)
}
