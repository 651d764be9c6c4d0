"""A mixture-of-experts language model over bytes, on Flexor's kernels. Where they cannot run, PyTorch stands in."""

from dataclasses import dataclass

import torch
from flexor import kernels
from torch import Tensor, nn

VOCABULARY = 256


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    experts: int
    expert_width: int
    #: The experts that each token visits.
    top_k: int


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.RMSNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width, bias=False)
        self.projection = nn.Linear(shape.width, shape.width, bias=False)
        self.moe_norm = nn.RMSNorm(shape.width)
        self.moe = kernels.MoE(shape.width, shape.expert_width, shape.experts, shape.top_k)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.projection(kernels.attention(rotate(q), rotate(k), v, causal=True).flatten(2))
        mixed, imbalance = self.moe(self.moe_norm(x))
        return x + mixed, imbalance


class LanguageModel(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width)
        self.head = nn.Linear(shape.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For `tokens` [batch, sequence]: the logits of each next byte, and the layers' mean load-balancing loss."""
        x = self.tokens(tokens)
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x)
            imbalances.append(imbalance)
        return self.head(self.norm(x)), torch.stack(imbalances).mean()


def rotate(x: Tensor) -> Tensor:
    """Rotary positions, for `x` [batch, sequence, heads, dim]."""
    first, second = x.chunk(2, dim=-1)
    half = first.shape[-1]
    frequencies = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * frequencies
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
