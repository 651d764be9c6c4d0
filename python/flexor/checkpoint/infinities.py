"""Distinguishes infinities that a parameter was built with from those that mean divergence.

For example, a CRF marks its forbidden transitions with infinities.
"""

import collections
import operator
from collections.abc import Callable, Iterable

import torch

from .contents import Contents
from .ranks import Ranks
from .state import Flat
from .writing import chunks

#: Returns this rank's pieces of the given keys. The pieces of all ranks together cover each tensor once.
Pieces = Callable[[set[str]], Iterable[tuple[str, torch.Tensor]]]


class Infinities:
    def __init__(self) -> None:
        #: How many infinities each parameter had when first seen, if it had any. It is the same on all ranks.
        self.counts: dict[str, int] = {}
        self._seen: set[str] = set()

    def after_load(self, flat: Flat, contents: Contents) -> None:
        self.counts |= {key: count for notes in contents.notes for key, count in notes.infinities.items()}
        # The first release stored no counts, but it never kept a snapshot with an infinity in a trainable parameter.
        is_counted = any(notes.trains for notes in contents.notes)
        self._seen |= {key for key, it in flat.parameters.items() if is_counted or it.requires_grad}

    def count_new(self, flat: Flat, pieces: Pieces, ranks: Ranks) -> None:
        """Count the infinities in parameters that have not been seen before. It is collective."""
        new = flat.parameters.keys() - self._seen
        self._seen |= new
        self.counts = _count(pieces(new), ranks) | self.counts

    def tolerated(self, pieces: Pieces, ranks: Ranks) -> set[str]:
        """The parameters that have no more infinities than they began with. It is collective."""
        if not self.counts:
            return set()
        counts = _count(pieces(set(self.counts)), ranks)
        return {key for key, count in self.counts.items() if counts.get(key, 0) <= count}


def _count(pieces: Iterable[tuple[str, torch.Tensor]], ranks: Ranks) -> dict[str, int]:
    by_kind: dict[tuple[torch.device, torch.dtype], list[tuple[str, torch.Tensor]]] = {}
    for key, tensor in pieces:
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1:
            by_kind.setdefault((tensor.device, tensor.dtype), []).append((key, tensor))

    counts: collections.Counter[str] = collections.Counter()
    for like in by_kind.values():
        # Check the sums first: they need no extra memory, and are finite for nearly all tensors.
        are_finite = torch.stack([tensor.sum() for _, tensor in like]).isfinite().tolist()
        for (key, tensor), is_finite in zip(like, are_finite, strict=True):
            if not is_finite:
                counts[key] += sum(int(chunk.isinf().sum()) for chunk in chunks(tensor))
    return dict(ranks.combine(+counts, operator.add))
