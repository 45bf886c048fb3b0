"""GPT-2 in plain PyTorch, with Hugging Face's tensor names and layouts: the model that every peer trains."""

import torch
import torch.nn.functional as F
from torch import nn

# name: (layers, heads, width, context, vocabulary, global batch), as in ../runs.py
WORKLOADS = {
    "small": (4, 4, 128, 64, 256, 12),
    "medium": (6, 8, 512, 128, 256, 8),
    "gpt2": (12, 12, 768, 128, 50257, 4),
}


class Projection(nn.Module):
    """A linear layer whose weight is inputs x outputs, like Hugging Face's Conv1D."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * 0.02)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.addmm(self.bias, x.flatten(0, 1), self.weight).unflatten(0, x.shape[:2])


class Block(nn.Module):
    def __init__(self, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (t.unflatten(2, (self.heads, -1)).transpose(1, 2) for t in self.attn.c_attn(self.ln_1(x)).chunk(3, 2))
        x = x + self.attn.c_proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, vocabulary: int) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.h = nn.ModuleList(Block(heads, width) for _ in range(layers))
        self.ln_f = nn.LayerNorm(width)
        for table in (self.wte, self.wpe):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        logits = F.linear(self.ln_f(x), self.wte.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def batch(text: torch.Tensor, first: int, count: int, context: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets of `count` samples in file order. Sample i is the context + 1 bytes from i * context."""
    samples = (len(text) - 1) // context
    rows = torch.stack([text[i % samples * context :][: context + 1] for i in range(first, first + count)]).long()
    return rows[:, :-1], rows[:, 1:]
