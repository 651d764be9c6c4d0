"""Copies bytes from a slot to a GPU at the speed of the bus, on several threads with a pinned buffer each."""

import ctypes
import os
import queue
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from .keeper import Slot

#: With smaller buffers, the threads spend their time waiting for the GIL.
BUFFER_BYTES = 16 << 20
_MAX_THREADS = 8

#: An offset in a slot, and the GPU bytes to copy to.
_Copy = tuple[int, torch.Tensor]


class Uploader:
    """The copies run on the caller's stream, so they stay in order with the work that the caller has launched."""

    def __init__(self) -> None:
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        threads = min(max(len(os.sched_getaffinity(0)) // local_ranks, 2), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(threads, "flexor-upload")
        self._buffers: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        self._jobs: list[Future[None]] = []

    def upload(self, slot: Slot, copies: list[tuple[int, torch.Tensor]]) -> None:
        """Start filling contiguous tensors on one GPU. Each copy is an offset in `slot` and the tensor to fill."""
        job: list[_Copy] = []
        filled = 0
        for start, tensor in copies:
            flat = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            for at in range(0, tensor.nbytes, BUFFER_BYTES):
                chunk = flat[at : at + BUFFER_BYTES] if tensor.nbytes > BUFFER_BYTES else flat
                if filled + chunk.nbytes > BUFFER_BYTES:
                    self._submit(slot, job)
                    job = []
                    filled = 0
                job.append((start + at, chunk))
                filled += chunk.nbytes
        if job:
            self._submit(slot, job)

    def wait(self) -> None:
        """Wait until all uploads have reached their GPU."""
        while self._jobs:
            self._jobs.pop().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _submit(self, slot: Slot, job: list[_Copy]) -> None:
        stream = torch.cuda.current_stream(job[0][1].device)
        self._jobs.append(self._threads.submit(self._run, slot, job, stream, torch.is_inference_mode_enabled()))

    def _run(self, slot: Slot, job: list[_Copy], stream: torch.cuda.Stream, is_inference: bool) -> None:
        torch.cuda.set_device(stream.device)  # A new thread defaults to GPU 0, and would create a context there.
        buffer = self._take_buffer()
        with torch.cuda.stream(stream), torch.inference_mode(is_inference):
            at = 0
            for start, target in job:
                ctypes.memmove(buffer.data_ptr() + at, slot.address + start, target.nbytes)
                target.copy_(buffer[at : at + target.nbytes], non_blocking=True)
                at += target.nbytes
            copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            copied.record(stream)
        copied.synchronize()
        self._buffers.put(buffer)

    def _take_buffer(self) -> torch.Tensor:
        try:
            return self._buffers.get_nowait()
        except queue.Empty:
            pass
        try:
            return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError:  # Without pinned memory the copy is only slower.
            return torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu")
