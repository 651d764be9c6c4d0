"""Seeds and shuffles that depend only on a position in the training, such as a seed and a step."""

import hashlib
import random

import torch

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

_CPU = torch.device("cpu")
_MASK = (1 << 64) - 1


def derive(*position: int | str) -> int:
    """A hash of `position`: 64 bits that are the same in every process and every release."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, position)).encode(), digest_size=8).digest(), "little")


def reseed(*position: int | str, device: torch.device = _CPU) -> None:
    """Seed the global generators of Python, NumPy and PyTorch, and that of `device`."""
    random.seed(derive(*position, "python"))
    if numpy is not None:
        numpy.random.seed(derive(*position, "numpy") >> 32)
    # `torch.manual_seed` would format a stack trace for each kind of accelerator that is not in use.
    torch.default_generator.manual_seed(derive(*position, "cpu"))
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(derive(*position, "device"))


class Permutation:
    """A shuffle of `range(length)` that takes no memory and no time to set up, however long the data set.

    It is a Feistel network over a power of four, applied until the value falls in range. Checkpoints depend on it.
    """

    def __init__(self, length: int, *position: int | str) -> None:
        self._length = length
        self._half = max(3, ((length - 1).bit_length() + 1) // 2)
        self._keys = [derive(*position, index) for index in range(6)]

    def __getitem__(self, index: int) -> int:
        while True:
            left, right = divmod(index, 1 << self._half)
            for key in self._keys:
                mixed = left ^ (_mix(right ^ key) >> (64 - self._half))
                left = right
                right = mixed
            index = left << self._half | right
            if index < self._length:
                return index


def _mix(value: int) -> int:
    """The multiplications of SplitMix64, whose high bits depend on all of `value`."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    return (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
