"""Checksums of tensors, computed on their own device at the speed of its memory.

The bytes are viewed as a table of 64-bit integers, and the device sums its rows and its columns. Only those sums are
copied to the host, which hashes them. Integer sums do not depend on the order of addition, so every kind of device
gives the same result.
"""

import hashlib
from collections.abc import Iterable, Iterator

import torch

from .writing import chunks, is_plain, memory_of

BYTES = 8
#: The 64-bit words in a row. It is odd, so that the same change in every word cannot overflow to a sum of zero.
_WIDTH = 509
#: A smaller batch is hashed directly, without summing.
_MIN_SUMMED_BYTES = 32 << 10
#: Smaller tensors are joined into batches, since each sum takes several calls and a wait for a GPU.
_SMALL_BYTES = 1 << 20
_BATCH_BYTES = 16 << 20
#: A sample consists of runs of this many consecutive elements.
_RUN = 256

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMMON = (torch.float32, torch.bfloat16, torch.float16, torch.float64, *_INTEGERS.values())


def of_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    digest = hashlib.blake2b(digest_size=BYTES)
    # Every sum is launched before the first copy to the host waits for the device.
    for summed in [_summed(batch) for batch in _batches(tensors)]:
        sums = summed.cpu()
        digest.update(memory_of(sums))
    return digest.digest()


def of_text(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=BYTES).digest()


def sample(tensor: torch.Tensor, turn: int, turns: int) -> Iterator[torch.Tensor]:
    """Runs of elements, spread over the tensor. Any `turns` consecutive values of `turn` cover every element."""
    runs, rest = divmod(tensor.numel(), _RUN)
    if runs < 2:
        yield tensor
    elif not is_plain(tensor):
        yield tensor[turn % min(turns, len(tensor)) :: turns]
    else:
        first = turn % min(turns, runs)
        start = int(tensor.storage_offset())
        yield tensor.as_strided((len(range(first, runs, turns)), _RUN), (turns * _RUN, 1), start + first * _RUN)
        if rest and turn % turns == 0:
            yield tensor.as_strided((rest,), (1,), start + runs * _RUN)


def _batches(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """All elements of `tensors`, regrouped into contiguous tensors."""
    waiting: dict[tuple[torch.device, torch.dtype, bool], list[torch.Tensor]] = {}
    size = 0
    for tensor in tensors:
        if (nbytes := tensor.nbytes) >= _SMALL_BYTES:
            yield from (_plain(chunk).contiguous() for chunk in chunks(tensor))
            continue
        tensor = _plain(tensor)
        shape = tensor.shape
        is_runs = len(shape) == 2 and shape[1] == _RUN
        flat = tensor if is_runs or len(shape) == 1 else tensor.reshape(-1)
        waiting.setdefault((tensor.device, tensor.dtype, is_runs), []).append(flat)
        size += nbytes
        if size >= _BATCH_BYTES:
            yield from (torch.cat(like).contiguous() for like in waiting.values())
            waiting = {}
            size = 0
    yield from (torch.cat(like).contiguous() for like in waiting.values())


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same bits, in a class and a dtype that every operator supports."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return tensor if tensor.dtype in _COMMON else tensor.view(_INTEGERS[tensor.itemsize])


def _summed(batch: torch.Tensor) -> torch.Tensor:
    if batch.nbytes < _MIN_SUMMED_BYTES:
        return batch
    data = batch.view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    end = len(data) - len(data) % (8 * _WIDTH)
    table = data[:end].view(torch.int64).view(-1, _WIDTH)
    return torch.cat([table.sum(1).view(torch.uint8), table.sum(0).view(torch.uint8), data[end:]])
