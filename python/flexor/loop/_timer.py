"""Times a rank's own work on its micro-batches, without its waits for other ranks."""

import contextlib
import time
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd import Variable

from ..runtime import collectives
from ._layout import Layout


class MicroBatchTimer:
    """On an accelerator it records events in the stream, and reads them only after the step has synchronised."""

    def __init__(self, layout: Layout, is_on: bool) -> None:
        self._device = layout.device
        self._has_ddp = bool(layout.ddp)
        self._is_on = is_on
        #: The latest finished step's mean seconds for a micro-batch, or 0 if it timed none.
        self.cost = 0.0
        #: Whether the script has run a collective of its own in a micro-batch. All ranks then need equally many.
        self._saw_collective = False
        self._timed = 0
        self._is_timing = False
        self._began: _Timestamp | None = None
        self._spans: list[tuple[_Timestamp, _Timestamp]] = []
        self._collectives = 0

    @property
    def allows_balancing(self) -> bool:
        """Whether ranks may get unequal shares, as far as this rank has seen."""
        return self._is_on and not self._saw_collective

    @contextlib.contextmanager
    def micro_batch(self, is_first: bool, is_whole: bool) -> Iterator[None]:
        """Surround a micro-batch, from loading it to the script's last use of it. A short one is not timed."""
        if not self._is_on:
            yield
            return
        self._is_timing = is_whole
        self._timed += is_whole
        self._collectives = collectives.count()
        self._start()
        yield
        self._stop()
        # In a step's first forward pass, DDP itself may send its buffers and the order of its buckets.
        if not (is_first and self._has_ddp):
            self._saw_collective |= collectives.count() != self._collectives

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Surround the backward pass from `loss`, at whose end DDP may wait for the other ranks."""
        if not (self._is_on and self._has_ddp):
            yield
            return
        before = collectives.count()
        # DDP waits in a callback of the autograd engine. This one is queued earlier, and so runs before it.
        engine = Variable._execution_engine
        with loss.register_hook(lambda _: engine.queue_callback(self._stop)):  # type: ignore[no-untyped-call]
            yield
        self._collectives += collectives.count() - before
        self._start()

    def end_step(self) -> None:
        seconds = sum(began.until(ended) for began, ended in self._spans)
        self.cost = seconds / self._timed if self._timed else 0.0
        self._timed = 0
        self._spans = []

    def _start(self) -> None:
        if self._is_timing and self._began is None:
            self._began = _Timestamp(self._device)

    def _stop(self) -> None:
        if self._began is not None:
            self._spans.append((self._began, _Timestamp(self._device)))
            self._began = None


class _Timestamp:
    """The time at which the device is done with the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None if device.type == "cpu" else torch.Event(device, enable_timing=True)
        if self._event is not None:
            self._event.record(torch.accelerator.current_stream(device))

    def until(self, later: "_Timestamp") -> float:
        if self._event is None or later._event is None:
            return later._time - self._time
        later._event.synchronize()
        return self._event.elapsed_time(later._event) / 1000
