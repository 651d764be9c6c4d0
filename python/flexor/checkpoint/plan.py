"""Decides which rank writes what, so that state which ranks share is saved once, in equal shares."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from . import agreement, boxes, exporting, trainable, values
from .agreement import Inventory, Placement
from .boxes import Box
from .history import History
from .part import Header, Piece, encode_values
from .ranks import Ranks
from .replicas import Differing, Replicas
from .state import Flat, is_per_rank, local_optimizer, own_key

#: Smaller tensors that are not trained, such as a generator's state, are saved whole by their first rank.
_MIN_SHARED_BYTES = 16 << 10
#: A smaller tensor is never split between ranks.
_MIN_SPLIT_BYTES = 64 << 10


class _Share(NamedTuple):
    piece: Piece
    #: The tensor's key in the state, and where the piece is in the local tensor.
    key: str
    local_box: Box


class Plan:
    """What this rank writes. It is valid until any rank's `signature` changes. The constructor is collective."""

    def __init__(self, flat: Flat, ranks: Ranks, history: History) -> None:
        self.signature = signature(flat)
        self._ranks = ranks
        self._infinities = history.infinities
        inventory = agreement.take_inventory(flat, ranks)
        self._inventory = inventory
        self._replicas = Replicas(flat, inventory, ranks, history.loaded_values)
        self._aliases = {key: same for key, same in flat.aliases.items() if self._is_first(inventory.aliases, key)}
        self._export = exporting.describe(flat)
        self._differing: Differing = dict.fromkeys(inventory.mismatched, False)
        self._tolerated: set[str] = set()
        self._shares = _shares(flat, inventory, self._differing, ranks.rank)
        self._header: Header | None = None
        self._infinities.count_new(flat, lambda keys: self._pieces_of(flat, keys), ranks)
        self._notes = dataclasses.replace(
            history.changes.notes(flat),
            objects=flat.nested,
            infinities=self._infinities.counts,
            stateless=list(_stateless(flat, inventory)),
            keys={key: flat.values[key]["keys"] for key in inventory.unions if values.lists_keys(flat.values.get(key))},
        )
        #: Whether most of the state is replicated on every rank, and so would also be on a rank that joins.
        self.is_common = _is_common(flat, inventory.tensors, ranks.size)

    @property
    def differing(self) -> list[str]:
        """The keys in which the ranks differed at the last `review`."""
        return sorted(self._differing)

    def review(self, flat: Flat, thoroughly: bool) -> None:
        """Check for state that differs between ranks, and for infinities. It is collective.

        Call it only for a save: during a load, the ranks' states may not have been made equal yet.
        """
        differing = self._replicas.differing(flat, self._values(flat), thoroughly)
        differing = {key: it for key, it in differing.items() if key in flat.tensors or key in flat.values}
        if differing != self._differing:
            if any(key in flat.tensors for key in differing.keys() ^ self._differing.keys()):
                self._shares = _shares(flat, self._inventory, differing, self._ranks.rank)
            self._differing = differing
            self._header = None
        tolerated = self._infinities.tolerated(lambda keys: self._pieces_of(flat, keys), self._ranks)
        if tolerated != self._tolerated:
            self._tolerated = tolerated
            self._header = None

    def frame(self, flat: Flat) -> tuple[Header, bytes]:
        """The header, and this rank's encoded plain values.

        The values are padded to the size that the header reserves for them. If they outgrow it, a new header is made.
        """
        mine = {}
        for key, value in self._values(flat).items():
            if self._is_first(self._inventory.values, key):
                mine[key] = value
            elif key in self._differing:
                mine[own_key(key, self._ranks.rank)] = value
        text = encode_values(mine)
        if self._header is None or len(text) > self._header.values_size:
            pieces = [it._replace(finite=False) if key in self._tolerated else it for it, key, _ in self._shares]
            notes = dataclasses.replace(self._notes, differing=self._differing)
            self._header = Header(pieces, self._aliases, self._export, notes, len(text) * 9 // 8 + 256)
        return self._header, text.ljust(self._header.values_size)

    def sources(self, flat: Flat) -> list[torch.Tensor]:
        """The tensor to copy for each of the header's pieces."""
        return [_elements(flat, share) for share in self._shares]

    def _pieces_of(self, flat: Flat, keys: set[str]) -> Iterator[tuple[str, torch.Tensor]]:
        return ((share.key, _elements(flat, share)) for share in self._shares if share.piece.key in keys)

    def _values(self, flat: Flat) -> dict[str, Any]:
        unions = {key: it for key, it in self._inventory.unions.items() if values.is_dict_to_join(flat.values.get(key))}
        return flat.values | unions if unions else flat.values

    def _is_first(self, holders: dict[str, tuple[int, ...]], key: str) -> bool:
        return key not in holders or self._inventory.mismatched.get(key, holders[key][0]) == self._ranks.rank


def signature(flat: Flat) -> object:
    """A value that changes whenever the state needs a new Plan."""
    layouts = [
        (key, it.dtype, it.shape, role, (it.device_mesh, it.placements) if isinstance(it, DTensor) else None)
        for key, (it, role) in flat.tensors.items()
    ]
    return (*layouts, *flat.values, *flat.aliases.items(), flat.nested, trainable.signature(flat))


def expected_size(flat: Flat, plan: Plan, ranks: Ranks) -> int:
    """The size of this rank's part once every optimizer has taken a step, and so has made its state."""
    size = plan.frame(flat)[0].part_size
    for optimizer in flat.optimizers.values():
        inner = local_optimizer(optimizer)
        copies = 2 if "betas" in inner.defaults else 1 if inner.defaults.get("momentum") else 0
        for parameter in flat.parameters_of(optimizer).values():
            if parameter.requires_grad and parameter not in inner.state and not is_lazy(parameter):
                whole = parameter.numel() * parameter.element_size()
                size += copies * (1024 + (whole // ranks.size if inner is optimizer else whole))
    return size


def _shares(flat: Flat, inventory: Inventory, differing: Differing, rank: int) -> list[_Share]:
    """This rank's pieces, sorted by element size with the largest first."""
    shares = []
    shared: dict[tuple[int, ...], list[Piece]] = {}
    for key in sorted(flat.tensors.keys() - flat.aliases.keys()):
        tensor, role = flat.tensors[key]
        placement = inventory.tensors[key]
        whole = tuple(tensor.shape)
        is_trained = role in ("trained", "weights")
        is_parameter = role == "trained" and tensor.requires_grad
        held = boxes.held(tensor, key) if 0 not in whole else {boxes.whole(whole): (0,) * len(whole)}
        for box in sorted(held):
            piece = Piece(key, box, tensor.dtype, whole, is_trained, is_parameter)
            holders = placement.holders.get(box, (placement.first,))
            if key in differing or not piece.size:
                if rank == inventory.mismatched.get(key, holders[0]):
                    shares.append(_Share(piece, key, Box(held[box], box.shape)))
                elif key in differing:
                    shares.append(_Share(piece._replace(key=own_key(key, rank)), key, Box(held[box], box.shape)))
            else:
                is_first_rank_only = role == "buffer" or (role != "trained" and piece.size < _MIN_SHARED_BYTES)
                shared.setdefault(holders[:1] if is_first_rank_only else holders, []).append(piece)

    for sharers, pieces in shared.items():
        if rank not in sharers:
            continue
        for piece, box in _cut(pieces, sharers.index(rank), len(sharers)):
            tensor = flat.tensors[piece.key].tensor
            is_sharded = isinstance(tensor, DTensor)
            local_box = box.moved(piece.box.at, boxes.held(tensor, piece.key)[piece.box]) if is_sharded else box
            shares.append(_Share(piece if box is piece.box else piece._replace(box=box), piece.key, local_box))
    return sorted(shares, key=lambda it: -it.piece.dtype.itemsize)


def _elements(flat: Flat, share: _Share) -> torch.Tensor:
    tensor = boxes.local(flat.tensors[share.key].tensor)
    return tensor if share.local_box.shape == tensor.shape else tensor[share.local_box.slices]


def _stateless(flat: Flat, inventory: Inventory) -> Iterator[str]:
    """The optimizer state that only other ranks have, as when one rank owns each parameter's momentum."""
    for key, optimizer in flat.optimizers.items():
        for name in flat.parameters_of(optimizer):
            if (state := f"{key}/state/{name}") in inventory.values and state not in flat.values:
                yield state


def _is_common(flat: Flat, placements: dict[str, Placement], size: int) -> bool:
    balance = 0
    for key, (tensor, _) in flat.tensors.items():
        if key not in flat.aliases:
            is_sharded = isinstance(tensor, DTensor) and not all(it.is_replicate() for it in tensor.placements)
            is_common = not (is_sharded or is_per_rank(key)) and all(
                len(holders) == size for holders in placements[key].holders.values()
            )
            balance += tensor.numel() * tensor.element_size() * (1 if is_common else -1)
    return balance >= 0


def _cut(pieces: list[Piece], index: int, count: int) -> Iterator[tuple[Piece, Box]]:
    """Share number `index` of `count` equal shares. `pieces` are laid end to end, and split between rows."""
    if count == 1:
        yield from ((piece, piece.box) for piece in pieces)
        return
    total = sum(piece.size for piece in pieces)
    start = 0
    for piece in pieces:
        rows = piece.box.shape[0] if piece.size >= _MIN_SPLIT_BYTES else 1
        # A row belongs to the share in which it begins.
        first, last = (-((start - total * edge // count) * rows // piece.size) for edge in (index, index + 1))
        first = max(first, 0)
        last = min(last, rows)
        if first < last:
            yield piece, piece.box if rows == 1 else piece.box.rows(first, last)
        start += piece.size
