"""Which samples make up each micro-batch of each step. Only who computes it depends on the number of ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from .seeding import Permutation


@dataclass(frozen=True)
class MicroBatch:
    step: int
    #: Its place among the step's micro-batches, over all ranks.
    index: int
    samples: tuple[int, ...]
    #: Whether it repeats one that is counted elsewhere, only to take part in the model's collectives.
    is_padding: bool = False


@dataclass(frozen=True)
class Plan:
    dataset_length: int
    global_batch: int
    micro_batch: int
    seed: int
    shuffle: bool
    drop_last: bool

    def __post_init__(self) -> None:
        check_integer("global_batch", self.global_batch, least=1)
        check_integer("micro_batch", self.micro_batch, least=1)
        check_integer("seed", self.seed, least=0)
        if self.micro_batch > self.global_batch:
            raise ValueError(f"`micro_batch` is {self.micro_batch}: lower it to `global_batch`, {self.global_batch}")
        if self.dataset_length == 0:
            raise ValueError("`dataset` is empty: it needs at least one sample")
        if self.steps_per_epoch == 0:
            raise ValueError(
                f"`drop_last` drops all {self.dataset_length} samples, as `global_batch` is {self.global_batch}: "
                "lower `global_batch`, or leave `drop_last` out"
            )

    @property
    def steps_per_epoch(self) -> int:
        whole, remainder = divmod(self.dataset_length, self.global_batch)
        return whole + (remainder > 0 and not self.drop_last)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def positions(self, step: int) -> range:
        """The step's part of its epoch's order."""
        start = step % self.steps_per_epoch * self.global_batch
        return range(start, min(start + self.global_batch, self.dataset_length))

    def micro_batches(self, step: int) -> int:
        return len(self.positions(step)[:: self.micro_batch])

    def share(self, step: int, rank: int, size: int, at_least: int = 0) -> Sequence[MicroBatch]:
        """Every `size`th micro-batch from `rank` on, padded to a length of `at_least`."""
        count = self.micro_batches(step)
        places = range(rank, max(count, at_least * size), size)
        return [self.micro_batch_at(step, place % count, is_padding=place >= count) for place in places]

    def micro_batch_at(self, step: int, index: int, is_padding: bool = False) -> MicroBatch:
        part = self.positions(step)[index * self.micro_batch : (index + 1) * self.micro_batch]
        order = Permutation(self.dataset_length, self.seed, "order", self.epoch(step))
        samples = tuple(order[position] for position in part) if self.shuffle else tuple(part)
        return MicroBatch(step, index, samples, is_padding)


def check_integer(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` is {value!r}, and must be an int")
    if not least <= value < 2**63:
        raise ValueError(f"`{name}` is {value}, and must be {f'at least {least}' if value < least else 'below 2**63'}")
    return value
