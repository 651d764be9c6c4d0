"""`flexor.Shards`: a process's end of the queue of shards."""

import operator
import os
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._connection import Message, QueueConnection, ShardError, seat, task_type

#: How often this process has loaded each queue's state. With it, the queue can tell this process's second load from
#: another rank's first.
_loads: Counter[str] = Counter()


class Shard(NamedTuple):
    """The records from `start` up to `stop`, in one epoch."""

    epoch: int
    start: int
    stop: int


class Progress(NamedTuple):
    """How many shards the whole job has finished and skipped, and whether that is all of them."""

    finished: int
    skipped: int
    is_over: bool


class Shards:
    """A client of a queue that hands out `size` records, `shard_size` at a time, for `epochs` epochs.

    Every worker makes one with the same arguments. Iterating gives shards until none is left, and finishes each when
    the next is asked for. Save `state_dict()` with the model.

    `shuffle` orders each epoch's shards by `seed`. With `growing`, the last epoch waits for `grow`. A shard that has
    failed `attempts` times in a row raises PoisonedShardError, or is left out with `skip_poisoned`. `attempts` defaults
    to 2 in an all-reduce job, where only a worker's own failure counts, and otherwise to 3. Give each of a job's queues
    its own `name`. `timeout` is how many seconds to wait for an unreachable queue.
    """

    def __init__(
        self,
        size: int,
        shard_size: int,
        *,
        epochs: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        growing: bool = False,
        attempts: int | None = None,
        skip_poisoned: bool = False,
        name: str = "train",
        timeout: float = 600,
    ) -> None:
        self._seed = _checked_integer("seed", seed, minimum=0) if shuffle else None
        plan = {
            "size": _checked_integer("size", size, minimum=0),
            "shard_size": _checked_integer("shard_size", shard_size),
            "epochs": _checked_integer("epochs", epochs),
            "seed": self._seed,
            "growing": bool(growing),
            "attempts": _checked_integer("attempts", (2 if seat() else 3) if attempts is None else attempts, bits=31),
            "skip_poisoned": bool(skip_poisoned),
        }
        part = "trainer" if seat() or task_type() in (None, "chief") else "follower"
        self._opening: list[Message] = [{"request": "open", "name": name, "plan": plan, "part": part}]
        self._name = name
        self._timeout = timeout
        self._owner = os.getpid()
        self._own = _ThreadState()
        self._ask("finish", finished=[])

    def __iter__(self) -> Iterator[Shard]:
        """After a `break`, the next loop starts with the same shard, unless that was finished or put back."""
        own = self._own
        own.current = own.current or self.take()
        while shard := own.current:
            yield shard
            own.current = None
            own.current = self.take(finished=[shard])

    def take(self, *, finished: Sequence[Shard] = (), wait: bool = True) -> Shard | None:
        """Finish some shards, and take one. None means that all are done or, without `wait`, that none is free now.

        The calling thread holds the shard until it finishes it or puts it back. Do not wait while holding one.
        """
        return self._take(finished, (), wait)

    def finish(self, *shards: Shard) -> None:
        """Say that the model has been updated with all of their records."""
        self._ask("finish", finished=[shard._asdict() for shard in shards])
        self._own.release(shards)

    def put_back(self, shard: Shard, failure: str | None = None) -> None:
        """Have the queue hand it out again. A `failure` counts as one of its attempts."""
        self._ask("put_back", shard=shard._asdict(), failure=failure)
        self._own.release([shard])

    def records(self, shard: Shard) -> Sequence[int]:
        """The indices of the shard's records. With `shuffle`, their order is different in each epoch."""
        if self._seed is None:
            return range(shard.start, shard.stop)
        indices = list(range(shard.start, shard.stop))
        random.Random(f"{self._seed} {shard.epoch} {shard.start}").shuffle(indices)
        return indices

    def grow(self, size: int, *, final: bool = False) -> None:
        """Say that the data set now has `size` records, and with `final` that no more will come."""
        growth = {"size": _checked_integer("size", size, minimum=0), "is_final": bool(final)}
        self._ask("grow", **growth)
        self._opening[1:] = [{"request": "grow", **growth}]

    def progress(self) -> Progress:
        reply = self._ask("position")
        return Progress(reply["position"]["finished"], reply["position"]["skipped"], reply["is_over"])

    def state_dict(self) -> dict[str, Any]:
        """The whole job's position, in JSON's types. Call it before or with the save of the weights, never after."""
        return {"position": self._ask("position")["position"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved position, after the weights have been loaded. One process may call it, or all of them."""
        _loads[self._name] += 1
        self._ask("restore", position=state.get("position"), load=_loads[self._name])
        self._own.current = None

    def close(self) -> None:
        """Put back the shards that this thread holds. That does not count as a failed attempt."""
        if connection := self._own.connection:
            self._ask("close")
            connection.close()
        self._own.connection = None
        self._own.current = None

    def _become_dispatcher(self) -> None:
        """Declare that this process holds shards only for others. Its loss then counts as no shard's failure."""
        self.close()
        self._opening[0]["part"] = "dispatcher"

    def _take(self, finished: Sequence[Shard], used: Sequence[Shard], wait: bool) -> Shard | None:
        reply = self._ask(
            "take", finished=[it._asdict() for it in finished], used=[it._asdict() for it in used], wait=wait
        )
        self._own.release(finished)
        return Shard(reply["epoch"], reply["start"], reply["stop"]) if reply["reply"] == "shard" else None

    def _ask(self, request: str, **fields: Any) -> Message:
        if os.getpid() != self._owner:
            raise ShardError(
                "a process that reads ahead cannot know when a shard has been trained on: use Shards in the process "
                "that trains, and give num_workers to flexor.shards.torch.ShardedDataset, not to a DataLoader"
            )
        self._own.connection = self._own.connection or QueueConnection(self._opening, self._timeout)
        return self._own.connection.ask(request, **fields)


class _ThreadState(threading.local):
    """Each thread has a connection of its own, so that one can grow the data set while another waits for it."""

    connection: QueueConnection | None = None
    current: Shard | None = None

    def release(self, shards: Sequence[Shard]) -> None:
        if self.current in shards:
            self.current = None


def _checked_integer(name: str, value: int, minimum: int = 1, bits: int = 53) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, and is {value!r}") from None
    if not minimum <= number <= 1 << bits:
        raise ValueError(f"{name} must be from {minimum} to 2**{bits}, and is {number}")
    return number
