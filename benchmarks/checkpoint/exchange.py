"""Times what one rank of a large job spends on a checkpoint's layout, in a first save and a load, in one process.

The state is Llama 70B with Adam under FSDP2, in DTensors with no memory behind them. The measured rank is rank 0, which
has the most to do. It runs the real plan, summaries, matching and list of transfers. The network is left out: the
messages of the ranks below it are made beforehand from their shards' arithmetic, merged as the tree merges them, and
pickled. Beside it stands what it takes only to unpickle each rank's list of pieces, as an all-gather would.
"""

import argparse
import functools
import gc
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from flexor.checkpoint import agreement, boxes, contents, restoring
from flexor.checkpoint.history import History
from flexor.checkpoint.part import Header, read_summaries
from flexor.checkpoint.plan import Plan
from flexor.checkpoint.ranks import Ranks, children
from flexor.checkpoint.reading import transfers_by_part
from flexor.checkpoint.state import Flat
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

WIDTH = 8192
INNER = 28672
KEYS_WIDTH = 1024
WORDS = 128256
LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS_WIDTH, WIDTH),
    "self_attn.v_proj": (KEYS_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (INNER, WIDTH),
    "mlp.up_proj": (INNER, WIDTH),
    "mlp.down_proj": (WIDTH, INNER),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}


class Root(Ranks):
    """Rank 0. Each exchange takes a function from `others`, which says what any other rank gives in it."""

    def __init__(self, size: int) -> None:
        self.rank = 0
        self.size = size
        self.others: list[Callable[[Any, int], Any]] = []
        #: The messages from its children, in all exchanges. They are made in a first run, and used in the second.
        self.inbox: list[bytes] = []
        self.received = 0
        self.traffic = 0

    def combine(self, mine: Any, merge: Callable[[Any, Any], Any]) -> Any:
        def subtree(rank: int) -> Any:
            return functools.reduce(merge, map(subtree, children(rank, self.size)), give(mine, rank))

        if self.others:
            give = self.others.pop(0)
            self.inbox += [pickle.dumps(subtree(child)) for child in children(0, self.size)]
        return super().combine(mine, merge)

    def _send(self, message: bytearray, to: int) -> None:
        self.traffic += len(message)

    def _receive(self, source: int) -> bytearray:
        self.received += 1
        self.traffic += len(self.inbox[self.received - 1])
        return bytearray(self.inbox[self.received - 1])


def llama(layers: int, size: int) -> dict[str, Any]:
    mesh = init_device_mesh("cpu", (size,))

    def sharded(shape: tuple[int, ...]) -> torch.Tensor:
        local = torch.zeros(()).expand(shard_of(shape, 0, size)[0].shape)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)

    shapes = {"embed_tokens": (WORDS, WIDTH), "norm": (WIDTH,), "lm_head": (WORDS, WIDTH)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(layers) for name, shape in LAYER.items()}
    model = {f"{name}.weight": torch.nn.Parameter(sharded(shape)) for name, shape in shapes.items()}
    optimizer = torch.optim.Adam(model.values())
    for it in model.values():
        optimizer.state[it] = {"step": torch.zeros(()), "exp_avg": sharded(it.shape), "exp_avg_sq": sharded(it.shape)}
    return {"model": model, "optimizer": optimizer}


def shard_of(shape: tuple[int, ...], rank: int, size: int) -> tuple[boxes.Box, ...]:
    return tuple(boxes.shard(shape, (boxes.Cut(0, 1, size, rank),))[1]) if shape else (boxes.whole(()),)


def listing_of(size: int, mine: list[agreement.Listing], rank: int) -> list[agreement.Listing]:
    tensors = [holding._replace(boxes=shard_of(holding.whole, rank, size)) for holding in mine[0].tensors]
    return [mine[0]._replace(rank=rank, tensors=tensors)]


