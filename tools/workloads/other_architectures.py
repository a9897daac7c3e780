"""More architectures, chosen for the ops and the kinds of Python that the common ones lack."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn

from workloads.architectures import With, language, without_dropout
from workloads.models import Workload

_TINY: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def mamba() -> Workload:
    """Its scan goes through `vmap`."""
    return language(hf.MambaForCausalLM, hf.MambaConfig(vocab_size=64, state_size=4, **_TINY))


def mixtral() -> Workload:
    heads: dict[str, Any] = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.MixtralConfig(vocab_size=64, num_local_experts=4, **heads, **_TINY)
    return language(hf.MixtralForCausalLM, config)


def wav2vec2() -> Workload:
    """It takes a lock, which Dynamo cannot trace."""
    config = hf.Wav2Vec2Config(
        conv_dim=(8, 8),
        conv_stride=(2, 2),
        conv_kernel=(4, 3),
        num_attention_heads=2,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=8,
        **_TINY,
    )
    net = hf.Wav2Vec2ForSequenceClassification(without_dropout(config)).eval()
    model = With(lambda m, sound, y: m.net(sound, labels=y).loss, net=net)
    return model, (torch.randn(2, 40), torch.tensor([0, 1]))


def sequences() -> Workload:
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3, padding="same"),
        nn.MaxPool1d(2),
        nn.InstanceNorm1d(4, affine=True),
        nn.ConvTranspose1d(4, 4, 2, 2),
        nn.Upsample(scale_factor=2, mode="linear"),
        nn.GLU(1),
        nn.AdaptiveAvgPool1d(3),
        With(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(3, 4, bidirectional=True)),
    )
    return model, (torch.randn(2, 3, 16),)


def images() -> Workload:
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="circular"),
        nn.PixelShuffle(2),
        nn.LocalResponseNorm(2),
        nn.AdaptiveAvgPool2d((None, 5)),
        nn.AdaptiveMaxPool2d(3),
        nn.Unfold(2),
        nn.Softsign(),
    )
    return model, (torch.randn(2, 4, 4, 4),)


def volumes() -> Workload:
    model = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1),
        nn.BatchNorm3d(4),
        nn.MaxPool3d(2),
        nn.ConvTranspose3d(4, 2, 2, 2),
        nn.AvgPool3d(2),
        nn.Upsample(scale_factor=2, mode="trilinear"),
    )
    return model, (torch.randn(2, 2, 4, 4, 4),)


OTHER_ARCHITECTURES: dict[str, Callable[[], Workload]] = {
    each.__name__: each for each in (mamba, mixtral, wav2vec2, sequences, images, volumes)
}
