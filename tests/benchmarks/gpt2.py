"""GPT-2 with random weights, for the benchmarks of snapshots. The defaults are those of the smallest, of 124M."""

import torch
from torch import nn
from torch.nn import functional

HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention_in = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        heads = self.attention_in(self.attention_norm(hidden)).unflatten(-1, (3, -1, HEAD_WIDTH))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class Gpt2(nn.Module):
    def __init__(self, width=768, layers=12, vocabulary=50257, context=1024):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False, device="meta")
        self.head.weight = self.tokens.weight
        with torch.no_grad():
            self.tokens.weight.mul_(0.02)
            self.positions.weight.mul_(0.02)

    def forward(self, tokens):
        """The loss of predicting each token from those before it."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = self.head(self.blocks(self.tokens(inputs) + self.positions.weight[: inputs.shape[1]]))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