def pieces_of(flat: Flat, rank: int, size: int) -> dict[contents.Kind, list[tuple[str, int]]]:
    """What a rank saves: its shard of every tensor, and its share of the optimizer's step counts."""
    steps = [key for key in flat.tensors if key.endswith("/step")]
    own_steps = {key for index, key in enumerate(steps) if index * size // len(steps) == rank}
    pieces: dict[contents.Kind, list[tuple[str, int]]] = {}
    shards = functools.cache(lambda shape: shard_of(shape, rank, size))
    start = 1 << 20
    for key, shape in shapes_of(flat):
        for box in shards(shape) if shape or key in own_steps else ():
            pieces.setdefault(contents.Kind(torch.float32, shape, *box), []).append((key, start))
            start += 4 * box.volume
    return pieces


@functools.cache
def shapes_of(flat: Flat) -> list[tuple[str, tuple[int, ...]]]:
    return [(key, tuple(flat.tensors[key].tensor.shape)) for key in sorted(flat.tensors)]


def reader_of(header: Header, values: bytes) -> Callable[[int, int], bytes]:
    return lambda start, size: values if start == header.values_start else header.bytes[start : start + size]


@torch.no_grad()
def save_and_load(state: dict[str, Any], ranks: Root) -> tuple[float, float]:
    """The seconds of each."""
    history = History()
    # The search for infinities reads every weight, on the device, and here there are none to read.
    history.infinities._seen.update(Flat(state, 0).parameters)
    began = time.process_time()
    flat = Flat(state, 0)
    plan = Plan(flat, ranks, history)
    plan.review(flat, thoroughly=False)
    read = reader_of(*plan.frame(flat))
    planned = time.process_time()

    flat = Flat(state, 0)
    found = contents.gather_contents(ranks.size, lambda part: read_summaries(part, read), ranks)
    restoration = restoring.Restoration(state, flat, found, History().changes.replay(flat, found), 0)
    is_all_used = restoring.check(restoration.findings, found, 1, ranks)
    transfers = transfers_by_part(restoration.targets, found)
    loaded = time.process_time()
    if not is_all_used or sum(map(len, transfers.values())) < len(flat.tensors):
        raise SystemExit("the load has not found every tensor")
    return planned - began, loaded - planned


def kibibytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=80)
    args = parser.parse_args()
    size = args.ranks
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    state = llama(args.layers, size)
    flat = Flat(state, 0)

    # In a fork, so that the measured process has seen nothing and has no freed memory to use again.
    source, sink = os.pipe()
    if (child := os.fork()) == 0:
        ranks = Root(size)
        ranks.others = [
            functools.partial(listing_of, size),
            lambda infinities, rank: infinities,
            lambda terms, rank: [term // (1 - size) for term in terms],
            lambda _, rank: [[contents.summarize(rank, 0, pieces_of(flat, rank, size), {}, {})]],
            lambda findings, rank: findings,
        ]
        save_and_load(state, ranks)
        with open(sink, "wb") as pipe:
            pickle.dump(ranks.inbox, pipe)
        os._exit(0)
    os.close(sink)
    ranks = Root(size)
    with open(source, "rb") as pipe:
        ranks.inbox = pickle.load(pipe)
    os.waitpid(child, 0)

    gc.disable()  # As in `save` and `load`.
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    plan, load = save_and_load(state, ranks)
    added = (kibibytes("VmHWM") - before) / 1024

    listed = pickle.dumps([(key, *kind, at) for kind, like in pieces_of(flat, 0, size).items() for key, at in like])
    began = time.process_time()
    for _ in range(size):
        pickle.loads(listed)
    unpickling = time.process_time() - began

    parameters = sum(it.numel() for it in state["model"].values())
    print(f"{size} ranks, {parameters / 1e9:.1f}B parameters in {len(flat.tensors)} tensors; rank 0's processor time")
    print(f"  {'the first save, s':44}{plan:8.2f}")
    print(f"  {'a load, s':44}{load:8.2f}")
    print(f"  {'added to its peak memory, MiB':44}{added:8.1f}")
    print(f"  {'sent and received, MiB':44}{ranks.traffic / 2**20:8.1f}")
    print(f"  {'unpickling all lists of pieces, s':44}{unpickling:8.2f}")
    print(f"  {'those lists, pickled, MiB':44}{size * len(listed) / 2**20:8.1f}")


if __name__ == "__main__":
    main()
