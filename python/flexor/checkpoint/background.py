"""The background thread of a save or a load. It finishes a copy, and prepares the next snapshot's memory."""

import threading
from collections.abc import Callable

from . import boxes, pinning
from .keeper import Keeper
from .state import Flat

#: How long to delay pinning after a load, unless a save is expected. Pinning would slow the first step's allocations.
_FIRST_STEP_SECONDS = 1.5


class Background:
    """From `start` until `join`, only the thread may use the keeper's connection. Python's exit waits for it."""

    def __init__(self, keeper: Keeper) -> None:
        #: Once this is set, `preparation` pins its memory without further delay.
        self.save_is_expected = threading.Event()
        self._keeper = keeper
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def preparation(self, flat: Flat, size: int) -> Callable[[], None]:
        """Return a function that prepares a slot of `size` bytes. That takes several times as long as filling it."""
        devices = (boxes.local(leaf.tensor).device for leaf in flat.tensors.values())
        gpu = next((device for device in devices if device.type == "cuda"), None)

        def prepare() -> None:
            if slot := self._keeper.ask("prepare", bytes=size).get("slot"):
                slot.populate()
            if slot and gpu:
                self.save_is_expected.wait(_FIRST_STEP_SECONDS)
                pinning.pin(slot, gpu)

        return prepare

    def start(self, *work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                for each in work:
                    each()
            except BaseException as error:
                self._failure = error

        if work:
            self._thread = threading.Thread(target=run, name="flexor-snapshot")
            self._thread.start()

    def join(self) -> None:
        """Wait for the work, and raise what it has raised."""
        self.save_is_expected.set()
        if self._thread is not None:
            self._thread.join()
        failure = self._failure
        self._thread = None
        self._failure = None
        if failure is not None:
            raise failure
