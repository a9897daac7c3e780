"""A decoder of any depth, with the names that such models usually have."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCABULARY = 32, 512


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )

    def forward(self, x):
        q = self.q_proj(x).unflatten(2, (4, -1)).transpose(1, 2)
        k = self.k_proj(x).unflatten(2, (4, -1)).transpose(1, 2)
        v = self.v_proj(x).unflatten(2, (4, -1)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        self.up_proj, self.down_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.layer_scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        x = x + self.self_attn(self.input_layernorm(x))
        return x + self.down_proj(F.gelu(self.up_proj(x))) * self.layer_scale


class Decoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def decoder(depth=12):
    return Decoder(depth), (torch.randint(VOCABULARY, (8, 64)),)
