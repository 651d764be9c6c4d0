"""The model and data that the tests train, and a plain PyTorch loop to compare with."""

import random

import numpy
import torch
from torch import nn
from torch.nn import functional as F

WORDS = 11
IGNORED = -100


class Sentences:
    """Of unequal length. Some have no labels at all, and every tenth is rare."""

    def __init__(self, length=23, augment=False, unlabelled=()):
        self.length = length
        self.augment = augment
        self.unlabelled = set(unlabelled)
        self.loaded = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        words = torch.randint(WORDS, (2 + index % 4,), generator=torch.Generator().manual_seed(index))
        labels = torch.full_like(words, IGNORED) if index in self.unlabelled else (3 * words + 1) % WORDS
        noise = random.random() + numpy.random.rand() + torch.rand(()).item() if self.augment else 0.0
        return index, words, labels, noise


def collate(samples):
    ids, words, labels, noise = zip(*samples, strict=True)
    return {
        "ids": torch.tensor(ids),
        "words": nn.utils.rnn.pad_sequence(words, batch_first=True),
        "labels": nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        "noise": torch.tensor(noise),
    }


class Tagger(nn.Module):
    """With `branches`, each of two like parameters is used only by the batches that hold certain samples."""

    def __init__(self, noisy=False, branches=False):
        super().__init__()
        self.noisy = noisy
        self.embedding = nn.Embedding(WORDS, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh(), nn.Dropout(0.2 if noisy else 0))
        self.head = nn.Linear(8, WORDS)
        self.branches = nn.ParameterList(torch.randn(8) for _ in range(2 * branches))

    def forward(self, batch):
        """The loss of each word."""
        x = self.block(self.embedding(batch["words"]) + batch["noise"][:, None, None])
        if self.noisy:
            x = x * (1 + 0.1 * (random.random() - numpy.random.rand()))
        for kind, branch in enumerate(self.branches):
            if (is_rare := batch["ids"] % 10 == kind).any():
                x = x + is_rare[:, None, None] * branch
        return F.cross_entropy(self.head(x).transpose(1, 2), batch["labels"], reduction="none")


def sample_loss(model, batch):
    return model(batch).sum(1).mean()


def token_loss(model, batch):
    """0/0, with NaN for a gradient, on a batch without labels."""
    tokens = (batch["labels"] != IGNORED).sum()
    return (model(batch) * (batch["labels"] != IGNORED)).sum() / tokens, tokens


def build(seed=0, **options):
    torch.manual_seed(seed)
    return Tagger(**options)


#: A large epsilon keeps Adam from magnifying rounding, and makes it feel a gradient's scale.
ADAMW = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-3}
CLIP = 0.8


def reference(global_batches, by_tokens=False, unlabelled=(), **options):
    """Train on whole global batches in one process, with nothing of Flexor's."""
    model = build(**options)
    data = Sentences(unlabelled=unlabelled)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    losses = []
    norms = []
    for ids in global_batches:
        batch = collate([data[index] for index in ids])
        count = (batch["labels"] != IGNORED).sum().item() if by_tokens else len(ids)
        loss = model(batch).sum() / max(count, 1)
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return {"weights": nn.utils.parameters_to_vector(model.parameters()).detach(), "losses": losses, "norms": norms}


def prepare_thaw(model):
    model.block.requires_grad_(False)
    model.embedding.requires_grad_(False)


def thaw_at(step, model, optimizer):
    if step == 1:
        model.embedding.requires_grad_()
    if step == 2:
        optimizer.add_param_group({"params": list(model.block.requires_grad_().parameters()), "lr": 0.05})
    if step == 3:
        model.head.requires_grad_(False)
    if step == 5:
        model.head.requires_grad_()


def thawed_reference(global_batches):
    model = build()
    data = Sentences()
    prepare_thaw(model)
    optimizer = torch.optim.AdamW([*model.embedding.parameters(), *model.head.parameters()], **ADAMW)
    for step, ids in enumerate(global_batches):
        thaw_at(step, model, optimizer)
        optimizer.zero_grad()
        sample_loss(model, collate([data[index] for index in ids])).backward()
        optimizer.step()
    return {"weights": nn.utils.parameters_to_vector(model.parameters()).detach()}
