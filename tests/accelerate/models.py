"""Tiny models, and data that is awkward to divide: of unequal length, with few micro-batches and a short last one."""

import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt" / "model.py"))["GPT"]
WORDS = 37
IGNORED = -100
#: Steps of 9, 9 and 1 samples, in 5, 5 and 1 micro-batches.
SAMPLES = 19
BATCHES = {"global_batch": 9, "micro_batch": 2}


class Odd(nn.Module):
    """Nothing like a transformer: it has a scalar, a frozen weight, and a weight that two layers share."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 7).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, WORDS))
        self.body[2].weight = self.body[0].weight
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, tokens):
        return self.body(self.embedding(tokens)) / self.temperature


class Normed(nn.Sequential):
    """Its running statistics stay in fp32 at any precision."""

    def __init__(self):
        super().__init__(nn.Embedding(WORDS, 8), nn.Sequential(nn.Linear(8, 8), OverWords(8)), nn.Linear(8, WORDS))


class OverWords(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


class Chain(nn.Module):
    """Its layers share a module with a buffer, as they might a rotary embedding."""

    def __init__(self, squashes=False):
        super().__init__()
        shared = nn.BatchNorm1d(8, affine=False).eval()
        self.squashes = squashes
        self.embedding = nn.Embedding(WORDS, 8)
        self.head = nn.Linear(8, WORDS)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), shared) for _ in range(2))
        self.flexor_architecture = {"layers": "layers", "first": "embedding", "last": "head"}

    def forward(self, tokens):
        hidden = self.embedding(tokens).flatten(0, 1)
        for layer in self.layers:
            hidden = layer(hidden).tanh() if self.squashes else layer(hidden)
        return self.head(hidden).unflatten(0, tokens.shape)


class Routed(nn.Module):
    """Built on `kernels.MoE`, of which it says nothing. If `bare`, each layer is just one of those."""

    def __init__(self, bare=False, experts=4, top_k=2, form=None, **options):
        from flexor import kernels

        super().__init__()
        form = kernels.ExpertForm(**form or {})
        mixtures = [kernels.MoE(16, 8, experts, top_k, form=form, **options) for _ in range(2)]
        self.embedding = nn.Embedding(WORDS, 16)
        self.layers = nn.ModuleList(each if bare else nn.Sequential(nn.Linear(16, 16), each) for each in mixtures)
        self.head = nn.Linear(16, WORDS)
        self.flexor_architecture = {"tensor": {"head": "columns_gathered"}}

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            mixed, imbalance = layer(hidden)
            mixed += hidden
            hidden = mixed * imbalance
        return self.head(hidden)


def build(kind, seed=0, device="cpu", **options):
    torch.manual_seed(seed)
    with torch.device(device):
        if own := {"odd": Odd, "normed": Normed, "chain": Chain, "routed": Routed}.get(kind):
            return own(**options)
        if kind == "gpt":
            return GPT(**{"context": 8, "width": 16, "layers": 4, "dropout": 0.1, **options})
        return _of_transformers(kind, options)


def _of_transformers(kind, options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    moe = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
    experts = {
        "mixtral": {**moe, "num_local_experts": 4},
        "qwen2_moe": {**moe, "num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        "qwen3_moe": {**moe, "num_experts": 4, "moe_intermediate_size": 8},
    }
    settings = {**sizes, **heads, **tokens, "initializer_range": 0.2, **experts.get(kind, {}), **options}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, WORDS, (3 + index % 5,), generator=generator) for index in range(SAMPLES)]


def collate(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True)


def loss_of(model, tokens):
    labels = tokens.masked_fill(tokens == 0, IGNORED)
    if hasattr(model, "config"):
        loss = model(input_ids=tokens, attention_mask=tokens != 0, labels=labels).loss
    else:
        loss = F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    return loss, (labels[:, 1:] != IGNORED).sum()


def make_optimizer(parameters):
    """A large epsilon keeps Adam from magnifying rounding, and makes it feel a gradient's scale.

    `foreach` is the default on a GPU, and is particular about DTensors.
    """
    parameters = list(parameters)
    groups = [
        {"params": [each for each in parameters if each.ndim > 1]},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-2, weight_decay=0.1, foreach=True)
